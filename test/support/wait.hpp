// Waiting on conditions. The deadline is generous: only a failing test ever meets it.
#pragma once

#include <chrono>
#include <thread>

#include "ibpmd/base/time.hpp"

namespace ibpmd::test {

inline constexpr Duration kPatience = std::chrono::seconds{30};

// Whether `condition` came true in time. It sleeps between tries, which lets the device run.
template <class Condition>
[[nodiscard]] bool eventually(Condition condition, Duration patience = kPatience) {
  const Instant deadline = Clock::now() + patience;
  for (;;) {
    const bool late = Clock::now() > deadline;
    if (condition()) return true;
    if (late) return false;
    std::this_thread::sleep_for(std::chrono::microseconds{100});
  }
}

// Whether `condition` held all through `period`: for showing that something does not happen.
template <class Condition>
[[nodiscard]] bool throughout(Duration period, Condition condition) {
  return !eventually([&] { return !condition(); }, period);
}

}  // namespace ibpmd::test
