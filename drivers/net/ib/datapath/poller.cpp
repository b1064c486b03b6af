#include "datapath/poller.hpp"

#include "datapath/distributor.hpp"
#include "datapath/received.hpp"
#include "datapath/try_lock.hpp"
#include "hca/mlx5_rings.hpp"
#include "hca/verbs_rings.hpp"
#include "offload/rx_offload.hpp"

namespace ibpmd::driver {
namespace {

using hca::Completion;
using hca::kMaxBatch;

// What a completion's length counts and a frame's does not.
constexpr std::uint32_t kCompletionExcess = kGrhSize - ipoib::kFrameLead;

std::uint32_t first_room_of(rte_mempool* pool) {
  return rte_pktmbuf_data_room_size(pool) - kPostOffset;
}

std::uint32_t later_room_of(rte_mempool* pool) {
  return rte_pktmbuf_data_room_size(pool) - RTE_PKTMBUF_HEADROOM;
}

// The mbufs, and then the scratch buffer: no datagram is too long, so none can stop the QP.
std::vector<hca::Piece> layout_of(const PollerSetup& setup) {
  const std::uint32_t lkey = setup.regions.front().lkey;
  std::vector<hca::Piece> layout(setup.mbufs_per_entry, {nullptr, later_room_of(setup.pool), lkey});
  layout.front().length = first_room_of(setup.pool);
  layout.push_back({setup.queue.buffer.data(),
                    static_cast<std::uint32_t>(setup.queue.buffer.size()), setup.queue.lkey});
  return layout;
}

bool has_pinned_buffers(rte_mempool* pool) {
  return (rte_pktmbuf_priv_flags(pool) & RTE_PKTMBUF_POOL_F_PINNED_EXT_BUF) != 0;
}

// The fields from data_off to ol_flags.
using Rearm [[gnu::vector_size(16)]] = std::uint64_t;

Rearm rearm_of_a_frame(std::uint16_t port_id, rte_mempool* pool) {
  static_assert(offsetof(rte_mbuf, ol_flags) == offsetof(rte_mbuf, data_off) + 8);
  rte_mbuf model{};
  model.data_off = kFrameOffset;
  rte_mbuf_refcnt_set(&model, 1);
  model.nb_segs = 1;
  model.port = port_id;
  return Rearm{load<std::uint64_t>(&model.data_off),
               has_pinned_buffers(pool) ? RTE_MBUF_F_EXTERNAL : 0};
}

[[gnu::always_inline]] inline void stamp(rte_mbuf* mbuf, Rearm rearm, std::uint32_t length) {
  store(reinterpret_cast<std::uint8_t*>(mbuf) + offsetof(rte_mbuf, data_off), rearm);
  mbuf->pkt_len = length;
  mbuf->data_len = static_cast<std::uint16_t>(length);
}

// In packets. A processor drops prefetches beyond the few dozen misses that it can have under way.
constexpr unsigned kPrefetchDistance = 6;

// The mbuf, and the datagram's headers, which lie on two cache lines.
[[gnu::always_inline]] inline void prefetch(const rte_mbuf* mbuf, std::size_t datagram_offset) {
  const auto* const start = reinterpret_cast<const std::uint8_t*>(mbuf);
  rte_prefetch0(start + datagram_offset);
  rte_prefetch0(start + datagram_offset + RTE_CACHE_LINE_SIZE);
  rte_prefetch0(start);
}

// Whether a datagram needs no screening: it fits in one mbuf, and is data.
[[gnu::always_inline]] inline bool is_ordinary(const std::uint8_t* datagram, std::uint32_t length,
                                               std::uint32_t first_room) {
  return length <= first_room &&
         (ipoib::holds_be16(datagram, RTE_ETHER_TYPE_IPV4) ||
          (ipoib::holds_be16(datagram, RTE_ETHER_TYPE_IPV6) && !ipoib::is_control(datagram)));
}

template <class Ring>
class RingPoller final : public Poller {
  using Batch = typename Ring::Batch;

