// Time in which its reader ran. A deadline that counts it survives SIGSTOP, a debugger or a spell
// without the CPU, none of which says anything about what is being waited for.
#pragma once

#include <algorithm>
#include <optional>

#include "ibpmd/base/time.hpp"

namespace ibpmd {

// It starts at its first reading. Read it more often than kLongestGap, or it runs slow.
class Stopwatch {
 public:
  // A longer time between two readings counts as this much.
  static constexpr Duration kLongestGap = std::chrono::milliseconds{100};

  Duration read(Instant now) noexcept {
    const Instant last = last_.value_or(now);
    last_ = std::max(last, now);
    return elapsed_ += std::min(*last_ - last, kLongestGap);
  }

  // The time since the last reading does not count.
  void skip_to(Instant now) noexcept { last_ = now; }

 private:
  std::optional<Instant> last_;
  Duration elapsed_{};
};

}  // namespace ibpmd
