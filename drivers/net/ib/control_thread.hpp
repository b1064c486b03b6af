// A thread of the driver's own, away from the data-plane CPUs.
#pragma once

#include <pthread.h>

#include <functional>

#include "ibpmd/base/time.hpp"

namespace ibpmd::driver {

class ControlThread {
 public:
  // At most 15 characters of name. The thread takes no signals.
  ControlThread(const char* name, std::function<void()> body);
  ControlThread(const ControlThread&) = delete;
  // Abandons the thread, unless it was joined.
  ~ControlThread();

  // False if the body has not returned by then.
  bool join(Duration patience) noexcept;

 private:
  pthread_t thread_{};
  bool joined_ = false;
};

}  // namespace ibpmd::driver
