// The benchmark's second lcore. While one of these exists, each lcore has a CPU of its own.
#pragma once

#include <rte_launch.h>
#include <rte_lcore.h>
#include <rte_pause.h>
#include <sched.h>

#include <atomic>
#include <functional>
#include <stdexcept>

namespace ibpmd::bench {

class OtherCore {
 public:
  OtherCore() {
    sched_getaffinity(0, sizeof allowed_, &allowed_);
    if (CPU_COUNT(&allowed_) < 2) throw std::runtime_error{"this benchmark needs two CPUs"};
    stay_on(true);
    rte_eal_remote_launch([](void* self) { return static_cast<OtherCore*>(self)->serve(); }, this,
                          kLcore);
  }
  OtherCore(const OtherCore&) = delete;
  ~OtherCore() {
    ending_ = true;
    rte_eal_wait_lcore(kLcore);
    sched_setaffinity(0, sizeof allowed_, &allowed_);
  }

  // Runs `there` on it and `here` on the caller, at the same time.
  void run(
      const std::function<void()>& there, const std::function<void()>& here = [] {}) {
    work_.store(&there, std::memory_order_release);
    here();
    while (work_.load(std::memory_order_acquire) != nullptr) rte_pause();
  }

 private:
  static constexpr unsigned kLcore = 1;

  // The first and the last CPU are the least likely to share a core.
  void stay_on(bool first) const {
    cpu_set_t one{};
    for (int cpu = 0; cpu < CPU_SETSIZE && !(first && CPU_COUNT(&one) != 0); ++cpu) {
      if (!CPU_ISSET(cpu, &allowed_)) continue;
      CPU_ZERO(&one);
      CPU_SET(cpu, &one);
    }
    sched_setaffinity(0, sizeof one, &one);
  }

  int serve() {
    stay_on(false);
    for (; !ending_.load(std::memory_order_relaxed); rte_pause()) {
      const std::function<void()>* const work = work_.load(std::memory_order_acquire);
      if (work == nullptr) continue;
      (*work)();
      work_.store(nullptr, std::memory_order_release);
    }
    return 0;
  }

  cpu_set_t allowed_{};
  alignas(64) std::atomic<const std::function<void()>*> work_{nullptr};
  std::atomic<bool> ending_{false};
};

}  // namespace ibpmd::bench
