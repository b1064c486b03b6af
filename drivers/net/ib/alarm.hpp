// Wakes a port's control thread, which sleeps long while nothing happens. While it is awake, bursts
// leave work for it without a system call.
#pragma once

#include <sys/eventfd.h>

#include <array>
#include <atomic>

#include "multiprocess/process.hpp"

namespace ibpmd::driver {

class Alarm {
 public:
  // Before any burst.
  void set_eventfd(std::uint16_t port_id, int fd) noexcept {
    port_id_ = port_id;
    fd_ = fd;
  }
  static void set_eventfd_of_secondary(std::uint16_t port_id, int fd) noexcept {
    fds_of_secondary_[port_id] = fd;
  }
  [[nodiscard]] int eventfd() const noexcept {
    return this_process() == Process::kPrimary ? fd_ : fds_of_secondary_[port_id_];
  }

  // For the control thread. After doze() it must look for work once more before it sleeps.
  void doze() noexcept {
    dozing_.store(true, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  void rise() noexcept { dozing_.store(false, std::memory_order_relaxed); }

  void wake() const noexcept { eventfd_write(eventfd(), 1); }
  // For whoever has just left work for it.
  void wake_if_dozing() noexcept {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (dozing_.load(std::memory_order_relaxed) && dozing_.exchange(false)) wake();
  }

 private:
  std::atomic<bool> dozing_{false};
  std::uint16_t port_id_ = 0;
  int fd_ = -1;
  static inline std::array<int, RTE_MAX_ETHPORTS> fds_of_secondary_{};
};

}  // namespace ibpmd::driver
