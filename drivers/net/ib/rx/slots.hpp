// The mbufs that the entries of the receive ring point to.
#pragma once

#include "memory/dpdk_memory.hpp"
#include "memory/memory_map.hpp"
#include "memory/quarantine.hpp"
#include "rx/descriptor.hpp"
#include "simd.hpp"

namespace ibpmd::driver {

// Each mbuf belongs to its slot until another takes its place, so none depends on a completion to
// come home. A Batch is a ring's, and starts at the entry that completes next.
class RxSlots {
 public:
  // `regions` cover the pool, in order of address. The slots stay empty until fill().
  RxSlots(int node, rte_mempool* pool, std::vector<Region> regions, std::uint32_t entries,
          unsigned mbufs_per_entry)
      : mbufs_{make_array<rte_mbuf*>(node, entries * mbufs_per_entry)},
        pool_{pool},
        post_offset_{buffer_offset_of(pool) + kPostOffset},
        entries_{entries},
        mbufs_per_entry_{mbufs_per_entry},
        uniform_{mbufs_per_entry == 1 && regions.size() == 1 && !has_pinned_buffers(pool)},
        regions_{std::move(regions)} {}

  // Posts every entry. Throws if the pool is too small, and then has posted nothing.
  template <class Ring>
  void fill(Ring& ring) {
    const std::uint32_t count = entries_ * mbufs_per_entry_;
    if (!allocate(mbufs_.get(), count, nullptr) && !allocate(mbufs_.get(), count, own_cache())) {
      fail(ENOMEM,
           "mbuf pool {} cannot spare {} mbufs for the receive ring: make it larger, or ask for "
           "fewer receive descriptors",
           pool_->name, count);
    }
    do {
      const auto batch = ring.vacant(hca::kMaxBatch);
      for (unsigned index = 0; index < batch.size; ++index) point_at_slot(batch, index);
      ring.post(batch);
      advance(batch.size);
    } while (next_ != 0);
  }

  void surrender(Quarantine& quarantine) noexcept {
    for (rte_mbuf* mbuf : std::span{mbufs_.get(), entries_ * mbufs_per_entry_}) {
      quarantine.add(mbuf);
    }
  }

  // One mbuf for each entry, one key for all, and each buffer just after its mbuf.
  [[nodiscard]] bool is_uniform() const noexcept { return uniform_; }
  [[nodiscard]] std::uint32_t entries_before_wrap() const noexcept { return entries_ - next_; }
  [[nodiscard]] bool has_just_wrapped() const noexcept { return next_ == 0; }
  void advance(unsigned entries) noexcept { next_ = (next_ + entries) & (entries_ - 1); }

  [[nodiscard]] rte_mempool_cache* own_cache() const noexcept {
    return rte_mempool_default_cache(pool_, rte_lcore_id());
  }

  // The mbufs of the batch's entry, and of those after it.
  [[nodiscard]] rte_mbuf** at(unsigned index) const noexcept {
    return &mbufs_[(next_ + index) * mbufs_per_entry_];
  }

  // In a uniform ring: moves the batch's mbufs to `taken`, and gives their entries fresh ones,
  // whose addresses follow from their own, so they are not touched. False if the pool is short.
  template <Simd Level, class Batch>
  [[nodiscard, gnu::always_inline]] bool exchange(const Batch& batch, rte_mbuf** taken,
                                                  rte_mempool_cache* cache) noexcept {
    rte_mbuf* const* fresh = spare_.data();
    if (cache != nullptr && cache->len >= batch.size) [[likely]] {
      cache->len -= batch.size;  // Read in place, as DPDK's vector drivers do.
      fresh = reinterpret_cast<rte_mbuf**>(&cache->objs[cache->len]);
    } else if (!allocate(spare_.data(), batch.size, cache)) {
      return false;
    }
    rte_mbuf** const slots = &mbufs_[next_];
    const std::size_t offset = post_offset_;
    const auto point_at_fresh = [&](std::size_t index) {
      batch.set_only_address(index, reinterpret_cast<std::uint8_t*>(fresh[index]) + offset);
    };
    std::size_t index = 0;
    if constexpr (Level != Simd::kPortable) {
      for (; index + 4 <= batch.size; index += 4) {
        copy_32<Level>(&taken[index], &slots[index]);
        copy_32<Level>(&slots[index], &fresh[index]);
#pragma GCC unroll 4
        for (std::size_t lane = 0; lane < 4; ++lane) point_at_fresh(index + lane);
      }
    }
    for (; index < batch.size; ++index) {
      taken[index] = std::exchange(slots[index], fresh[index]);
      point_at_fresh(index);
    }
    return true;
  }

  // In any ring: links the mbufs that hold an entry's datagram, and puts fresh ones in their slots.
  // Null if the pool is short. Either way, point_at_slot() must follow.
  [[nodiscard]] rte_mbuf* take_chain(unsigned index, std::uint32_t length, std::uint16_t port_id,
                                     rte_mempool_cache* cache) noexcept {
    const std::uint32_t later_room = later_room_of(pool_);
    std::uint32_t rest = length - std::min(length, first_room_of(pool_));
    const unsigned count = 1 + (rest + later_room - 1) / later_room;
    std::array<rte_mbuf*, hca::kMaxReceiveSges> taken;
    if (!allocate(taken.data(), count, cache)) return nullptr;
    std::swap_ranges(at(index), at(index) + count, taken.begin());
    taken[0]->data_off = kFrameOffset;
    taken[0]->data_len = length - rest - kCompletionExcess;
    taken[0]->pkt_len = length - kCompletionExcess;
    for (unsigned sge = 1; sge < count; ++sge) {
      rte_mbuf* const segment = taken[sge - 1]->next = taken[sge];
      rte_pktmbuf_reset(segment);
      segment->port = port_id;
      segment->pkt_len = segment->data_len = std::min(rest, later_room);
      rest -= segment->data_len;
    }
    taken[0]->nb_segs = count;
    return taken[0];
  }

  template <class Batch>
  void point_at_slot(const Batch& batch, unsigned index) const noexcept {
    for (unsigned sge = 0; sge < mbufs_per_entry_; ++sge) {
      const auto* buffer = static_cast<const std::uint8_t*>(at(index)[sge]->buf_addr);
      const auto after =
          std::ranges::upper_bound(regions_, reinterpret_cast<std::uintptr_t>(buffer), {},
                                   [](const Region& region) { return region.extent.start; });
      batch.set_address(index, sge, buffer + (sge == 0 ? kPostOffset : RTE_PKTMBUF_HEADROOM));
      batch.set_lkey(index, sge, std::prev(after)->lkey);
    }
  }

 private:
  [[nodiscard, gnu::noinline]] bool allocate(rte_mbuf** mbufs, unsigned count,
                                             rte_mempool_cache* cache) noexcept {
    return rte_mempool_generic_get(pool_, reinterpret_cast<void**>(mbufs), count, cache) == 0;
  }

  const DpdkArray<rte_mbuf*> mbufs_;
  rte_mempool* const pool_;
  const std::size_t post_offset_;
  const std::uint32_t entries_;
  std::uint32_t next_ = 0;
  const std::uint32_t mbufs_per_entry_;
  const bool uniform_;
  const std::vector<Region> regions_;
  std::array<rte_mbuf*, hca::kMaxBatch> spare_{};
};

}  // namespace ibpmd::driver
