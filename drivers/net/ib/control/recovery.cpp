#include "control/recovery.hpp"

#include <fmt/core.h>

#include "ibpmd/base/backoff.hpp"

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;

// Faults closer than this are taken to have one cause, which resetting does not cure.
constexpr Duration kQuickSuccession = 30s;
constexpr unsigned kFaultsWithoutDelay = 3;

}  // namespace

void Recovery::on_fault(std::string cause, Instant now) {
  const bool quick = faults_in_a_row_ != 0 && now - last_fault_ < kQuickSuccession;
  faults_in_a_row_ = quick ? faults_in_a_row_ + 1 : 1;
  last_fault_ = next_attempt_ = now;
  failed_attempts_ = 0;
  last_error_ = {};
  if (state_ != State::kUnderWay) give_up_at_ = now + limit_;
  note_cause(std::move(cause));
  if (state_ == State::kNone) {
    state_ = State::kUnderWay;
    listener_(Event::kRecovering, causes_.front());
  }
  if (reset_limit_ == 0) return;
  if (faults_in_a_row_ > reset_limit_) {
    next_attempt_ = now + limit_;
    give_up(fmt::format("{} faults came in quick succession", faults_in_a_row_));
  } else if (faults_in_a_row_ > kFaultsWithoutDelay) {
    next_attempt_ = now + backoff(100ms, 5s, faults_in_a_row_ - kFaultsWithoutDelay - 1);
  }
}

// No event tells of a device's return, so it is looked for: often at first, then less and less.
void Recovery::on_attempt_failed(const Error& error, Instant now) {
  next_attempt_ = std::max(next_attempt_, now + backoff(1ms, 250ms, failed_attempts_++ / 8));
  last_error_ = error;
}

void Recovery::on_restored() {
  if (state_ == State::kNone) return;
  if (state_ == State::kFailed) listener_(Event::kRecovering, "the adapter is back");
  state_ = State::kNone;
  removed_ = false;
  listener_(Event::kRecovered, {});
}

void Recovery::forget() {
  state_ = State::kNone;
  removed_ = false;
  faults_in_a_row_ = failed_attempts_ = 0;
  next_attempt_ = {};
}

void Recovery::note_cause(std::string cause) noexcept {
  std::shift_right(causes_.begin(), causes_.end(), 1);
  causes_.front() = std::move(cause);
}

void Recovery::poll(Instant now) {
  if (state_ == State::kNone || now < give_up_at_) return;
  give_up(last_error_.message.empty() ? causes_.front() : last_error_.message);
  if (last_error_.code == ENODEV && !std::exchange(removed_, true)) {
    listener_(Event::kRemoved, last_error_.message);
  }
}

void Recovery::give_up(std::string_view why) {
  if (std::exchange(state_, State::kFailed) == State::kUnderWay) listener_(Event::kFailed, why);
}

}  // namespace ibpmd::driver
