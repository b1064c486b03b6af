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

// There can be one for every port of a subnet, so it is small, and counts time in sweeps.
struct Neighbour {
  struct Hook {
    Neighbour* next = nullptr;
    Neighbour** from = nullptr;  // The pointer that points here.
  };

  Mac mac{};
  IpAddress address;     // Unspecified for a stranger.
  Peer* peer = nullptr;  // Null until it has been heard from.
  Hook at_peer;
  Hook at_lid;
  std::uint32_t qpn : 24 = 0;
  std::uint32_t flags : 4 =
      0;  // The high half of its link address's first byte; the rest is reserved.
  std::uint32_t published : 1 = 0;   // The fast path has its route.
  std::uint32_t used : 1 = 0;        // By the service, since the last sweep.
  std::uint32_t wanted : 1 = 0;      // The application has sent to it.
  std::uint32_t introduced : 1 = 0;  // It has had ARP or ND from us.
  Lid lid{};
  std::uint8_t sweeps_unheard = 0;
  std::uint8_t sweeps_unused : 7 = 0;
  std::uint8_t outdated : 1 = 0;  // It may still send to a QP that we have given up.

  [[nodiscard]] bool has_path() const noexcept { return peer && peer->second.has_path(); }
  [[nodiscard]] LinkAddress link_address() const noexcept {
    return peer ? LinkAddress{Qpn{qpn}, peer->first, static_cast<std::uint8_t>(flags << 4)}
                : LinkAddress{};
  }
};

class Neighbours {
 public:
  static constexpr std::size_t kMaxKnown = 65536;
  static constexpr std::size_t kMaxResolving = 4096;
  // With that many being resolved, one that has been silent this long gives way to a new one.
  static constexpr Duration kShortestResolution = 100ms;
  static constexpr Duration kTick = 250ms;
  static constexpr unsigned kTicksPerSweep = 20;
  static constexpr Duration kLongestAcknowledgement = 250ms;

  // Sends an ARP request or an NS: straight to the neighbour if there is a route, else to all.
  using Solicit =
      std::function<void(const IpAddress& target, std::optional<Route> route, unsigned attempt)>;

  Neighbours(Context& context, Solicit solicit);
  ~Neighbours();

  [[nodiscard]] Neighbour* find(Mac mac);
  [[nodiscard]] Neighbour* find(const IpAddress& address);
  // Starts to resolve one that is not known. Null if there is no room.
  [[nodiscard]] Neighbour* find_or_resolve(const IpAddress& address);
  void send(Neighbour& neighbour, const Datagram& datagram);

  // `lid` is zero when it is another host that says so.
  void learn(const IpAddress& address, const LinkAddress& link_address, Lid lid);
  void learn_stranger(const LinkAddress& link_address, Lid lid);
  // It has answered, without giving its link address.
  void confirm(Neighbour& neighbour, Lid lid);
  // It shows that it has our link address.
  void note_acknowledged(const IpAddress& address);
  // A peer's application can reply before its driver has read our announcement, and so to the old
  // QP. Packets for each neighbour therefore wait until it has acknowledged the new one.
  void on_new_own_address();
  void remove(Neighbour& neighbour, Drop reason);
  // Some IPv4 neighbour that the application sends to.
  [[nodiscard]] std::optional<IpAddress> any_wanted_ipv4() const;

  void detach();
  [[nodiscard]] Paths& paths() noexcept { return paths_; }

  void tick();
  [[nodiscard]] Instant poll();

  [[nodiscard]] std::size_t size() const noexcept { return table_.size(); }
  [[nodiscard]] std::vector<NeighbourInfo> list() const;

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
  void update(Neighbour& neighbour, const LinkAddress& link_address, Lid lid);
  void leave_peer(Neighbour& neighbour);
  void move_to_lid(Neighbour& neighbour, Lid lid);
  void update_senders(Lid lid);
  void on_path_change(Peer& peer, Lid old_dlid);
  void introduce(Neighbour& neighbour);
  void stop_waiting_for(Neighbour& neighbour);
  void advance(Neighbour& neighbour);
  void update_fast_path(Neighbour& neighbour);
  [[nodiscard]] Route route_of(const Neighbour& neighbour) const;
  [[nodiscard]] std::uint32_t limit_of(const Neighbour& neighbour) const;

  // ageing.cpp
  void start_probing(Neighbour& neighbour);
  void stop_probing(const Neighbour& neighbour);
  void probe(Neighbour& neighbour);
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
  std::set<Mac> blocked_;  // Have a route, and wait for room in the send queue.
  std::map<Mac, unsigned> probes_sent_;
  Timers<Mac> probes_due_;
  Timers<Mac> acknowledgements_due_;  // From outdated ones that have been asked.
  Instant announced_by_;              // One that is first heard from before this is outdated too.
  unsigned ticks_ = 0;
  std::size_t eviction_bucket_ = 0;
};

}  // namespace ibpmd::ipoib