 public:
  explicit RingPoller(const PollerSetup& setup)
      : Poller{setup.node},
        slots_{make_array<rte_mbuf*>(setup.node, setup.queue.entries * setup.mbufs_per_entry)},
        pool_{setup.pool},
        rearm_{rearm_of_a_frame(setup.port_id, pool_)},
        entries_{setup.queue.entries},
        first_room_{first_room_of(pool_)},
        buffer_offset_{static_cast<std::uint32_t>(sizeof(rte_mbuf) + rte_pktmbuf_priv_size(pool_))},
        mbufs_per_entry_{setup.mbufs_per_entry},
        uniform_{mbufs_per_entry_ == 1 && setup.regions.size() == 1 && !has_pinned_buffers(pool_)},
        may_skip_ring_{uniform_ && setup.queues.size() == 1},
        distributor_{setup.queues, setup.rss, setup.counters},
        counters_{setup.counters},
        probe_token_{setup.probe_token},
        regions_{setup.regions},
        ring_{setup.queue, layout_of(setup), setup.fault} {
    if (!allocate(slots_.get(), entries_ * mbufs_per_entry_, nullptr) && !allocate_with_cache()) {
      fail(ENOMEM,
           "mbuf pool {} cannot spare {} mbufs for the receive ring: make it larger, or ask for "
           "fewer receive descriptors",
           pool_->name, entries_ * mbufs_per_entry_);
    }
    for (std::uint32_t first = 0; first < entries_; first += kMaxBatch) {
      const Batch batch = ring_.vacant(kMaxBatch);
      for (unsigned index = 0; index < batch.size; ++index) point_at_slot(batch, index, first);
      ring_.post(batch);
    }
  }

  std::uint16_t receive(ReceiveQueue& queue, rte_mbuf** frames,
                        std::uint16_t room) noexcept override {
    if (may_skip_ring_ && !distributor_.hashes() && lock_.try_lock()) [[likely]] {
      // What is in the ring came first. Only the lock's holder adds to it.
      const bool skip = queue.waiting() == 0;
      const std::uint16_t count = skip ? receive_directly(queue, frames, room) : 0;
      lock_.unlock();
      if (skip) [[likely]] {
        return count;
      }
    }
    // With one queue, polling ahead of the reader would only move the backlog into its ring.
    if (!distributor_.has_one_queue() || queue.waiting() < room) poll(Role::kApplication);
    return queue.receive_from_ring(frames, room);
  }

  unsigned poll(Role role) noexcept override {
    if (!lock_.try_lock()) return 0;
    polls_[raw(role)].add();
    // A stand-in would strand mbufs in the cache of an lcore that never needs them again.
    rte_mempool_cache* const cache = role == Role::kStandIn ? nullptr : own_cache();
    unsigned total = 0;
    for (unsigned count = 1; count != 0 && total < kMaxBatch && (total == 0 || next_ == 0);) {
      total += count = distribute(take_batch(kMaxBatch - total), cache);
    }
    lock_.unlock();
    return total;
  }

  void surrender(Quarantine& quarantine) noexcept override {
    for (rte_mbuf* mbuf : std::span{slots_.get(), entries_ * mbufs_per_entry_}) {
      quarantine.add(mbuf);
    }
  }

 private:
  [[nodiscard]] rte_mempool_cache* own_cache() const noexcept {
    return rte_mempool_default_cache(pool_, rte_lcore_id());
  }

  [[nodiscard, gnu::noinline]] bool allocate(rte_mbuf** mbufs, unsigned count,
                                             rte_mempool_cache* cache) noexcept {
    return rte_mempool_generic_get(pool_, reinterpret_cast<void**>(mbufs), count, cache) == 0;
  }

  [[nodiscard]] bool allocate_with_cache() noexcept {
    return allocate(slots_.get(), entries_ * mbufs_per_entry_, own_cache());
  }

  [[nodiscard]] Batch take_batch(unsigned limit) noexcept {
    return ring_.completed(std::min(limit, entries_ - next_));
  }

  void finish(const Batch& batch) noexcept {
    ring_.repost(batch);
    next_ = (next_ + batch.size) & (entries_ - 1);
    completions_.add(batch.size);
  }

