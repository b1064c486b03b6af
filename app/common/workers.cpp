#include "common/workers.hpp"

#include <rte_launch.h>
#include <rte_lcore.h>
#include <rte_pause.h>

#include <algorithm>

namespace ibpmd::app {

void pause_for(Idle idle) {
  if (idle == Idle::kSpin) {
    rte_pause();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds{20});
  }
}

Workers::Workers(std::size_t jobs, Idle idle, Step step)
    : jobs_{jobs}, idle_{idle}, step_{std::move(step)} {
  unsigned lcore = 0;
  RTE_LCORE_FOREACH_WORKER(lcore) {
    if (lcores_.size() < jobs && rte_eal_get_lcore_state(lcore) == WAIT) lcores_.push_back(lcore);
  }
  if (lcores_.empty()) {
    thread_ = std::thread{[this] {
      rte_thread_register();  // For a mempool cache. Without one it is only slower.
      loop(0);
      rte_thread_unregister();
    }};
  }
  const auto enter = [](void* argument) {
    const auto& self = *static_cast<const Workers*>(argument);
    self.loop(std::ranges::find(self.lcores_, rte_lcore_id()) - self.lcores_.begin());
    return 0;
  };
  for (const unsigned chosen : lcores_) rte_eal_remote_launch(enter, this, chosen);
}

Workers::~Workers() {
  stopping_ = true;
  if (thread_.joinable()) thread_.join();
  for (const unsigned lcore : lcores_) rte_eal_wait_lcore(lcore);
}

unsigned Workers::lcore_of(std::size_t job) const {
  return lcores_.empty() ? rte_get_main_lcore() : lcores_[job % lcores_.size()];
}

void Workers::loop(std::size_t first_job) const {
  const std::size_t stride = std::max<std::size_t>(lcores_.size(), 1);
  while (!stopping_.load(std::memory_order_relaxed)) {
    bool busy = false;
    for (std::size_t job = first_job; job < jobs_; job += stride) busy |= step_(job);
    if (!busy) pause_for(idle_);
  }
}

}  // namespace ibpmd::app
