// Mbufs that have left their ring slots, but that the adapter may still read or write.
#pragma once

#include <memory>
#include <vector>

#include "compat/dpdk.hpp"

namespace ibpmd::driver {

// Its destruction sends the mbufs home, so it is given to the command that stops the adapter from
// using them. On a wedged adapter that may be after the port, the pool and DPDK itself have gone:
//  - If the pool is freed first, its memory stays reserved until then, so nothing else gets it.
//  - After rte_eal_cleanup() nothing is freed, and no DPDK memory is touched.
class Quarantine {
 public:
  // With room for that many mbufs, so that add() cannot fail.
  explicit Quarantine(std::size_t mbufs);
  Quarantine(const Quarantine&) = delete;
  ~Quarantine();

  // Takes every segment of the chain, which may be null.
  void add(rte_mbuf* chain) noexcept;

 private:
  using KeptZones = std::vector<std::shared_ptr<const rte_memzone>>;

  static void on_pool_event(rte_mempool_event event, rte_mempool* pool, void* unused) noexcept;
  [[nodiscard]] static KeptZones keep_memory_of(rte_mempool* pool);

  std::vector<rte_mbuf*> segments_;
  KeptZones kept_zones_;
};

}  // namespace ibpmd::driver
