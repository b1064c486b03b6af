// Keeps one data-path thread out of a resource while the control path rebuilds it.
#pragma once

#include <atomic>
#include <cstdint>

namespace ibpmd::driver {

// The data path stores that it is inside and then loads `open_`; the control path does the reverse.
// That needs a store-load barrier on both sides, and settle() lets the control path pay for both.
// One thread at a time may use a gate, as with a DPDK queue. Gates start closed.
class Gate {
 public:
  [[nodiscard]] bool enter() noexcept {
    inside_.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (open_.load(std::memory_order_acquire)) [[likely]] {
      return true;
    }
    leave();
    return false;
  }

  void leave() noexcept { inside_.store(false, std::memory_order_release); }

  void open() noexcept { open_.store(true, std::memory_order_release); }
  void close() noexcept { open_.store(false, std::memory_order_relaxed); }

  // Runs a barrier on every thread of the process. After close() and this, a gate that has been
  // seen empty once lets nobody in.
  static void settle() noexcept;
  [[nodiscard]] bool is_empty() const noexcept { return !inside_.load(std::memory_order_acquire); }

 private:
  std::atomic<bool> inside_{false};
  std::atomic<bool> open_{false};
};

}  // namespace ibpmd::driver
