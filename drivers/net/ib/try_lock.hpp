// A lock that nobody waits for without a limit.
#pragma once

#include <rte_pause.h>

#include <atomic>

namespace ibpmd::driver {

class TryLock {
 public:
  [[nodiscard]] bool try_lock() noexcept {
    return !held_.load(std::memory_order_relaxed) &&
           !held_.exchange(true, std::memory_order_acquire);
  }

  // Outlasts a burst on another core, but not a holder that the kernel has preempted.
  [[nodiscard]] bool try_lock_briefly() noexcept {
    constexpr unsigned kSpins = 1000;
    for (unsigned spin = 0; spin < kSpins; ++spin, rte_pause()) {
      if (try_lock()) return true;
    }
    return false;
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace ibpmd::driver
