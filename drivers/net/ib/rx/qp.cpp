#include "rx/qp.hpp"

#include "hca/mlx5_rings.hpp"
#include "hca/verbs_rings.hpp"
#include "rx/dispatch.hpp"
#include "rx/slots.hpp"
#include "try_lock.hpp"

namespace ibpmd::driver {
namespace {

using hca::Completion;
using hca::kMaxBatch;

// The mbufs, and then the scratch buffer: no datagram is too long, so none can stop the QP.
std::vector<hca::Sge> layout_of(const RxQpSetup& setup) {
  const std::uint32_t lkey = setup.regions.front().lkey;
  std::vector<hca::Sge> layout(setup.mbufs_per_entry, {nullptr, later_room_of(setup.pool), lkey});
  layout.front().length = first_room_of(setup.pool);
  layout.push_back({setup.queue.buffer.data(),
                    static_cast<std::uint32_t>(setup.queue.buffer.size()), setup.queue.lkey});
  return layout;
}

template <class Ring>
class RxQpOn final : public RxQp {
  using Batch = typename Ring::Batch;
  using Completions = typename Ring::Completions;

 public:
  explicit RxQpOn(const RxQpSetup& setup)
      : RxQp{setup.node},
        simd_{setup.simd},
        port_id_{setup.port_id},
        first_room_{first_room_of(setup.pool)},
        longest_{first_room_ + (setup.mbufs_per_entry - 1) * later_room_of(setup.pool)},
        datagram_offset_{buffer_offset_of(setup.pool) + kDatagramOffset},
        counters_{setup.counters},
        probe_token_{setup.probe_token},
        slots_{setup.node, setup.pool, setup.regions, setup.queue.entries, setup.mbufs_per_entry},
        may_skip_ring_{slots_.is_uniform() && setup.queues.size() == 1},
        ring_{setup.queue, layout_of(setup), setup.fault},
        dispatcher_{setup.queues, setup.rss, setup.counters, setup.simd} {
    slots_.fill(ring_);
  }

  std::uint16_t receive(RxQueue& queue, rte_mbuf** frames, std::uint16_t room) noexcept override {
    if (!may_skip_ring_ || dispatcher_.rss().enabled()) [[unlikely]] {
      return receive_through_ring(queue, frames, room);
    }
    return with_simd(simd_, [this, &queue, frames, room](auto level) {
      return this->receive_directly<level>(queue, frames, room);
    });
  }

  [[gnu::noinline]] unsigned poll(Role role) noexcept override {
    if (!lock_.try_lock()) return 0;
    polls_[raw(role)].add();
    // A stand-in would strand mbufs in the cache of an lcore that never needs them again.
    rte_mempool_cache* const cache = role == Role::kStandIn ? nullptr : slots_.own_cache();
    unsigned total = 0;
    do {
      const Batch batch = take_batch(kMaxBatch - total);
      if (batch.size == 0) break;
      total += batch.size;
      if (!slots_.is_uniform() || !with_simd(simd_, [&](auto level) {
            return dispatch_vec<level>(batch, cache);
          })) [[unlikely]] {
        dispatch_chains(batch, cache);
      }
      finish(batch);
    } while (total < kMaxBatch && slots_.has_just_wrapped());
    if (total != 0) dispatcher_.deliver();
    lock_.unlock();
    return total;
  }

  void surrender(Quarantine& quarantine) noexcept override { slots_.surrender(quarantine); }

 private:
  [[nodiscard, gnu::always_inline]] Batch take_batch(unsigned limit) noexcept {
    return ring_.completed(std::min(limit, slots_.entries_before_wrap()));
  }

  [[gnu::always_inline]] void finish(const Batch& batch) noexcept {
    ring_.repost(batch);
    slots_.advance(batch.size);
    completions_.add(batch.size);
  }

  [[gnu::noinline]] std::uint16_t receive_through_ring(RxQueue& queue, rte_mbuf** frames,
                                                       std::uint16_t room) noexcept {
    // With one queue, polling ahead of the reader would only move the backlog into its ring.
    if (!dispatcher_.has_one_queue() || queue.waiting() < room) poll(Role::kApplication);
    return queue.receive_from_ring(frames, room);
  }

  template <Simd Level>
  [[gnu::always_inline]] std::uint16_t receive_directly(RxQueue& queue, rte_mbuf** frames,
                                                        std::uint16_t room) noexcept {
    if (!lock_.try_lock()) [[unlikely]] {
      return receive_through_ring(queue, frames, room);
    }
    // What is in the ring came first. Only the lock's holder adds to it.
    if (queue.waiting() != 0) [[unlikely]] {
      lock_.unlock();
      return receive_through_ring(queue, frames, room);
    }
    polls_[raw(Role::kApplication)].add();
    rte_mempool_cache* const cache =
        slots_.own_cache();  // Now, so that its misses overlap polling.
    unsigned count = 0;
    if (Batch batch = take_batch(std::min<unsigned>(room, kMaxBatch));
        batch.size == 1 && slots_.entries_before_wrap() != 1) {
      count = frame_batch<Level, true>(batch, cache, queue.framer, frames).value_or(0);
    } else if (batch.size != 0) {
      count = frame_batches<Level>(batch, cache, queue, frames, room);
    }
    lock_.unlock();
    queue.annotate(frames, count);
    return static_cast<std::uint16_t>(count);
  }

