#include "control_thread.hpp"

#include <csignal>
#include <memory>

#include "compat/dpdk.hpp"
#include "failure.hpp"

namespace ibpmd::driver {
namespace {

void run_body(void* argument) {
  const std::unique_ptr<std::function<void()>> body{static_cast<std::function<void()>*>(argument)};
  (*body)();
}

}  // namespace

ControlThread::ControlThread(const char* name, std::function<void()> body) {
  auto owned = std::make_unique<std::function<void()>>(std::move(body));
  // Applications stop their ports from signal handlers, which must not interrupt the port itself.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const int error = create_control_thread<run_body>(thread_, name, owned.get());
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (error != 0) fail(error, "cannot start thread {}: {}", name, errno_text(error));
  [[maybe_unused]] const auto* const now_the_threads = owned.release();
}

ControlThread::~ControlThread() {
  if (!joined_) pthread_detach(thread_);
}

bool ControlThread::join(Duration patience) noexcept {
  // By the wall clock, since ThreadSanitizer knows no other timed join.
  const std::chrono::nanoseconds end =
      std::chrono::system_clock::now().time_since_epoch() + patience;
  const timespec limit{end.count() / std::nano::den, end.count() % std::nano::den};
  joined_ = joined_ || pthread_timedjoin_np(thread_, nullptr, &limit) == 0;
  return joined_;
}

}  // namespace ibpmd::driver
