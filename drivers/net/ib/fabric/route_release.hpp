// Decides when the queues get new routes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "ibpmd/base/time.hpp"

namespace ibpmd::driver {

// Packets that waited leave by the service's QP, so a queue with the route could overtake them. It
// gets the route once they have gone, or when more keep coming and so they never would.
class RouteRelease {
 public:
  struct Observation {
    bool drained = true;  // The queues' hand-over rings were emptied.
    std::uint32_t service_posted = 0;
    std::uint32_t service_completed = 0;
  };

  // For each step of the service while routes wait.
  [[nodiscard]] bool is_due(const Observation& seen, Instant now) noexcept {
    const Duration step = now - std::exchange(last_step_, now);
    const bool sent = std::exchange(completed_, seen.service_completed) != seen.service_completed;
    // A pause of the service or of the adapter does not show that more keep coming.
    if (sent || !seen.drained) busy_for_ += std::min(step, kLongestStep);
    const bool gone = seen.drained && seen.service_completed == seen.service_posted;
    if (!gone && busy_for_ < kPatience) return false;
    start_over();
    return true;
  }

  void start_over() noexcept { busy_for_ = {}; }

 private:
  static constexpr Duration kPatience = std::chrono::milliseconds{20};
  static constexpr Duration kLongestStep = std::chrono::milliseconds{2};

  Instant last_step_;
  Duration busy_for_{};
  std::uint32_t completed_ = 0;
};

}  // namespace ibpmd::driver