  // In a uniform ring: moves the batch's mbufs to `taken`, and gives their entries fresh ones,
  // whose addresses follow from their own, so they are not touched. False if the pool is short.
  [[nodiscard, gnu::always_inline]] bool exchange(const Batch& batch, rte_mbuf** taken,
                                                  rte_mempool_cache* cache) noexcept {
    std::array<rte_mbuf*, kMaxBatch> spare;
    rte_mbuf* const* fresh = spare.data();
    if (cache != nullptr && cache->len >= batch.size) [[likely]] {
      cache->len -= batch.size;  // Read in place, as DPDK's vector drivers do.
      fresh = reinterpret_cast<rte_mbuf**>(&cache->objs[cache->len]);
    } else if (!allocate(spare.data(), batch.size, cache)) {
      return false;
    }
    rte_mbuf** const slots = &slots_[next_];
    const std::size_t offset = buffer_offset_ + kPostOffset;
    for (std::size_t index = 0; index < batch.size; ++index) {
      rte_mbuf* const full = slots[index];
      rte_mbuf* const empty = fresh[index];
      taken[index] = full;
      slots[index] = empty;
      batch.set_address(index, 0, reinterpret_cast<std::uint8_t*>(empty) + offset);
    }
    for (unsigned index = 0; index < std::min(batch.size, kPrefetchDistance); ++index) {
      prefetch(taken[index], offset + kGrhSize);
    }
    return true;
  }

  [[gnu::always_inline]] std::uint16_t receive_directly(ReceiveQueue& queue, rte_mbuf** frames,
                                                        std::uint16_t room) noexcept {
    polls_[raw(Role::kApplication)].add();
    std::uint16_t count = 0;
    for (;;) {
      const Batch batch = take_batch(std::min<unsigned>(room - count, kMaxBatch));
      if (batch.size == 0) break;
      if (!exchange(batch, frames + count, own_cache())) [[unlikely]] {
        distribute_one_by_one(batch, own_cache());
        break;
      }
      count += translate(batch, queue, frames + count);
      finish(batch);
      // Only the ring's end or the size of a batch can have left more behind.
      if (count == room || (next_ != 0 && batch.size != kMaxBatch)) break;
    }
    if ((queue.offloads & kRxChecksumOffloads) != 0) [[unlikely]] {
      for (rte_mbuf* frame : std::span{frames, count}) annotate(frame, queue.offloads);
    }
    return count;
  }

  // Turns the batch's mbufs into frames, and returns how many are left.
  [[gnu::always_inline]] unsigned translate(const Batch& batch, ReceiveQueue& queue,
                                            rte_mbuf** mbufs) noexcept {
    const unsigned plain = translate_plain(batch, queue, mbufs);
    const unsigned count = plain == batch.size ? plain : translate_rest(batch, plain, queue, mbufs);
    queue.counters[Stat::kRxPackets].add(count);
    return count;
  }

  // Up to the first datagram that is not plain unicast IP. A function of its own that calls
  // nothing, so that all it needs stays in registers.
  [[gnu::noinline]] unsigned translate_plain(const Batch& given, ReceiveQueue& queue,
                                             rte_mbuf* const* mbufs) const noexcept {
    const Batch batch = given;
    const ipoib::FastPath& translator = *queue.translator;
    const Rearm rearm = rearm_;
    const std::size_t offset = buffer_offset_ + kDatagramOffset;
    std::uint64_t bytes = 0;
    std::size_t index = 0;
    for (; index < batch.size; ++index) {
      if (index + kPrefetchDistance < batch.size) {
        prefetch(mbufs[index + kPrefetchDistance], offset);
      }
      rte_mbuf_prefetch_part2(mbufs[index]);  // Sending and freeing read it.
      rte_mbuf* const mbuf = mbufs[index];
      const Completion completion = batch.completion(index);
      std::uint8_t* const datagram = reinterpret_cast<std::uint8_t*>(mbuf) + offset;
      const std::uint32_t packet_type = ip_packet_type(datagram);
      if (completion.length > first_room_ ||
          !translator.inbound_at_once(datagram, completion.length - kGrhSize, completion.slid,
                                      completion.has_grh)) [[unlikely]] {
        break;
      }
      stamp(mbuf, rearm, completion.length - kCompletionExcess);
      mbuf->packet_type = packet_type;
      bytes += completion.length - kCompletionExcess;
    }
    queue.counters[Stat::kRxBytes].add(bytes);
    return index;
  }

