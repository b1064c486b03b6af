// Keeps one data-path thread out of a resource while the control path rebuilds or uses it.
#pragma once

#include <atomic>
#include <cstdint>

namespace ibpmd::driver {

// The data path stores that it is inside and then loads the state; the control path does the
// reverse. That needs a store-load barrier on both sides, and settle() lets the control path pay
// for both. One thread at a time may enter a gate, as with a DPDK queue. Gates start closed.
class Gate {
 public:
  [[nodiscard]] bool enter() noexcept {
    inside_.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (state_.load(std::memory_order_acquire) == State::kOpen) [[likely]] {
      return true;
    }
    leave();
    return false;
  }
  // After enter() has failed: waits a moment if the gate is only borrowed.
  [[nodiscard]] bool enter_when_returned() noexcept;
  void leave() noexcept { inside_.store(false, std::memory_order_release); }

  void open() noexcept { state_.store(State::kOpen, std::memory_order_release); }
  void close() noexcept { state_.store(State::kClosed, std::memory_order_relaxed); }
  // Runs a barrier on every thread of the process. After close() and this, a gate that has been
  // seen empty once lets nobody in.
  static void settle() noexcept;
  [[nodiscard]] bool is_empty() const noexcept { return !inside_.load(std::memory_order_acquire); }
  [[nodiscard]] bool is_closed() const noexcept {
    return state_.load(std::memory_order_relaxed) == State::kClosed;
  }

  // For the control path: returns what `work` does behind the gate, or false if a burst is inside.
  template <class Work>
  [[nodiscard]] bool borrow(const Work& work) noexcept {
    const bool was_open = !is_closed();
    if (was_open) {
      state_.store(State::kBorrowed, std::memory_order_relaxed);
      settle();
    }
    const bool result = empties_soon() && work();
    if (was_open) open();
    return result;
  }

 private:
  enum class State : std::uint8_t { kClosed, kOpen, kBorrowed };

  [[nodiscard]] bool empties_soon() const noexcept;

  std::atomic<bool> inside_{false};
  std::atomic<State> state_{State::kClosed};
};

}  // namespace ibpmd::driver
