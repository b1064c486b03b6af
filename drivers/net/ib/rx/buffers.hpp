// The mbufs that a receive QP posts. The application's thread takes them from the pool at the start
// and gives them back at the stop. Their number never changes in between: a queue gives one buffer
// back for each that it is handed. So neither polling nor a recovery needs the pool.
#pragma once

#include <algorithm>
#include <span>

#include "memory/dpdk_memory.hpp"
#include "memory/memory_map.hpp"
#include "memory/shared.hpp"
#include "multiprocess/process.hpp"
#include "rx/descriptor.hpp"

namespace ibpmd::driver {

// A stack of those that are neither posted nor with a queue. For whoever holds the QP's lock.
class RxBuffers : public OnNode {
 public:
  // A queue may hold this many times what is left for the QP. So one that nobody reads fills up,
  // and ARP and the other queues still have buffers.
  static constexpr unsigned kQueueShare = 4;

  // Throws if the pool is too small.
  RxBuffers(int node, rte_mempool* pool, std::uint32_t entries, unsigned mbufs_per_entry)
      : pool_{pool},
        entries_{entries},
        mbufs_per_entry_{mbufs_per_entry},
        extents_{shared_copy(data_extents_of(pool))},
        uniform_{mbufs_per_entry == 1 && extents_.size() == 1 && has_buffers_in_place(pool)},
        mbufs_{make_array<rte_mbuf*>(node, (entries + entries / kQueueShare) * mbufs_per_entry)} {
    const std::uint32_t needed = entries * mbufs_per_entry;
    if (!allocate(needed)) {
      fail(ENOMEM,
           "mbuf pool {} cannot spare {} mbufs for the receive ring: make it larger, or ask for "
           "fewer receive descriptors",
           pool->name, needed);
    }
    total_ = spare_;
  }

  // With these, a queue holds as many packets as it has descriptors. Call it once at most.
  void take_extra() noexcept {
    (void)allocate(total_ / kQueueShare);
    total_ = spare_;
  }

  // What all mbufs of a WQE hold.
  [[nodiscard]] std::uint32_t longest_completion() const noexcept {
    return first_room_of(pool_) + (mbufs_per_entry_ - 1) * later_room_of(pool_);
  }

  [[nodiscard]] rte_mempool* pool() const noexcept { return pool_; }
  [[nodiscard]] std::uint32_t entries() const noexcept { return entries_; }
  [[nodiscard]] unsigned mbufs_per_entry() const noexcept { return mbufs_per_entry_; }
  [[nodiscard]] std::uint32_t total() const noexcept { return total_; }
  // The memory to register, in order of address.
  [[nodiscard]] const SharedVector<Extent>& extents() const noexcept { return extents_; }
  // One mbuf for each WQE, one key for all, and each buffer just after its mbuf.
  [[nodiscard]] bool is_uniform() const noexcept { return uniform_; }

  // False for an mbuf whose buffer the program has moved out of that memory since the start.
  [[nodiscard]] bool can_post(const rte_mbuf* mbuf) const noexcept {
    const auto after = std::ranges::upper_bound(
        extents_, reinterpret_cast<std::uintptr_t>(mbuf->buf_addr), {}, &Extent::start);
    return uniform_ ||
           (after != extents_.begin() &&
            std::prev(after)->contains(mbuf->buf_addr, rte_pktmbuf_data_room_size(pool_)));
  }

  [[nodiscard]] std::uint32_t spare() const noexcept { return spare_; }
  [[nodiscard]] std::uint32_t spare_entries() const noexcept {
    return uniform_ ? spare_ : spare_ / mbufs_per_entry_;
  }
  // Valid until the next push.
  [[nodiscard]] std::span<rte_mbuf* const> pop(std::uint32_t count) noexcept {
    return {&mbufs_[spare_ -= count], count};
  }
  void push(rte_mbuf* mbuf) noexcept {
    mbufs_[spare_] = mbuf;
    keep_store_order();
    ++spare_;
  }
  void push_chain(rte_mbuf* chain) noexcept {
    uniform_ ? push(chain) : unlink_chain(chain, [this](rte_mbuf* mbuf) { push(mbuf); });
  }
  // Empties a ring of mbufs.
  void push_all(rte_ring* ring) noexcept {
    spare_ += rte_ring_sc_dequeue_burst(ring, reinterpret_cast<void**>(mbufs_.get() + spare_),
                                        total_ - spare_, nullptr);
  }
  void forget(const rte_mbuf* mbuf) noexcept {
    spare_ = std::remove(mbufs_.get(), mbufs_.get() + spare_, mbuf) - mbufs_.get();
  }

  // How many a secondary process took with it when it died. Any queue with this pool makes them up.
  [[nodiscard]] std::atomic<std::uint32_t>& missing() const noexcept { return missing_; }

 private:
  [[nodiscard]] bool allocate(std::uint32_t count) noexcept {
    auto** const end = reinterpret_cast<void**>(mbufs_.get() + spare_);
    // Past the cache if possible, which filling would strand mbufs in.
    const bool allocated = rte_mempool_generic_get(pool_, end, count, nullptr) == 0 ||
                           rte_mempool_get_bulk(pool_, end, count) == 0;
    if (allocated) spare_ += count;
    return allocated;
  }

  rte_mempool* const pool_;
  const std::uint32_t entries_;
  const unsigned mbufs_per_entry_;
  const SharedVector<Extent> extents_;
  const bool uniform_;
  std::uint32_t total_ = 0;
  mutable std::atomic<std::uint32_t> missing_{0};
  const DpdkArray<rte_mbuf*> mbufs_;
  alignas(RTE_CACHE_LINE_SIZE) std::uint32_t spare_ = 0;
};

// Takes `count` mbufs from a pool, and says where they are: in `room`, or still in the cache, as
// DPDK's vector drivers read them. Null if the pool is short.
[[nodiscard, gnu::always_inline]] inline rte_mbuf* const* take_from_pool(rte_mempool* pool,
                                                                         rte_mempool_cache* cache,
                                                                         unsigned count,
                                                                         rte_mbuf** room) noexcept {
  if (cache != nullptr && cache->len >= count) [[likely]] {
    cache->len -= count;
    keep_store_order();
    return reinterpret_cast<rte_mbuf**>(&cache->objs[cache->len]);
  }
  return allocate_mbufs(pool, {room, count}) ? room : nullptr;
}

}  // namespace ibpmd::driver
