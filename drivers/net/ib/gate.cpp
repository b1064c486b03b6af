#include "gate.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

namespace ibpmd::driver {

void Gate::settle() noexcept {
  const auto membarrier = [](int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; };
  static const bool registered = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
  if (registered && membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // A seccomp filter may refuse it. No processor holds a store back for anything like this long.
  std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

}  // namespace ibpmd::driver