  // Starts with `batch`, and goes on while there is room and more may have arrived.
  template <Simd Level>
  [[gnu::always_inline]] unsigned frame_batches(Batch batch, rte_mempool_cache* cache,
                                                const RxQueue& queue, rte_mbuf** frames,
                                                unsigned room) noexcept {
    for (unsigned count = 0;;) {
      queue.framer.prefetch_first(slots_.at(0), batch.size);
      const auto framed = frame_batch<Level, false>(batch, cache, queue.framer, frames + count);
      if (!framed) [[unlikely]] {
        return count;
      }
      count += *framed;
      // Only the ring's end or the size of a batch can have left more behind.
      if (count == room || (!slots_.has_just_wrapped() && batch.size != kMaxBatch)) [[likely]] {
        return count;
      }
      // A flood of datagrams that are all dropped must not hold the caller.
      if (*framed == 0) return count;
      batch = take_batch(std::min(room - count, kMaxBatch));
      if (batch.size == 0) return count;
    }
  }

  // Returns how many frames it has put in `mbufs`; nothing if the pool is short, and what it could
  // spare has gone to the queue's ring. Knowing that the size is 1 saves most of a batch's work.
  template <Simd Level, bool OfOne>
  [[gnu::always_inline]] std::optional<unsigned> frame_batch(Batch batch, rte_mempool_cache* cache,
                                                             const Framer& framer,
                                                             rte_mbuf** mbufs) noexcept {
    if constexpr (OfOne) batch.size = 1;
    if (!slots_.exchange<Level>(batch, mbufs, cache)) [[unlikely]] {
      divert_to_ring(batch);
      return std::nullopt;
    }
    // The sooner the better: the provider works while the prefetches are under way.
    if constexpr (Ring::kCopiesCompletions) finish(batch);
    unsigned count = OfOne ? framer.frame_if_unicast(mbufs, batch.completions)
                           : framer.frame_unicast<Level>(mbufs, batch.size, batch.completions);
    if (count != batch.size) [[unlikely]] {
      count += frame_rest(batch.completions, count, batch.size, framer, mbufs);
    }
    if constexpr (!Ring::kCopiesCompletions) finish(batch);
    return count;
  }

  [[gnu::noinline]] void divert_to_ring(const Batch batch) noexcept {
    dispatch_chains(batch, slots_.own_cache());
    finish(batch);
    dispatcher_.deliver();
  }

  // Frames the batch's mbufs from `first` on, closes the gaps, and returns how many are left.
  [[gnu::noinline]] unsigned frame_rest(Completions completions, unsigned first, unsigned end,
                                        const Framer& framer, rte_mbuf** mbufs) noexcept {
    std::array<RxDescriptor, kMaxBatch> descs;
    unsigned count = 0;
    for (unsigned index = first; index < end; ++index) {
      const Completion completion = completions.one(index);
      if (passes(completion, datagram_of(mbufs[index]))) {
        descs[count++] = RxDescriptor::of(mbufs[index], completion, {});
      } else {
        rte_mbuf_raw_free(mbufs[index]);
      }
    }
    return framer.frame_any({descs.data(), count}, mbufs + first);
  }

  // In a uniform ring, gives the batch to the dispatcher. False if the pool is short.
  template <Simd Level>
  [[gnu::always_inline]] bool dispatch_vec(const Batch& given, rte_mempool_cache* cache) noexcept {
    const Batch batch = given;
    const std::size_t offset = datagram_offset_;
    const auto prefetch_four = [offset](rte_mbuf* const* mbufs) {
#pragma GCC unroll 4
      for (std::size_t lane = 0; lane < 4; ++lane) {
        prefetch_headers(byte_at(mbufs[lane], offset));
      }
    };
    for (unsigned index = 0; index < kPrefetchDistance && index + 4 <= batch.size; index += 4) {
      prefetch_four(slots_.at(index));
    }
    std::array<rte_mbuf*, kMaxBatch> mbufs;
    if (!slots_.exchange<Level>(batch, mbufs.data(), cache)) [[unlikely]] {
      return false;
    }
    [[maybe_unused]] const Rss::FourAtOnce hasher{dispatcher_.rss()};
    [[maybe_unused]] const U32x4 longest = in_each_lane(first_room_);
    std::size_t index = 0;
    for (; index + 4 <= batch.size; index += 4) {
      if (index + kPrefetchDistance + 4 <= batch.size) {
        prefetch_four(&mbufs[index + kPrefetchDistance]);
      }
#ifdef IBPMD_X86_VECTORS
      if constexpr (Level != Simd::kPortable) {
        const hca::FourCompletions completions = batch.completions.four(index);
        const auto datagrams =
            four_of([&](int lane) { return byte_at(mbufs[index + lane], offset); });
        const U32x4 faults =
            completions.grh_flags | where_greater(completions.lengths, longest) |
            where_greater(kEach<kGrhSize + Rss::FourAtOnce::kShortest>, completions.lengths);
        // It takes only IPv4, which never needs screening.
        if (is_zero(faults) && hasher.takes(datagrams)) [[likely]] {
          dispatcher_.add_four(&mbufs[index], completions, hasher.hash<Level>(datagrams));
          continue;
        }
      }
#endif
      dispatch_scalar(batch.completions, mbufs.data(), index, index + 4);
    }
    if (index != batch.size) dispatch_scalar(batch.completions, mbufs.data(), index, batch.size);
    return true;
  }

