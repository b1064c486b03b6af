// Wakes a port's control thread, which sleeps long while nothing happens. While it is awake, bursts
// leave work for it without a system call.
#pragma once

#include <sys/eventfd.h>

#include <atomic>

namespace ibpmd::driver {

class Alarm {
 public:
  // Before any burst.
  void set_eventfd(int fd) noexcept { fd_ = fd; }

  // For the control thread. After doze() it must look for work once more before it sleeps.
  void doze() noexcept {
    dozing_.store(true, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  void rise() noexcept { dozing_.store(false, std::memory_order_relaxed); }

  void wake() const noexcept { eventfd_write(fd_, 1); }
  // For whoever has just left work for it.
  void wake_if_dozing() noexcept {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (dozing_.load(std::memory_order_relaxed) && dozing_.exchange(false)) wake();
  }

 private:
  std::atomic<bool> dozing_{false};
  int fd_ = -1;
};

}  // namespace ibpmd::driver
