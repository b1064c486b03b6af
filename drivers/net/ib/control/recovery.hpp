// When to try a faulty adapter again, when to give up, and what the application is told.
#pragma once

#include <array>
#include <functional>
#include <string>

#include "ibpmd/base/result.hpp"
#include "ibpmd/base/time.hpp"

namespace ibpmd::driver {

// It reads no clock and touches no adapter. Each kRecovering is followed by one kRecovered or
// kFailed, unless the port is stopped first.
class Recovery {
 public:
  enum class Event : std::uint8_t { kRecovering, kRecovered, kFailed, kRemoved };
  using Listener = std::function<void(Event, std::string_view why)>;
  static constexpr std::size_t kCausesKept = 4;
  using Causes = std::array<std::string, kCausesKept>;

  // Gives up after `limit`, or at more than `reset_limit` faults in quick succession.
  Recovery(Duration limit, unsigned reset_limit, Listener listener)
      : limit_{limit}, reset_limit_{reset_limit}, listener_{std::move(listener)} {}

  // A started port has lost its adapter.
  void on_fault(std::string cause, Instant now);
  // Opening the device or making the queues failed.
  void on_attempt_failed(const Error& error, Instant now);
  void on_restored();
  // The application has stopped or reset the port.
  void forget();
  void note_cause(std::string cause) noexcept;
  void poll(Instant now);
  // The process has not run for that long, and so has not looked for the device.
  void on_pause(Duration length) noexcept {
    if (state_ != State::kNone) give_up_at_ += length;
  }

  [[nodiscard]] bool is_under_way() const noexcept { return state_ == State::kUnderWay; }
  [[nodiscard]] bool has_failed() const noexcept { return state_ == State::kFailed; }
  [[nodiscard]] bool is_removed() const noexcept { return removed_; }
  [[nodiscard]] Instant next_attempt() const noexcept { return next_attempt_; }
  [[nodiscard]] const Error& last_error() const noexcept { return last_error_; }
  // Newest first. Those not used yet are empty.
  [[nodiscard]] const Causes& causes() const noexcept { return causes_; }

 private:
  enum class State : std::uint8_t { kNone, kUnderWay, kFailed };

  void give_up(std::string_view why);

  const Duration limit_;
  const unsigned reset_limit_;
  const Listener listener_;
  State state_ = State::kNone;
  bool removed_ = false;
  unsigned faults_in_a_row_ = 0;
  unsigned failed_attempts_ = 0;
  Instant last_fault_{};
  Instant give_up_at_ = kNever;
  Instant next_attempt_{};
  Error last_error_;
  Causes causes_;
};

}  // namespace ibpmd::driver