  [[gnu::noinline]] unsigned translate_rest(const Batch& batch, unsigned first, ReceiveQueue& queue,
                                            rte_mbuf** mbufs) noexcept {
    unsigned end = first;
    for (unsigned index = first; index < batch.size; ++index) {
      rte_mbuf* const mbuf = mbufs[index];
      const Completion completion = batch.completion(index);
      stamp(mbuf, rearm_, completion.length - kCompletionExcess);
      stash_arrival(mbuf, completion);
      if (is_ordinary(datagram_in(mbuf), completion.length, first_room_) ||
          screen(batch, index, mbuf)) {
        mbufs[end++] = mbuf;
      } else {
        rte_mbuf_raw_free(mbuf);
      }
    }
    return first + queue.translate(mbufs + first, end - first);
  }

  // Gives the service its copy of ARP and ND. False for a datagram that goes no further.
  [[gnu::noinline]] bool screen(const Batch& batch, unsigned index, const rte_mbuf* mbuf) noexcept {
    const Completion completion = batch.completion(index);
    const std::uint8_t* const datagram = datagram_in(mbuf);
    const std::uint32_t length = completion.length - kGrhSize;
    if (completion.length > first_room_ + (mbufs_per_entry_ - 1) * later_room_of(pool_)) {
      counters_[Stat::kRxTooLong].add();
      return false;
    }
    if (ipoib::holds_be16(datagram, kProbeEtherType) &&
        length == ipoib::kIpoibHeaderSize + sizeof probe_token_ &&
        load<std::uint64_t>(datagram + ipoib::kIpoibHeaderSize) == probe_token_) {
      probes_.add();
      return false;
    }
    if (ipoib::is_control(datagram) && completion.length <= first_room_) {
      Handover::Record record;
      record.arrival = {completion.slid, completion.has_grh, completion.source};
      record.length = length;
      std::memcpy(record.bytes.data(), datagram, length);
      if (!control_.push(record)) counters_[Stat::kRxControlOverflow].add();
    }
    return true;
  }

  unsigned distribute(const Batch& batch, rte_mempool_cache* cache) noexcept {
    if (batch.size == 0) return 0;
    std::array<rte_mbuf*, kMaxBatch> mbufs;
    if (!uniform_ || !exchange(batch, mbufs.data(), cache)) [[unlikely]] {
      distribute_one_by_one(batch, cache);
      return batch.size;
    }
    Screened screened;
    unsigned count = 0;
    for (unsigned index = 0; index < batch.size; ++index) {
      const unsigned end = gather_ordinary(batch, index, mbufs.data(), screened, count);
      count += end - std::exchange(index, end);
      if (index == batch.size) break;
      rte_mbuf* const mbuf = mbufs[index];
      if (screen(batch, index, mbuf)) {
        screened.set(count++, mbuf, datagram_in(mbuf), mbuf->data_len - ipoib::kFrameLead);
      } else {
        rte_mbuf_raw_free(mbuf);
      }
    }
    finish(batch);
    distributor_.deliver(screened, count);
    return batch.size;
  }

  // Prepares mbufs for a ring from `first` on, up to and including one that needs screening, whose
  // index it returns. The others go into `screened` from `count` on. It calls nothing.
  [[gnu::noinline]] unsigned gather_ordinary(const Batch& given, std::size_t first,
                                             rte_mbuf* const* mbufs, Screened& screened,
                                             std::size_t count) const noexcept {
    const Batch batch = given;
    const Rearm rearm = rearm_;
    const std::size_t offset = buffer_offset_ + kDatagramOffset;
    for (std::size_t index = first; index < batch.size; ++index) {
      if (index + kPrefetchDistance < batch.size) {
        prefetch(mbufs[index + kPrefetchDistance], offset);
      }
      rte_mbuf* const mbuf = mbufs[index];
      const Completion completion = batch.completion(index);
      const auto* const datagram = reinterpret_cast<const std::uint8_t*>(mbuf) + offset;
      const bool ordinary = is_ordinary(datagram, completion.length, first_room_);
      stamp(mbuf, rearm, completion.length - kCompletionExcess);
      stash_arrival(mbuf, completion);
      if (!ordinary) [[unlikely]] {
        return index;
      }
      screened.set(count++, mbuf, datagram, completion.length - kGrhSize);
    }
    return batch.size;
  }

