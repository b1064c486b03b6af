// Decides whether to wait for a process that has not taken what was written for it.
#pragma once

#include "ibpmd/base/time.hpp"
#include "ibpmd/sim/common/system.hpp"

namespace ibpmd::sim {

// A process that merely waits for a CPU must not lose packets, and a stopped one must hold up
// nobody.
class ReaderWatch {
 public:
  ReaderWatch(pid_t pid, Duration patience) : pid_(pid), patience_(patience) {}

  // Call while there is no room. `position` moves whenever the reader takes something.
  bool is_worth_waiting(uint64_t position) {
    constexpr std::chrono::milliseconds kStoppedCheck{10};
    const Instant now = Clock::now();
    if (std::exchange(stuck_at_, position) != position) {
      stuck_since_ = now;
      next_look_ = now + kStoppedCheck;
      given_up_ = false;
    }
    if (!given_up_ && now > next_look_) {
      next_look_ = now + kStoppedCheck;
      given_up_ = now - stuck_since_ > patience_ || is_stopped(pid_);
    }
    return !given_up_;
  }

 private:
  pid_t pid_;
  Duration patience_;
  uint64_t stuck_at_ = ~uint64_t{0};
  Instant stuck_since_;
  Instant next_look_;
  bool given_up_ = false;
};

}  // namespace ibpmd::sim
