// A lock that nobody waits for.
#pragma once

#include <atomic>

namespace ibpmd::driver {

class TryLock {
 public:
  [[nodiscard]] bool try_lock() noexcept {
    return !held_.load(std::memory_order_relaxed) &&
           !held_.exchange(true, std::memory_order_acquire);
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace ibpmd::driver
