// The neighbour table: from a MAC to a link address and a path, with ageing and refresh.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "ibpmd/ipoib/control/backlog.hpp"
#include "ibpmd/ipoib/control/interface.hpp"
#include "ibpmd/ipoib/control/paths.hpp"

namespace ibpmd::ipoib {

// There can be one for every port of a subnet, so it is small.
struct Neighbour {
  enum class State : std::uint8_t {
    resolving,   // It has never answered.
    known,       // We have its link address. It has no route until something is sent to it.
    confirming,  // Packets wait until it shows that it has our link address, and we its.
    reachable,
    probing,  // It is being asked whether it is still there. Its route stays in use.
  };

  struct Hook {
    Neighbour* next = nullptr;
    Neighbour** from = nullptr;  // The pointer that points here.
  };

  Mac mac{};
  IpAddress address;     // Unspecified for a stranger.
  Peer* peer = nullptr;  // Null until it has been heard from.
  Hook at_peer;
  Hook at_lid;
  Instant heard;
  Instant used;    // Bursts' use is noticed only by a sweep.
  Instant pinned;  // When it was last told again which of our QPs is its own.
  std::shared_ptr<const Steering> steering;  // Its own, from its latest ARP or ND.
  std::uint32_t qpn : 24 = 0;
  std::uint32_t flags : 4 = 0;       // The high half of its link address's first byte.
  std::uint32_t wanted : 1 = 0;      // The application has sent to it.
  std::uint32_t introduced : 1 = 0;  // It has had ARP or ND from us.
  std::uint32_t outdated : 1 = 0;    // It must be confirmed before it gets a route.
  Lid lid{};
  State state = State::resolving;
  std::uint8_t solicitations = 0;  // Since it was last known or reachable.
  std::uint8_t pin = 0;            // See Context::own_address(). Zero until it needs one.

  [[nodiscard]] bool has_path() const noexcept { return peer && peer->second.has_path(); }
  [[nodiscard]] bool has_route() const noexcept { return has_path() && !outdated; }
  [[nodiscard]] LinkAddress link_address() const noexcept {
    return peer ? LinkAddress{Qpn{qpn}, peer->first, static_cast<std::uint8_t>(flags << 4)}
                : LinkAddress{};
  }
};

// Where an ARP or ND packet says that its sender is.
struct Sender {
  // With a Steering, the address that it gives us is only a pin. This has its first QP instead.
  Sender(const LinkAddress& given, ByteView addition)
      : address{given}, steering{Steering::parse(addition)} {
    if (!steering) return;
    if (std::ranges::count(steering->qpns, given.qpn) != 0) {
      address.qpn = steering->qpns.front();
    } else {
      steering.reset();
    }
  }

  LinkAddress address;
  std::optional<Steering> steering;
};

class Neighbours {
 public:
  static constexpr std::size_t kMaxKnown = 65536;
  static constexpr std::size_t kMaxResolving = 4096;
  // With that many being resolved, one that has been silent this long gives way to a new one.
  static constexpr Duration kShortestResolution = 100ms;
  static constexpr Duration kTick = 250ms;

  // An ARP request or an NS.
  struct Solicitation {
    IpAddress target;
    std::optional<Route> route;  // Without one it goes to all.
    unsigned attempt = 0;
    bool announces = false;  // The target must first hear of our other addresses.
  };
  using Solicit = std::function<void(const Solicitation&)>;

  Neighbours(Context& context, Solicit solicit);
  ~Neighbours();

  [[nodiscard]] Neighbour* find(Mac mac);
  [[nodiscard]] Neighbour* find(const IpAddress& address);
  void send(Neighbour& neighbour, const Datagram& datagram);
  // Starts to resolve one that is not known. False if there is no room.
  [[nodiscard]] bool send(const IpAddress& address, const Datagram& datagram);

