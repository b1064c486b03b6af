// One IPoIB interface that looks like Ethernet: all of its slow state and policy.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ibpmd/base/time.hpp"
#include "ibpmd/ipoib/config.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"
#include "ibpmd/ipoib/link.hpp"
#include "ibpmd/ipoib/registry.hpp"

namespace ibpmd::ipoib {

struct NeighbourInfo {
  Mac mac{};
  IpAddress address;         // Unspecified for a sender that is known only by its LID.
  std::string_view state;    // The name of its Neighbour::State.
  LinkAddress link_address;  // Zero while resolving, like the LID.
  Lid lid{};
  std::uint32_t mtu = 0;    // The path's IP MTU, or 0.
  Duration age{};           // Since it was last heard from.
  std::size_t waiting = 0;  // Queues and packets in its backlog.
};

struct GroupInfo {
  Gid mgid;
  IpAddress address;  // The first that was mapped to it; 255.255.255.255 for broadcast.
  JoinState join_state = JoinState::full;
  std::string_view state;  // "joining", "joined", "absent", "refused" or "exhausted".
  Lid mlid{};
};

struct ClaimInfo {
  IpAddress address;
  Mac mac{};
  bool answered = false;  // By the driver, as opposed to the application.
};

// The SM's traps, by their numbers.
enum class Trap : std::uint8_t { port_up = 64, port_down, group_created, group_deleted };

// One thread at a time may use it; only fast_path() is for all. Call poll() after any batch of
// other calls: they may leave work for it, and move its deadline.
class Interface {
 public:
  Interface(const Config& config, Link& link, Registry& registry);
  // Does not call the link. Detach first, to give its handles back.
  ~Interface();

  // The same object for as long as the interface lives.
  [[nodiscard]] const FastPath& fast_path() const noexcept;

  // These hold across detach() and attach(). The MAC starts as default_mac().
  void set_mac(Mac mac, Instant now);
  void set_promiscuous(bool on);
  void set_has_more_macs(bool has);  // Unicast ones, to which frames may then be addressed.
  void set_all_multicast(bool on);
  void set_multicast_macs(std::span<const Mac> macs, Instant now);

  // Our receive QPs and how flows are spread over them, or nothing with one. Call it before each
  // attach(). A change is announced.
  void set_steering(std::optional<Steering> steering, Instant now);
  // In loopback mode every IP packet takes `to_self`, or is refused while there is none. Turn it on
  // before attach().
  void set_loopback(bool on, std::optional<Route> to_self);

  // Like the configuration's own, which config() then shows. Adding what is there does nothing.
  Status add_address(const IpPrefix& prefix, Instant now);
  Status remove_address(const IpPrefix& prefix, Instant now);
  Status join_group(const IpAddress& group, Instant now);
  Status leave_group(const IpAddress& group, Instant now);
  [[nodiscard]] const Config& config() const noexcept;

  // The port is active, has the P_Key, and the QPs are ready. Joins the groups, then announces the
  // claims. If it is attached already, it detaches first.
  void attach(const Attachment& attachment, Instant now);
  // The port is down or stopped, the P_Key is gone or the adapter is being reset. No handle
  // survives: routes are withdrawn, handles released, groups given to stop_receiving() and to
  // leave(), waiting packets counted and requests forgotten. Neighbours'
  // link addresses, claims and the list of wanted groups stay.
  void detach(Instant now);
  // A new or restarted SM, a request to reregister, or a new LID; `lid` is the current one.
  // Routes stay in use while groups and paths are asked for again.
  void on_subnet_change(Lid lid, Instant now);
  // Datagrams were dropped before on_control() could see them.
  void on_arrivals_lost(Instant now);
  // With a Steering: a peer there may have lost its pin. A sample of the packets is enough.
  void on_unicast_at_first_qp(Lid lid, Instant now);
  // The application has asked the port for packets. Of ports with one MAC, that one has the claims.
  void on_polled(Instant now);
  // Optional: traps only speed things up.
  void on_trap(Trap trap, const Gid& gid, Instant now);

  // A copy of a datagram that is_control(), from its IPoIB header on. Give these before the
  // outbound frames of the same round, which may be answers to them.
  void on_control(ByteView datagram, Arrival arrival, Instant now);
  // A whole Ethernet frame. It ends in one Link::send() or one Link::count().
  void on_outbound(ByteView frame, Instant now);
  // A queue holds frames whose verdict was `wait`. `head` is the first kOutboundPeek bytes of one
  // that is `length` long. It ends in one Link::answer().
  void on_waiting(const Waiter& waiter, const std::uint8_t* head, std::uint32_t length,
                  Instant now);

  void on_path(RequestId request, const PathResult& result, Instant now);
  void on_join(RequestId request, const JoinResult& result, Instant now);

  // Does a bounded amount of what is due, and returns when to call again.
  [[nodiscard]] Instant poll(Instant now);

  // The link is up while this has a value. Its path gives the link's MTU.
  [[nodiscard]] std::optional<Membership> broadcast_group() const;
  [[nodiscard]] Mac mac() const noexcept;
  [[nodiscard]] std::uint64_t pins_renewed() const noexcept;
  [[nodiscard]] std::size_t neighbour_count() const noexcept;
  [[nodiscard]] std::vector<NeighbourInfo> neighbours(Instant now) const;
  [[nodiscard]] std::vector<GroupInfo> groups() const;
  [[nodiscard]] std::vector<ClaimInfo> claims() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace ibpmd::ipoib
