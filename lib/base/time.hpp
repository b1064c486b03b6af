// Time as a value. Protocol code takes `now` as an argument and never reads a clock.
#pragma once

#include <chrono>

namespace ibpmd {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = Clock::duration;

// The deadline of something that has nothing to wait for.
inline constexpr Instant kNever = Instant::max();

}  // namespace ibpmd