  [[gnu::noinline]] void dispatch_scalar(Completions completions, rte_mbuf* const* mbufs,
                                         unsigned first, unsigned end) noexcept {
    for (unsigned index = first; index < end; ++index) {
      const Completion completion = completions.one(index);
      const std::uint8_t* const datagram = datagram_of(mbufs[index]);
      if (passes(completion, datagram)) [[likely]] {
        dispatcher_.add(mbufs[index], datagram, completion.length, completion);
      } else {
        rte_mbuf_raw_free(mbufs[index]);
      }
    }
  }

  // For scattered receive, a pool in several regions, and a pool that is running out.
  [[gnu::noinline]] void dispatch_chains(const Batch batch, rte_mempool_cache* cache) noexcept {
    for (unsigned index = 0; index < batch.size; ++index) {
      const Completion completion = batch.completions.one(index);
      const std::uint8_t* const datagram = datagram_in(*slots_.at(index));
      // Whatever is not taken stays in its slot, and is posted again.
      if (passes(completion, datagram)) {
        if (rte_mbuf* chain = slots_.take_chain(index, completion.length, port_id_, cache)) {
          dispatcher_.add(chain, datagram, std::min(completion.length, first_room_), completion);
        } else {
          counters_[Stat::kRxNoMbuf].add();
        }
      }
      slots_.point_at_slot(batch, index);
    }
  }

  // In a uniform ring.
  [[nodiscard]] const std::uint8_t* datagram_of(const rte_mbuf* mbuf) const noexcept {
    return byte_at(mbuf, datagram_offset_);
  }

  // Whether a datagram goes on to the application. The service gets its copy of ARP and ND.
  [[nodiscard, gnu::always_inline]] bool passes(const Completion& completion,
                                                const std::uint8_t* datagram) noexcept {
    const bool is_data =
        ipoib::holds_be16(datagram, RTE_ETHER_TYPE_IPV4) ||
        (ipoib::holds_be16(datagram, RTE_ETHER_TYPE_IPV6) && !ipoib::is_control(datagram));
    return (is_data && completion.length <= longest_) || screen(completion, datagram);
  }

  [[gnu::noinline]] bool screen(Completion completion, const std::uint8_t* datagram) noexcept {
    const std::uint32_t length = completion.length - kGrhSize;
    if (completion.length > longest_) {
      counters_[Stat::kRxTooLong].add();
      return false;
    }
    if (ipoib::holds_be16(datagram, hca::kExperimentalEtherType) &&
        length == ipoib::kIpoibHeaderSize + sizeof probe_token_ &&
        load<std::uint64_t>(datagram + ipoib::kIpoibHeaderSize) == probe_token_) {
      probes_.add();
      return false;
    }
    if (ipoib::is_control(datagram) && completion.length <= first_room_) {
      ExceptionRing::Record record;
      record.arrival = {completion.slid, completion.has_grh, completion.source};
      record.length = length;
      std::memcpy(record.bytes.data(), datagram, length);
      if (!control_.push(record)) counters_[Stat::kRxControlOverflow].add();
    }
    return true;
  }

  TryLock lock_;
  const Simd simd_;
  const std::uint16_t port_id_;
  const std::uint32_t first_room_;
  const std::uint32_t longest_;  // What all mbufs of an entry hold.
  const std::size_t datagram_offset_;
  Counters& counters_;
  const std::uint64_t probe_token_;
  RxSlots slots_;
  const bool may_skip_ring_;
  Ring ring_;
  Dispatcher dispatcher_;
};

}  // namespace

std::uint32_t mtu_of_one_mbuf(rte_mempool* pool) noexcept {
  return first_room_of(pool) - kGrhSize - ipoib::kIpoibHeaderSize;
}

unsigned mbufs_for(std::uint32_t mtu, rte_mempool* pool) noexcept {
  const std::uint32_t rest = mtu - std::min(mtu, mtu_of_one_mbuf(pool));
  return 1 + (rest + later_room_of(pool) - 1) / later_room_of(pool);
}

std::unique_ptr<RxQp> RxQp::make(const RxQpSetup& setup) {
  if (setup.access == hca::Access::kDirect) {
    return std::unique_ptr<RxQp>{new (Node{setup.node}) RxQpOn<hca::Mlx5ReceiveRing>{setup}};
  }
  return std::unique_ptr<RxQp>{new (Node{setup.node}) RxQpOn<hca::VerbsReceiveRing>{setup}};
}

}  // namespace ibpmd::driver
