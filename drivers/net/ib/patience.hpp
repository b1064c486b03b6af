// A wait with a deadline, in time in which the waiter ran.
#pragma once

#include <thread>

#include "ibpmd/base/stopwatch.hpp"

namespace ibpmd::driver {

// False if `done` still fails after `patience`. It sleeps between looks: a real-time caller that
// only yielded would keep the CPU from the thread that it waits for.
template <class Condition>
[[nodiscard]] bool wait_until(Duration patience, const Condition& done) {
  for (Stopwatch waited;; std::this_thread::sleep_for(std::chrono::microseconds{20})) {
    const bool expired = waited.read(Clock::now()) > patience;
    if (done()) return true;
    if (expired) return false;
  }
}

}  // namespace ibpmd::driver