  // For scattered receive, a pool in several regions, and a pool that is running out.
  [[gnu::noinline]] void distribute_one_by_one(const Batch& batch,
                                               rte_mempool_cache* cache) noexcept {
    Screened screened;
    unsigned count = 0;
    for (unsigned index = 0; index < batch.size; ++index) {
      rte_mbuf** const slots = &slots_[(next_ + index) * mbufs_per_entry_];
      const Completion completion = batch.completion(index);
      // Whatever is not taken stays in its slot, and is posted again.
      if (screen(batch, index, slots[0])) {
        if (rte_mbuf* chain = take_chain(slots, completion.length, cache)) {
          stash_arrival(chain, completion);
          screened.set(count++, chain, datagram_in(chain), chain->data_len - ipoib::kFrameLead);
        } else {
          counters_[Stat::kRxNoMbuf].add();
        }
      }
      point_at_slot(batch, index, next_);
    }
    finish(batch);
    distributor_.deliver(screened, count);
  }

  [[nodiscard]] rte_mbuf* take_chain(rte_mbuf** slots, std::uint32_t length,
                                     rte_mempool_cache* cache) noexcept {
    const std::uint32_t later_room = later_room_of(pool_);
    std::uint32_t rest = length - std::min(length, first_room_);
    const unsigned count = 1 + (rest + later_room - 1) / later_room;
    std::array<rte_mbuf*, hca::kMaxReceivePieces> taken;
    if (!allocate(taken.data(), count, cache)) return nullptr;
    std::swap_ranges(slots, slots + count, taken.begin());
    stamp(taken[0], rearm_, length - rest - kCompletionExcess);
    for (unsigned index = 1; index < count; ++index) {
      stamp(taken[index], rearm_, std::min(rest, later_room));
      taken[index]->data_off = RTE_PKTMBUF_HEADROOM;
      rest -= taken[index]->data_len;
      taken[index - 1]->next = taken[index];
    }
    taken[0]->nb_segs = count;
    taken[0]->pkt_len = length - kCompletionExcess;
    return taken[0];
  }

  void point_at_slot(const Batch& batch, unsigned index, std::uint32_t first) noexcept {
    for (unsigned piece = 0; piece < mbufs_per_entry_; ++piece) {
      const rte_mbuf* mbuf = slots_[(first + index) * mbufs_per_entry_ + piece];
      const auto* buffer = static_cast<const std::uint8_t*>(mbuf->buf_addr);
      const auto after =
          std::ranges::upper_bound(regions_, reinterpret_cast<std::uintptr_t>(buffer), {},
                                   [](const Region& region) { return region.extent.start; });
      batch.set_address(index, piece, buffer + (piece == 0 ? kPostOffset : RTE_PKTMBUF_HEADROOM));
      batch.set_lkey(index, piece, std::prev(after)->lkey);
    }
  }

  TryLock lock_;
  const DpdkArray<rte_mbuf*> slots_;
  rte_mempool* const pool_;
  const Rearm rearm_;
  const std::uint32_t entries_;
  std::uint32_t next_ = 0;  // The entry that completes next.
  const std::uint32_t first_room_;
  const std::uint32_t buffer_offset_;
  const std::uint32_t mbufs_per_entry_;
  // One mbuf for each entry, one key for all, and each buffer just after its mbuf.
  const bool uniform_;
  const bool may_skip_ring_;
  Distributor distributor_;
  Counters& counters_;
  const std::uint64_t probe_token_;
  const std::vector<Region> regions_;  // In order of address.
  Ring ring_;
};

}  // namespace

std::uint32_t mtu_of_one_mbuf(rte_mempool* pool) noexcept {
  return first_room_of(pool) - kGrhSize - ipoib::kIpoibHeaderSize;
}

unsigned mbufs_for(std::uint32_t mtu, rte_mempool* pool) noexcept {
  const std::uint32_t rest = mtu - std::min(mtu, mtu_of_one_mbuf(pool));
  return 1 + (rest + later_room_of(pool) - 1) / later_room_of(pool);
}

std::unique_ptr<Poller> Poller::make(const PollerSetup& setup) {
  if (setup.access == hca::Access::kDirect) {
    return std::unique_ptr<Poller>{new (Node{setup.node}) RingPoller<hca::Mlx5ReceiveRing>{setup}};
  }
  return std::unique_ptr<Poller>{new (Node{setup.node}) RingPoller<hca::VerbsReceiveRing>{setup}};
}

}  // namespace ibpmd::driver
