// Paths to other ports: one query for all the neighbours at a GID, paced and kept fresh.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "ibpmd/base/timers.hpp"
#include "ibpmd/ipoib/control/context.hpp"

namespace ibpmd::ipoib {

struct Neighbour;

// There can be one for every port of a subnet, so it is small.
struct PeerState {
  AddressHandle handle{};
  Neighbour* first = nullptr;  // For the neighbour table's use.
  Lid dlid{};                  // Zero while there is no path.
  Mtu mtu{};
  std::uint8_t scans = 0;  // Since the SA last confirmed it.
  std::uint8_t refusals = 0;
  bool stale = false;  // Something has happened since the last query was sent.
  bool asking = false;

  [[nodiscard]] bool has_path() const noexcept { return dlid != Lid{}; }
};
using Peer = std::pair<const Gid, PeerState>;

class Paths {
 public:
  // After the SA has given a new path or refused one. `old_dlid` is zero if there was none.
  using OnChange = std::function<void(Peer& peer, Lid old_dlid)>;

  Paths(Context& context, OnChange on_change);

  // References stay good until remove().
  [[nodiscard]] Peer& find_or_add(const Gid& gid);
  void remove(Peer& peer);

  // A packet waits for this peer, which has no path.
  void want(Peer& peer);
  // The peer has been heard from `lid`, so ask again, until the SA agrees or for a few times.
  void recheck(Peer& peer, Lid lid);
  void on_trap(const Gid& gid);
  // Paths stay in use meanwhile.
  void refresh_all();
  void retry_unanswered();
  // The neighbours must have stopped using them.
  void drop_all();
  void on_path(RequestId request, const PathResult& result);

  // Every five seconds.
  void scan();
  [[nodiscard]] Instant poll();

 private:
  // A query that should not wait behind mere refreshes.
  struct Urgent {
    Duration wanted_until{};  // By Context::ran.
    Lid expected{};
    unsigned tries = 0;
    bool scheduled = false;
  };
  struct GidHash {
    std::size_t operator()(const Gid& gid) const noexcept {
      return hash_words(gid.prefix(), raw(gid.guid()));
    }
  };

  void hurry(Peer& peer, Urgent& urgent);
  void ask(Peer& peer);
  void accept(Peer& peer, const ResolvedPath& resolved);
  void refuse(Peer& peer, const std::string& detail);
  void collect_stale();

  Context& context_;
  OnChange on_change_;
  std::unordered_map<Gid, PeerState, GidHash> peers_;
  std::map<RequestId, Gid> requests_;
  std::map<Gid, Urgent> urgent_;
  Timers<Gid> urgent_due_;
  std::vector<Gid> to_refresh_;
  Instant refresh_from_;
};

}  // namespace ibpmd::ipoib