  // `lid` is zero when it is another host that says so.
  void learn(const IpAddress& address, const Sender& sender, Lid lid);
  void learn_stranger(const Sender& sender, Lid lid);
  // What unicast to it gives as our link address. Peers that cannot steer get our QPs in turn.
  [[nodiscard]] LinkAddress own_address_for(Neighbour* neighbour);
  // Unicast from that LID has come to our first QP, to which any broadcast of ours moves a peer.
  void pin_again(Lid lid);
  // It has answered, without giving its link address.
  void confirm(Neighbour& neighbour, Lid lid);
  // It shows that it has our link address.
  void note_acknowledged(const IpAddress& address);
  // Our addresses have moved to another QP, LID or port, or the link has been down. A peer's
  // application could reply to the old place, and the peer may have moved too. So packets for each
  // neighbour wait until it has answered.
  void confirm_all();
  // An announcement may have been lost. Those in use are probed, and their packets do not wait.
  void check_all();
  // Datagrams were dropped on arrival: announcements, perhaps, or the answers to our probes.
  void on_arrivals_lost();
  void remove(Neighbour& neighbour, Drop reason);
  // Some IPv4 neighbour that the application sends to.
  [[nodiscard]] std::optional<IpAddress> any_wanted_ipv4() const;

  void detach();
  [[nodiscard]] Paths& paths() noexcept { return paths_; }

  void tick();
  [[nodiscard]] Instant poll();

  [[nodiscard]] std::uint64_t pins_renewed() const noexcept { return pins_renewed_; }
  [[nodiscard]] std::size_t size() const noexcept { return table_.size(); }
  [[nodiscard]] std::vector<NeighbourInfo> list(Instant now) const;

 private:
  // Link addresses that have come from one LID with no IP address.
  struct Rivalry {
    LinkAddress last;
    LinkAddress before_last;
    bool several = false;
    Instant expires;
  };

  // neighbours.cpp
  Neighbour* add(const IpAddress& address, Mac stranger = kNoMac);
  [[nodiscard]] bool make_room();
  [[nodiscard]] bool make_room_to_resolve();
  void update(Neighbour& neighbour, const Sender& sender, Lid lid);
  void set_steering(Neighbour& neighbour, const std::optional<Steering>& steering);
  void leave_peer(Neighbour& neighbour);
  void move_to_lid(Neighbour& neighbour, Lid lid);
  void update_senders(Lid lid);
  void on_path_change(Peer& peer, Lid old_dlid);
  void greet(Neighbour& neighbour);
  void advance(Neighbour& neighbour);
  void update_fast_path(const Neighbour& neighbour);
  void withdraw_route(const Neighbour& neighbour, std::uint32_t why = FastPath::kPathPending);
  [[nodiscard]] Route route_of(const Neighbour& neighbour) const;
  [[nodiscard]] std::uint32_t limit_of(const Neighbour& neighbour) const;

  // ageing.cpp
  void enter(Neighbour& neighbour, Neighbour::State state);
  void start_probing(Neighbour& neighbour);
  void solicit(Neighbour& neighbour);
  [[nodiscard]] bool has_failed(const Neighbour& neighbour) const;
  void sweep_some();
  void sweep(Neighbour& neighbour);

  Context& context_;
  Solicit solicit_;
  Paths paths_;
  std::unordered_map<Mac, Neighbour> table_;
  std::size_t resolving_ = 0;
  std::deque<std::pair<Mac, Instant>> resolutions_;  // Oldest first. Some have ended.
  std::vector<std::unique_ptr<std::array<Neighbour*, 256>>> by_lid_;  // In pages, made on demand.
  std::map<Lid, Rivalry> rivalries_;
  std::map<Mac, Backlog> backlogs_;
  Backlog without_room_;    // Queues that ask again once another address can be resolved.
  std::set<Mac> blocked_;   // Their backlogs should be tried again: the send queue was full.
  Timers<Mac> urgent_due_;  // The next solicitation of those whose packets wait.
  Timers<Mac> probes_due_;  // That of the others, which take turns.
  int probes_left_ = 0;     // Until the next step of the sweep.
  Instant next_sweep_step_;
  std::size_t sweep_bucket_ = 0;
  std::size_t buckets_to_hurry_ = 0;
  Instant announced_by_;   // One that is first heard from before this is outdated too.
  Instant doubted_;        // What was heard before this may have changed.
  Instant arrivals_lost_;  // The last time.
  unsigned ticks_ = 0;
  std::uint64_t pins_renewed_ = 0;
  std::array<std::uint8_t, 2> last_pin_{};  // By family.
  std::size_t eviction_bucket_ = 0;
};

}  // namespace ibpmd::ipoib
