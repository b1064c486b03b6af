// The mbufs of a stopped port that a wedged adapter may still read or write.
#pragma once

#include <memory>
#include <vector>

#include "compat/dpdk.hpp"

namespace ibpmd::driver {

// The adapter may answer only after the port, the pool and DPDK itself have gone:
//  - If the pool is freed first, its memory stays reserved until then, so nothing else gets it.
//  - After rte_eal_cleanup() nothing is freed, and no DPDK memory is touched.
class Quarantine {
 public:
  Quarantine();
  Quarantine(const Quarantine&) = delete;
  // It may run on the command thread, so it frees only into pools that any thread may use.
  ~Quarantine();

  // Takes every segment of the chain. Without memory for that, they are never freed.
  void add(rte_mbuf* chain) noexcept;
  // For the application's thread, once the adapter has let go: frees into any pool.
  void release() noexcept;
  [[nodiscard]] std::size_t size() const noexcept;

 private:
  using KeptZones = std::vector<std::shared_ptr<const rte_memzone>>;

  void free_segments(bool into_any_pool) noexcept;
  static void on_pool_event(rte_mempool_event event, rte_mempool* pool, void* unused) noexcept;
  [[nodiscard]] static KeptZones keep_memory_of(rte_mempool* pool);

  std::vector<rte_mbuf*> segments_;
  KeptZones kept_zones_;
};

}  // namespace ibpmd::driver
