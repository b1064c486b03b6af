#include "gate.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "compat/dpdk.hpp"

namespace ibpmd::driver {

namespace {

// Outlasts a burst on another core, but not a thread that the kernel has preempted.
constexpr unsigned kGateSpins = 1000;

}  // namespace

bool Gate::empties_soon() const noexcept {
  for (unsigned spin = 0; spin < kGateSpins; ++spin, rte_pause()) {
    if (is_empty()) return true;
  }
  return false;
}

// The borrower may have lost its CPU to the caller. Refusing the burst instead would make most
// applications drop it.
bool Gate::enter_when_returned() noexcept {
  constexpr unsigned kNaps = 1000;
  for (unsigned tries = 0; tries < kGateSpins + kNaps; ++tries) {
    if (is_closed()) return false;
    if (state_.load(std::memory_order_relaxed) == kOpen &&
        (this_process() == Process::kPrimary ? enter() : enter_as_secondary())) {
      return true;
    }
    tries < kGateSpins ? rte_pause() : std::this_thread::sleep_for(std::chrono::microseconds{20});
  }
  return false;
}

void Gate::settle() noexcept {
  const auto membarrier = [](int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; };
  static const bool registered = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
  if (registered && membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // A seccomp filter may refuse it. No processor holds a store back for anything like this long.
  std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

}  // namespace ibpmd::driver
