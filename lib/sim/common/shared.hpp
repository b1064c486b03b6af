// What the daemon and the hosts' processes share as memory, so that a packet needs no system call.
#pragma once

#include <array>
#include <atomic>

#include "ibpmd/sim/common/datagram.hpp"
#include "ibpmd/sim/control.h"

namespace ibpmd::sim {

inline constexpr unsigned kPKeysPerPort = 128;
inline constexpr unsigned kGidsPerPort = 8;
inline constexpr unsigned kMaxHostPorts = 32;
inline constexpr unsigned kMaxRoutes = 1 << 17;

// Named as in control.h and in `status --json`.
enum class Tally : uint8_t {
#define IBPMD_SIM_ENUMERATOR(name) name,
  IBPMD_SIM_COUNTERS(IBPMD_SIM_ENUMERATOR)
#undef IBPMD_SIM_ENUMERATOR
      none
};

struct Tallies {
  static constexpr size_t kCount = raw(Tally::none);
  static constexpr size_t kFirstTotal = raw(Tally::commands);

  uint64_t& operator[](Tally tally) { return values[raw(tally)]; }
  uint64_t operator[](Tally tally) const { return values[raw(tally)]; }
  void add(const Tallies& other, size_t first = 0) {
    for (size_t i = first; i < kCount; ++i) values[i] += other.values[i];
  }

  std::array<uint64_t, kCount> values{};
};
static_assert(sizeof(Tallies) == sizeof(ibpmd_sim_counters));

// One port as its adapter knows it. Only the daemon writes here.
struct PortBoard {
  // Each registration of a device is a new incarnation. These hold its number, or 0.
  std::atomic<uint32_t> registered;
  std::atomic<uint32_t> working;
  // A QP that was created in an epoch below `stalled_below` completes nothing.
  std::atomic<uint32_t> epoch;
  std::atomic<uint32_t> stalled_below;
  std::atomic<double> loss;
  Lid lid;
  uint16_t path_mask;
  uint16_t mtu;
  bool grh_required;
  std::array<Gid, kGidsPerPort> gids;
  std::array<PKey, kPKeysPerPort> pkeys;

  [[nodiscard]] bool has_gid(const Gid& gid) const {
    return gid.guid() != Guid{} && std::ranges::find(gids, gid) != gids.end();
  }
};

// A PortBoard follows for each port of the subnet. A device goes by the index of its first port.
struct alignas(64) Board {
  std::atomic<uint64_t> generation;  // Routes hold for as long as this stays the same.
  uint64_t seed;

  PortBoard& port(size_t index) { return reinterpret_cast<PortBoard*>(this + 1)[index]; }
  static size_t size_for(size_t ports) { return sizeof(Board) + ports * sizeof(PortBoard); }
};

// What one process has done. The daemon adds it to port and host counters when they are read.
struct ProcessPage {
  struct RouteUse {
    uint64_t packets;
    uint64_t words;
  };

  std::atomic<bool> has_notices;
  alignas(64) std::array<Tallies, kMaxHostPorts> ports;
  std::array<RouteUse, kMaxRoutes> routes;
};

}  // namespace ibpmd::sim
