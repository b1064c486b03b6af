// A thread of the driver's own, and what keeps the lcores from starving it.
#pragma once

#include <pthread.h>

#include <functional>

#include "ibpmd/base/time.hpp"

namespace ibpmd::driver {

class ControlThread {
 public:
  // The name starts with "net_ib-", and has at most 15 characters. The thread takes no signals. It
  // runs on the CPUs that no lcore has, or on any of the lcores' if there are none.
  ControlThread(const char* name, std::function<void()> body);
  ControlThread(const ControlThread&) = delete;
  // Abandons the thread, unless it was joined.
  ~ControlThread();

  // False if the body has not returned by then.
  bool join(Duration patience) noexcept;
  // Zero once it has ended.
  [[nodiscard]] Duration cpu_time() const noexcept;

 private:
  pthread_t thread_{};
  bool joined_ = false;
};

// Whether a thread of this process has a CPU or waits for one, as opposed to sleeping.
[[nodiscard]] bool is_runnable(pid_t thread) noexcept;

// Raises the driver's threads just above the real-time threads that share the caller's CPUs, if
// there are any. False if that is not permitted.
[[nodiscard]] bool outrank_real_time_threads() noexcept;

}  // namespace ibpmd::driver
