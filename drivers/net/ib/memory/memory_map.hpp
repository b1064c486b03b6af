// The memory of this process that is safe to register: that whose end DPDK announces.
#pragma once

#include <functional>
#include <map>

#include "compat/dpdk.hpp"
#include "memory/regions.hpp"

namespace ibpmd::driver {

// Whether a pool's buffers lie apart from its mbufs.
[[nodiscard]] inline bool has_pinned_buffers(rte_mempool* pool) noexcept {
  return (rte_pktmbuf_priv_flags(pool) & RTE_PKTMBUF_POOL_F_PINNED_EXT_BUF) != 0;
}

// Whether each buffer lies just after its mbuf: none is pinned elsewhere, or moved by the program.
[[nodiscard]] bool has_buffers_in_place(rte_mempool* pool) noexcept;
// Where a pool's packet data lies, in as few extents as possible.
[[nodiscard]] std::vector<Extent> data_extents_of(rte_mempool* pool);

class MemoryMap {
 public:
  // The first call subscribes to DPDK's memory and mempool events.
  [[nodiscard]] static MemoryMap& instance();

  void add_watcher(RegionTable& table);
  void remove_watcher(RegionTable& table) noexcept;

  // For external memory, which raises no event: rte_dev_dma_map() and rte_dev_dma_unmap().
  void map_external(const Extent& extent);
  void unmap_external(const Extent& extent) noexcept;

  // Calls `use` with the pool, external memory or heap pages that hold the address, if any do. No
  // watcher is told of their end before it returns.
  void with_extent_around(const void* address, const std::function<void(const Extent&)>& use);

 private:
  MemoryMap();
  void add_pool(rte_mempool* pool) noexcept;
  void remove_pool(const rte_mempool* pool) noexcept;
  void tell_watchers(const Extent& gone) noexcept;

  // DPDK calls us with its hot-plug lock held, so nothing may allocate from DPDK under this one.
  std::mutex mutex_;
  std::vector<RegionTable*> watchers_;
  std::multimap<const rte_mempool*, Extent> extents_;  // External memory is under null.
};

}  // namespace ibpmd::driver
