// The port's dev_private. Statistics and device information come from here, so they answer at once
// whatever the adapter does. Secondary processes map it: no vtable, and no pointer to the heap.
#pragma once

#include "alarm.hpp"
#include "counters.hpp"
#include "ibpmd/base/time.hpp"

namespace ibpmd::driver {

enum class Gauge : std::uint8_t {
  kMbufsHeld,
  kMbufsQuarantined,
  kWedged,
  kNeighbours,
  kRxQps,
  kCount
};

struct Snapshot {
  static constexpr std::size_t kMaxMadCounters = 48;

  struct Totals {
    std::array<Counters, kMaxQueues> rx;
    std::array<Counters, kMaxQueues> tx;
    std::array<Counters, kMaxQueues> rx_qps;
    Counters service;
    std::array<Counter, kMaxMadCounters> mad;
  };

  Counter& operator[](Gauge gauge) noexcept { return gauges[static_cast<std::size_t>(gauge)]; }

  Totals counted;
  // The writers never stop for a reset of the statistics. Readers subtract this instead.
  Totals at_last_reset;
  std::array<Counter, static_cast<std::size_t>(Gauge::kCount)> gauges;

  // For bursts. The time in which a destination could have answered: the service ran, and the link
  // was up.
  std::atomic<Duration> link_time;
  std::atomic<std::uint64_t> life;  // Names the data path. No two in the primary have the same.
  std::atomic<bool> link_given_up;  // It has been down so long that sends are taken and dropped.

  alignas(RTE_CACHE_LINE_SIZE) Alarm alarm;

  std::atomic<std::uint16_t> max_mtu;   // What the application may ask for.
  std::atomic<std::uint16_t> link_mtu;  // What the link carries, as far as is known.
  std::atomic<std::uint32_t> link_mbps;
  std::uint16_t max_tx_queues;
  std::array<char, 64> firmware;
};

}  // namespace ibpmd::driver
