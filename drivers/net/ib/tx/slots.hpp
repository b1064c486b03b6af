// What each entry of a send ring holds until it completes: an mbuf, space in the copy buffer, or
// both.
#pragma once

#include "counters.hpp"
#include "memory/dpdk_memory.hpp"
#include "multiprocess/process.hpp"
#include "simd.hpp"
#include "tx/copy_buffer.hpp"

namespace ibpmd::driver {

// Mbufs that have left the ring while the application was making no call, which its next one frees.
// That call comes before it posts any more, so the ring's size is enough.
class SentMbufs {
 public:
  SentMbufs(int node, std::uint32_t entries) : chains_{make_array<rte_mbuf*>(node, entries)} {}

  [[nodiscard]] bool empty() const noexcept { return count_ == 0; }
  // For any thread.
  [[nodiscard]] std::uint64_t segments() const noexcept { return segments_.get(); }

  void add(rte_mbuf* chain) noexcept {
    chains_[count_++] = chain;
    segments_.add(chain->nb_segs);
  }
  // Returns how many packets it has given to `dispose`.
  template <class Dispose>
  std::uint32_t give_up(const Dispose& dispose, std::uint32_t most = UINT32_MAX) noexcept {
    const std::uint32_t count = std::min(count_, most);
    count_ -= count;
    keep_store_order();
    for (rte_mbuf* chain : std::span{chains_.get() + count_, count}) {
      segments_.subtract(chain->nb_segs);
      dispose(chain);
    }
    return count;
  }
  std::uint32_t free(std::uint32_t most) noexcept { return give_up(rte_pktmbuf_free, most); }
  // After its user has died in give_up().
  void recount() noexcept {
    segments_.set(0);
    for (const rte_mbuf* chain : std::span{chains_.get(), count_}) segments_.add(chain->nb_segs);
  }

 private:
  const DpdkArray<rte_mbuf*> chains_;
  std::uint32_t count_ = 0;
  Counter segments_;
};

// A simple mbuf (see SimpleMbufs) of the current pool stays simple while we hold it, so runs of
// them go back to the pool without being touched again.
class TxSlots {
 public:
  TxSlots(int node, std::uint32_t entries)
      : mbufs_{make_array<rte_mbuf*>(node, entries)},
        copies_{make_array<Copy>(node, entries)},
        mask_{entries - 1} {}

  [[nodiscard]] std::uint32_t entries() const noexcept { return mask_ + 1; }
  // Entries before this one are free.
  [[nodiscard]] std::uint32_t oldest() const noexcept { return oldest_; }
  [[nodiscard]] std::uint64_t mbufs_held() const noexcept { return held_.get(); }

  void set_simple_pool(rte_mempool* pool, std::uint32_t next_entry) noexcept {
    if (std::exchange(pool_, pool) != pool) simple_from_ = next_entry;
  }

  [[nodiscard]] std::uint32_t entries_before_wrap(std::uint32_t entry) const noexcept {
    return entries() - (entry & mask_);
  }

  // They must not wrap.
  template <Simd Level>
  [[gnu::always_inline]] void hold_simple(std::uint32_t first, rte_mbuf* const* mbufs,
                                          std::uint32_t count) noexcept {
    copy_pointers<Level>(&mbufs_[first & mask_], mbufs, count);
    held_.add(count);
  }

  void hold_chain(std::uint32_t entry, rte_mbuf* chain) noexcept {
    mbufs_[entry & mask_] = chain;
    simple_from_ = entry + 1;
    held_.add(chain->nb_segs);
  }

  // `chain`, if there is one, is what this and earlier entries point into besides.
  void hold_copy(std::uint32_t entry, const CopyBuffer& copies, std::uint32_t frame_length,
                 rte_mbuf* chain = nullptr) noexcept {
    mbufs_[entry & mask_] = nullptr;
    copies_[entry & mask_] = {copies.mark(), frame_length, chain};
    simple_from_ = entry + 1;
    if (chain != nullptr) held_.add(chain->nb_segs);
  }

  // Frees the entries before `end`, but no more than `most` packets. Returns how many those were.
  [[gnu::noinline]] std::uint32_t release(std::uint32_t end, std::uint32_t most,
                                          CopyBuffer& copies) noexcept {
    std::uint32_t packets = 0;
    std::uint64_t segments = 0;
    while (oldest_ != end && oldest_ != simple_from_ && packets < most) {
      if (rte_mbuf* chain = vacate_oldest(copies)) {
        ++packets;
        segments += chain->nb_segs;
        rte_pktmbuf_free_bulk(&chain, 1);  // One call to the pool for many segments.
      }
    }
    while (oldest_ != end && packets < most) {
      const std::uint32_t at = oldest_ & mask_;
      const std::uint32_t count = std::min({end - oldest_, entries() - at, most - packets});
      simple_from_ = oldest_ += count;
      keep_store_order();
      rte_mempool_put_bulk(pool_, reinterpret_cast<void**>(&mbufs_[at]), count);
      packets += count;
      segments += count;
    }
    held_.subtract(segments);
    return packets;
  }

  // The same without touching a pool.
  void set_aside(std::uint32_t end, CopyBuffer& copies, SentMbufs& sent) noexcept {
    while (oldest_ != end) {
      if (oldest_ == simple_from_) ++simple_from_;
      if (rte_mbuf* chain = vacate_oldest(copies)) {
        held_.subtract(chain->nb_segs);
        sent.add(chain);
      }
    }
  }

  // After its user has died: forgets the entries from `end` on.
  void repair(std::uint32_t end, CopyBuffer& copies) noexcept {
    std::optional<CopyBuffer::Mark> last_copy;
    std::uint64_t segments = 0;
    for (std::uint32_t entry = oldest_; entry != end; ++entry) {
      const rte_mbuf* chain = mbufs_[entry & mask_];
      if (chain == nullptr) {
        last_copy = copies_[entry & mask_].end;
        chain = copies_[entry & mask_].chain;
      }
      if (chain != nullptr) segments += chain->nb_segs;
    }
    copies.rewind(last_copy);
    held_.set(segments);
    simple_from_ = end;
  }

  // What an entry was counted as. 0 if it is not a frame of the application's.
  [[nodiscard]] std::uint32_t frame_length(std::uint32_t entry) const noexcept {
    const rte_mbuf* const chain = mbufs_[entry & mask_];
    return chain != nullptr ? chain->pkt_len : copies_[entry & mask_].frame_length;
  }

 private:
  struct Copy {
    CopyBuffer::Mark end;
    std::uint32_t frame_length;
    rte_mbuf* chain;
  };

  // Moves on, gives its copy back, and returns its mbuf or null.
  [[nodiscard]] rte_mbuf* vacate_oldest(CopyBuffer& copies) noexcept {
    const std::uint32_t at = oldest_ & mask_;
    if (mbufs_[at] == nullptr) copies.release_until(copies_[at].end);
    keep_store_order();
    ++oldest_;
    keep_store_order();
    return mbufs_[at] != nullptr ? mbufs_[at] : copies_[at].chain;
  }

  const DpdkArray<rte_mbuf*> mbufs_;
  const DpdkArray<Copy> copies_;
  rte_mempool* pool_ = nullptr;
  Counter held_;
  const std::uint32_t mask_;
  std::uint32_t oldest_ = 0;
  std::uint32_t simple_from_ = 0;  // Every entry from here on holds a simple mbuf.
};

}  // namespace ibpmd::driver
