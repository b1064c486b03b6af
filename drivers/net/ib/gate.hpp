// Keeps one data-path thread out of a resource while the control path rebuilds or uses it.
#pragma once

#include <atomic>
#include <cstdint>

#include "multiprocess/process.hpp"

namespace ibpmd::driver {

// The data path stores that it is inside and then loads the state; the control path does the
// reverse. That needs a store-load barrier on both sides, and settle() lets the control path pay
// for both. One thread at a time may enter a gate, as with a DPDK queue. Gates start closed.
//
// A secondary process pays for its own barrier. It puts its number beside the state, which keeps
// everybody else out if it dies inside.
class Gate {
 public:
  [[nodiscard]] bool enter() noexcept {
    inside_.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (state_.load(std::memory_order_acquire) == kOpen) [[likely]] {
      return true;
    }
    leave();
    return false;
  }
  void leave() noexcept { inside_.store(false, std::memory_order_release); }

  [[nodiscard]] bool enter_as_secondary() noexcept {
    std::uint32_t open = kOpen;
    return state_.compare_exchange_strong(
        open, static_cast<std::uint32_t>(this_process()) << kProcessShift | kOpen,
        std::memory_order_acquire);
  }
  // The primary does this for one that has died.
  void leave_as_secondary() noexcept { state_.fetch_and(kStateMask, std::memory_order_release); }
  [[nodiscard]] Process secondary_inside() const noexcept {
    return Process{state_.load(std::memory_order_acquire) >> kProcessShift};
  }

  // After either way in has failed: waits a moment if the gate is only borrowed.
  [[nodiscard]] bool enter_when_returned() noexcept;

  void open() noexcept { set(kOpen); }
  void close() noexcept { set(kClosed); }
  // Runs a barrier on every thread of the process. After close() and this, a gate that has been
  // seen empty once lets nobody in.
  static void settle() noexcept;
  [[nodiscard]] bool is_empty() const noexcept {
    return !inside_.load(std::memory_order_acquire) && secondary_inside() == Process::kNobody;
  }
  [[nodiscard]] bool is_closed() const noexcept {
    return (state_.load(std::memory_order_relaxed) & kStateMask) == kClosed;
  }

  // For the control path: returns what `work` does behind the gate, or false if a burst is inside.
  template <class Work>
  [[nodiscard]] bool borrow(const Work& work) noexcept {
    const bool was_open = !is_closed();
    if (was_open) {
      set(kBorrowed);
      settle();
    }
    const bool result = empties_soon() && work();
    if (was_open) open();
    return result;
  }

 private:
  static constexpr std::uint32_t kClosed = 0;
  static constexpr std::uint32_t kOpen = 1;
  static constexpr std::uint32_t kBorrowed = 2;
  static constexpr std::uint32_t kStateMask = 3;
  static constexpr unsigned kProcessShift = 2;

  void set(std::uint32_t state) noexcept {
    for (std::uint32_t old = state_;
         !state_.compare_exchange_weak(old, (old & ~kStateMask) | state);) {
    }
  }
  [[nodiscard]] bool empties_soon() const noexcept;

  std::atomic<bool> inside_{false};
  std::atomic<std::uint32_t> state_{kClosed};
};

}  // namespace ibpmd::driver
