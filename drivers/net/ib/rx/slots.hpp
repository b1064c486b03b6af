// The mbufs that the WQEs of a receive QP point to.
#pragma once

#include "memory/regions.hpp"
#include "rx/buffers.hpp"
#include "simd.hpp"

namespace ibpmd::driver {

// An mbuf belongs to its slot and not to a CQE, so a dead adapter keeps none.
class RxSlots {
 public:
  // `regions` are the buffers' extents, registered.
  RxSlots(int node, RxBuffers& buffers, const std::vector<Region>& regions)
      : mbufs_{make_array<rte_mbuf*>(node, buffers.entries() * buffers.mbufs_per_entry())},
        pool_{buffers.pool()},
        post_offset_{buffer_offset_of(pool_) + kPostOffset},
        entries_{buffers.entries()},
        vacant_{entries_},
        mbufs_per_entry_{buffers.mbufs_per_entry()},
        buffers_{buffers},
        regions_{shared_copy(regions)} {}

  [[nodiscard]] std::uint32_t vacant() const noexcept { return vacant_; }
  [[nodiscard]] std::uint32_t posted() const noexcept { return entries_ - vacant_; }
  [[nodiscard]] std::uint32_t entries_before_wrap() const noexcept { return entries_ - next_; }
  [[nodiscard]] bool has_just_wrapped() const noexcept { return next_ == 0; }

  // The mbufs of the WQE that completes next, or of one after it, up to the ring's end.
  [[nodiscard]] std::span<rte_mbuf* const> at(unsigned index) const noexcept {
    return {&mbufs_[(next_ + index) * mbufs_per_entry_], mbufs_per_entry_};
  }
  // Moves on, past WQEs that have been posted again.
  void advance(unsigned entries) noexcept { next_ = (next_ + entries) & (entries_ - 1); }
  // The same, past WQEs whose mbufs have been taken.
  void vacate(unsigned entries) noexcept {
    advance(entries);
    vacant_ += entries;
  }

  // Posts as many vacant WQEs as there are spare buffers for.
  template <Simd Level, class Ring>
  [[gnu::always_inline]] void refill(Ring& ring) noexcept {
    for (std::uint32_t left = std::min(vacant_, buffers_.spare_entries()); left != 0;) {
      const std::uint32_t first = (next_ - vacant_) & (entries_ - 1);
      const auto batch = ring.vacant(std::min({left, entries_ - first, hca::kMaxBatch}));
      const auto fresh = buffers_.pop(batch.size * mbufs_per_entry_);
      copy_pointers<Level>(&mbufs_[first * mbufs_per_entry_], fresh.data(), fresh.size());
      if (buffers_.is_uniform()) [[likely]] {
        const std::size_t offset = post_offset_;
#pragma GCC unroll 4
        for (std::size_t index = 0; index < batch.size; ++index) {
          batch.set_address(index, 0, byte_at(fresh[index], offset));
        }
      } else {
        point_at(batch, fresh);
      }
      keep_store_order();
      ring.post(batch);
      vacant_ -= batch.size;
      left -= batch.size;
    }
  }

  [[nodiscard]] rte_mempool_cache* own_cache() const noexcept {
    return rte_mempool_default_cache(pool_, rte_lcore_id());
  }

  // For the application's own call, in a uniform ring with no vacant WQE: moves the batch's mbufs
  // to `taken`, and points their WQEs at mbufs from the pool, without touching those. False if the
  // pool is short.
  template <Simd Level, class Batch>
  [[nodiscard, gnu::always_inline]] bool exchange(const Batch& batch, rte_mbuf** taken,
                                                  rte_mempool_cache* cache) noexcept {
    rte_mbuf* const* const fresh = take_from_pool(pool_, cache, batch.size, scratch_.data());
    if (fresh == nullptr) [[unlikely]] {
      return false;
    }
    rte_mbuf** const slots = &mbufs_[next_];
    const std::size_t offset = post_offset_;
    const auto point_at_fresh = [&](std::size_t index) {
      batch.set_address(index, 0, byte_at(fresh[index], offset));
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

  // After its user has died, and the ring has been repaired. The next batch may have been half
  // dispatched: linked into chains, or dropped and made spare.
  void repair(std::uint32_t consumed, std::uint32_t posted) noexcept {
    next_ = consumed & (entries_ - 1);
    vacant_ = entries_ - posted;
    for (unsigned index = 0; index < std::min({posted, entries_before_wrap(), hca::kMaxBatch});
         ++index) {
      for (rte_mbuf* mbuf : at(index)) {
        mbuf->next = nullptr;
        mbuf->nb_segs = 1;
        buffers_.forget(mbuf);
      }
    }
  }

  // Makes every buffer spare. The adapter may write to them until it has let go of the QP.
  void retire() noexcept {
    for (; posted() != 0; vacate(1)) {
      for (rte_mbuf* mbuf : at(0)) buffers_.push(mbuf);
    }
  }

 private:
  template <class Batch>
  [[gnu::noinline]] void point_at(const Batch batch,
                                  std::span<rte_mbuf* const> mbufs) const noexcept {
    for (unsigned at = 0; at < mbufs.size(); ++at) {
      const unsigned index = at / mbufs_per_entry_;
      const unsigned sge = at % mbufs_per_entry_;
      const auto* buffer = static_cast<const std::uint8_t*>(mbufs[at]->buf_addr);
      const auto after =
          std::ranges::upper_bound(regions_, reinterpret_cast<std::uintptr_t>(buffer), {},
                                   [](const Region& region) { return region.extent.start; });
      batch.set_address(index, sge, buffer + (sge == 0 ? kPostOffset : RTE_PKTMBUF_HEADROOM));
      batch.set_lkey(index, sge, std::prev(after)->lkey);
    }
  }

  const DpdkArray<rte_mbuf*> mbufs_;
  rte_mempool* const pool_;
  const std::size_t post_offset_;
  const std::uint32_t entries_;
  std::uint32_t next_ = 0;
  std::uint32_t vacant_;  // The slots just before `next_`.
  const std::uint32_t mbufs_per_entry_;
  RxBuffers& buffers_;
  const SharedVector<Region> regions_;
  std::array<rte_mbuf*, hca::kMaxBatch> scratch_{};
};

}  // namespace ibpmd::driver
