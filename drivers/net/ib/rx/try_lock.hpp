// A lock that nobody waits for.
#pragma once

#include <atomic>

#include "multiprocess/process.hpp"

namespace ibpmd::driver {

class TryLock {
 public:
  [[nodiscard]] bool try_lock() noexcept {
    Process nobody = Process::kNobody;
    return holder_.load(std::memory_order_relaxed) == nobody &&
           holder_.compare_exchange_strong(nobody, this_process(), std::memory_order_acquire);
  }

  void unlock() noexcept { holder_.store(Process::kNobody, std::memory_order_release); }

  [[nodiscard]] Process holder() const noexcept { return holder_.load(std::memory_order_acquire); }

 private:
  std::atomic<Process> holder_{Process::kNobody};
};

}  // namespace ibpmd::driver
