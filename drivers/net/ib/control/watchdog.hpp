// Finds an adapter that has stopped without saying so, as mlx5 does when its firmware stalls.
#pragma once

#include <cstdint>
#include <utility>

#include "ibpmd/base/stopwatch.hpp"

namespace ibpmd::driver {

// It judges only work that must complete: the service's sends, and a datagram to ourselves. So
// overload, an empty pool and an application that does not poll never look like a fault. It counts
// only time in which it ran, so neither does a process that is paused or starved.
class Watchdog {
 public:
  // Running totals.
  struct Observation {
    std::uint64_t polls = 0;
    std::uint64_t receives = 0;
    std::uint32_t service_posted = 0;
    std::uint32_t service_completed = 0;
    std::uint64_t refused_bursts = 0;
    std::uint64_t sent = 0;
  };
  enum class Verdict : std::uint8_t { kHealthy, kSendProbe, kStalled };

  // A limited member of its partition cannot receive from itself.
  Watchdog(Duration period, bool hears_itself) noexcept
      : interval_{period / kChecksInPeriod}, hears_itself_{hears_itself} {}

  [[nodiscard]] bool is_due(Instant now) noexcept {
    return interval_ != Duration::zero() && ran_.read(now) >= next_check_;
  }

  [[nodiscard]] Verdict check(const Observation& seen, Instant now) noexcept {
    next_check_ = ran_.read(now) + interval_;
    const Observation before = std::exchange(last_, seen);
    const bool silent = hears_itself_ && seen.receives == before.receives;
    // One poll may have started before the probe arrived.
    const bool probe_lost =
        std::exchange(probed_, false) && silent && seen.polls > before.polls + 1;
    const bool sends_stuck = before.service_posted != before.service_completed &&
                             seen.service_completed == before.service_completed;
    strikes_ = probe_lost || sends_stuck ? strikes_ + 1 : 0;
    if (strikes_ >= kStrikes) return Verdict::kStalled;
    const bool queues_blocked =
        seen.refused_bursts != before.refused_bursts && seen.sent == before.sent;
    return silent || queues_blocked ? Verdict::kSendProbe : Verdict::kHealthy;
  }

  void on_probe_sent() noexcept {
    probed_ = true;
    ++last_.service_posted;
  }

 private:
  static constexpr unsigned kStrikes = 4;
  // One check sees the last sign of life, and the next sends the first probe.
  static constexpr unsigned kChecksInPeriod = kStrikes + 1;

  Duration interval_;
  bool hears_itself_;
  bool probed_ = false;
  unsigned strikes_ = 0;
  Stopwatch ran_;
  Duration next_check_{};
  Observation last_;
};

}  // namespace ibpmd::driver
