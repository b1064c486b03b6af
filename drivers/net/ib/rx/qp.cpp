#include "rx/qp.hpp"

#include <rte_mbuf_dyn.h>

#include "hca/mlx5_rings.hpp"
#include "hca/verbs_rings.hpp"
#include "rx/dispatch.hpp"
#include "rx/slots.hpp"

namespace ibpmd::driver {
namespace {

using hca::Completion;
using hca::kMaxBatch;

// The mbufs, and then a scratch buffer, if a datagram that is too long for them would stop the QP.
std::vector<hca::Sge> layout_of(const RxQpSetup& setup) {
  const std::uint32_t lkey = setup.regions.front().lkey;
  rte_mempool* const pool = setup.buffers.pool();
  std::vector<hca::Sge> layout(setup.buffers.mbufs_per_entry(),
                               {nullptr, later_room_of(pool), lkey});
  layout.front().length = first_room_of(pool);
  if (setup.queue.buffer.empty()) return layout;
  layout.push_back({setup.queue.buffer.data(),
                    static_cast<std::uint32_t>(setup.queue.buffer.size()), setup.queue.lkey});
  return layout;
}

template <class Ring>
class RxQpOn final : public RxQp {
  using Batch = typename Ring::Batch;
  using Completions = typename Ring::Completions;
  using Datagrams = Four<const std::uint8_t*>;

 public:
  explicit RxQpOn(const RxQpSetup& setup)
      : RxQp{setup},
        simd_{setup.simd},
        port_id_{setup.port_id},
        buffers_{setup.buffers},
        first_room_{first_room_of(buffers_.pool())},
        longest_{buffers_.longest_completion()},
        datagram_offset_{buffer_offset_of(buffers_.pool()) + kDatagramOffset},
        counters_{setup.counters},
        probe_token_{setup.probe_token},
        timestamp_offset_{setup.timestamp_offset},
        samples_senders_{setup.is_first && setup.lanes.size() > 1},
        first_lane_{*setup.lanes.front()},
        flows_{setup.flows},
        fast_path_{setup.fast_path},
        alarm_{setup.alarm},
        slots_{setup.node, buffers_, setup.regions},
        ring_{setup.queue, layout_of(setup), setup.fault},
        dispatcher_{setup.lanes, buffers_, setup.rss, setup.counters} {
    deliver();
  }

  [[gnu::noinline]] unsigned poll(Role role, unsigned most) noexcept {
    if (!lock_.try_lock()) return 0;
    if (most != 0) polls_[raw(role)].add();  // The watchdog takes a poll to have read the CQ.
    unsigned total = 0;
    while (total < most) {
      const Batch batch = take_batch(most - total);
      if (batch.size == 0) break;
      total += batch.size;
      frames_here_ = role == Role::kApplication && !dispatcher_.has_just_crossed();
      dispatch(batch);
      if (!slots_.has_just_wrapped()) break;
    }
    deliver();
    lock_.unlock();
    return total;
  }

  int receive(const Framer& framer, rte_mbuf** frames, std::uint16_t room) noexcept {
    return with_simd(simd_, [this, &framer, frames, room](auto level) {
      return this->receive_directly<level>(framer, frames, room);
    });
  }

  bool arm(std::uint32_t events) noexcept {
    if (!lock_.try_lock()) return false;
    const bool armed = ring_.arm(events);
    lock_.unlock();
    return armed;
  }

  void retire() noexcept { slots_.retire(); }

  void repair() noexcept {
    const auto [consumed, posted] = ring_.repair();
    slots_.repair(consumed, posted);
    dispatcher_.repair();
    exceptions_.undo_push();
    if (is_simple_) {
      // receive() may have taken the mbufs of the next batch, and put empty ones in their slots.
      const Batch batch = take_batch(kMaxBatch);
      for (unsigned index = 0; index < batch.size; ++index) buffers_.push(slots_.at(index).front());
      ring_.consume(batch);
      slots_.vacate(batch.size);
      counters_[Stat::kRxFlushed].add(batch.size);
    }
    deliver();
    lock_.unlock();
  }

  std::uint32_t take_stock() noexcept {
    dispatcher_.expect_buffers();
    return slots_.posted() * buffers_.mbufs_per_entry() + buffers_.spare();
  }

 private:
  [[nodiscard, gnu::always_inline]] Batch take_batch(unsigned limit) noexcept {
    return ring_.completed(std::min(limit, slots_.entries_before_wrap()));
  }

  [[gnu::always_inline]] void dispatch(const Batch& batch) noexcept {
    if (timestamp_offset_ >= 0) [[unlikely]] {
      stamp(batch);
    }
    if (samples_senders_) sample_sender(batch);
    if (flows_.is_in_use()) [[unlikely]] {
      with_simd(simd_, [&](auto level) { this->dispatch_by_rules<level>(batch); });
    } else if (buffers_.is_uniform()) [[likely]] {
      with_simd(simd_, [&](auto level) { this->dispatch_vec<level>(batch); });
    } else {
      dispatch_chains(batch);
    }
    ring_.consume(batch);
    keep_store_order();
    slots_.vacate(batch.size);
    counters_[Stat::kRxArrivals].add(batch.size);
  }

  [[gnu::noinline]] void stamp(const Batch batch) noexcept {
    for (unsigned index = 0; index < batch.size; ++index) {
      *RTE_MBUF_DYNFIELD(slots_.at(index).front(), timestamp_offset_, rte_mbuf_timestamp_t*) =
          batch.completions.timestamp(index);
    }
  }

  // Multicast always has a GRH.
  void sample_sender(const Batch& batch) noexcept {
    const Completion completion = batch.completions.one(++batches_ % 2 * (batch.size - 1));
    if (completion.has_grh) return;
    std::atomic<Lid>& sample = senders_[raw(completion.slid) % senders_.size()];
    if (sample.load(std::memory_order_relaxed) == Lid{}) {
      sample.store(completion.slid, std::memory_order_relaxed);
    }
  }

  void deliver() noexcept {
    with_simd(simd_, [this](auto level) {
      dispatcher_.deliver<level>(slots_.posted());
      slots_.refill<level>(ring_);
    });
  }

  [[gnu::always_inline]] void repost(const Batch& batch) noexcept {
    ring_.repost(batch);
    slots_.advance(batch.size);
    counters_[Stat::kRxArrivals].add(batch.size);
  }

  template <Simd Level>
  [[gnu::always_inline]] int receive_directly(const Framer& framer, rte_mbuf** frames,
                                              std::uint16_t room) noexcept {
    if (!lock_.try_lock()) [[unlikely]] {
      return kDeclined;
    }
    // What is in the lane came first. Only the lock's holder adds to it.
    if (slots_.vacant() != 0 || !first_lane_.is_empty()) [[unlikely]] {
      lock_.unlock();
      return kDeclined;
    }
    polls_[raw(Role::kApplication)].add();
    // Now, so that its misses overlap polling.
    rte_mempool_cache* const cache = slots_.own_cache();
    int count = 0;
    if (Batch batch = take_batch(std::min<unsigned>(room, kMaxBatch));
        batch.size == 1 && slots_.entries_before_wrap() != 1) {
      count = frame_batch<Level, true>(batch, cache, framer, frames);
    } else if (batch.size != 0) {
      count = frame_batches<Level>(batch, cache, framer, frames, room);
    }
    lock_.unlock();
    return count;
  }

  // Starts with `batch`, and goes on while there is room and more may have arrived.
  template <Simd Level>
  [[gnu::always_inline]] int frame_batches(Batch batch, rte_mempool_cache* cache,
                                           const Framer& framer, rte_mbuf** frames,
                                           unsigned room) noexcept {
    for (unsigned count = 0;;) {
      framer.prefetch_first(slots_.at(0).data(), batch.size);
      const int framed = frame_batch<Level, false>(batch, cache, framer, frames + count);
      if (framed == kDeclined) [[unlikely]] {
        return count == 0 ? kDeclined : static_cast<int>(count);
      }
      count += framed;
      // Only the ring's end or the size of a batch can have left more behind.
      if (count == room || (!slots_.has_just_wrapped() && batch.size != kMaxBatch)) [[likely]] {
        return count;
      }
      // A flood of datagrams that are all dropped must not hold the caller.
      if (framed == 0) return count;
      batch = take_batch(std::min(room - count, kMaxBatch));
      if (batch.size == 0) return count;
    }
  }

  // Returns how many frames it has put in `mbufs`; kDeclined if the pool is short, and the batch
  // has gone to the queue's lane. Knowing that the size is 1 saves most of a batch's work.
  template <Simd Level, bool OfOne>
  [[gnu::always_inline]] int frame_batch(Batch batch, rte_mempool_cache* cache,
                                         const Framer& framer, rte_mbuf** mbufs) noexcept {
    if constexpr (OfOne) batch.size = 1;
    if (!slots_.exchange<Level>(batch, mbufs, cache)) [[unlikely]] {
      divert_to_lane(batch);
      return kDeclined;
    }
    // The sooner the better: the provider works while the prefetches are under way.
    if constexpr (Ring::kCopiesCompletions) repost(batch);
    unsigned count = OfOne ? framer.frame_if_unicast(mbufs, batch.completions)
                           : framer.frame_unicast<Level>(mbufs, batch.size, batch.completions);
    if (count != batch.size) [[unlikely]] {
      count += frame_rest(batch.completions, count, batch.size, framer, mbufs);
    }
    if constexpr (!Ring::kCopiesCompletions) repost(batch);
    return count;
  }

  [[gnu::noinline]] void divert_to_lane(const Batch batch) noexcept {
    dispatch(batch);
    deliver();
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
    return framer.frame_any({descs.data(), count}, true, mbufs + first);
  }

  // In a uniform ring: offers each four datagrams to `takes`, with a fault for each that has a GRH
  // or is too long, and gives the range of those that are left to `rest`. It touches no mbuf.
  template <Simd Level>
  [[gnu::always_inline]] void offer_in_fours(const Batch& given, const auto& takes,
                                             const auto& rest) noexcept {
    const Batch batch = given;
    rte_mbuf* const* const mbufs = slots_.at(0).data();
    const std::size_t offset = datagram_offset_;
    // Another core's lines are left to it.
    const std::size_t lead = frames_here_ ? ipoib::kFrameLead : 0;
    const std::size_t mbuf_offset = frames_here_ ? 0 : offset;
    const auto prefetch_four = [=](rte_mbuf* const* four) {
#pragma GCC unroll 4
      for (std::size_t lane = 0; lane < 4; ++lane) {
        __builtin_prefetch(byte_at(four[lane], offset));
        __builtin_prefetch(byte_at(four[lane], offset - lead));
        __builtin_prefetch(byte_at(four[lane], mbuf_offset));
      }
    };
    for (unsigned index = 0; index < kPrefetchDistance && index + 4 <= batch.size; index += 4) {
      prefetch_four(mbufs + index);
    }

    [[maybe_unused]] const U32x4 longest = in_each_lane(first_room_);
    std::size_t index = 0;
    for (; index + 4 <= batch.size; index += 4) {
      if (index + kPrefetchDistance + 4 <= batch.size) {
        prefetch_four(&mbufs[index + kPrefetchDistance]);
      }
      if constexpr (Level != Simd::kPortable) {
        const hca::FourCompletions completions = batch.completions.four(index);
        const auto datagrams =
            four_of([&](int lane) { return byte_at(mbufs[index + lane], offset); });
        if (takes(&mbufs[index], datagrams, completions,
                  completions.grh_flags | where_greater(completions.lengths, longest))) [[likely]] {
          continue;
        }
      }
      rest(batch.completions, mbufs, index, index + 4);
    }
    if (index != batch.size) rest(batch.completions, mbufs, index, batch.size);
  }

  template <Simd Level>
  [[gnu::always_inline]] void dispatch_vec(const Batch& batch) noexcept {
    const auto rest = [this](auto... range) { this->dispatch_scalar(range...); };
#ifdef IBPMD_X86_VECTORS
    const Rss::FourAtOnce hasher{dispatcher_.rss()};
    const auto takes = [&](rte_mbuf* const* mbufs, const Datagrams& datagrams,
                           const hca::FourCompletions& completions, U32x4 faults) {
      faults |= where_greater(kEach<kGrhSize + Rss::FourAtOnce::kShortest>, completions.lengths);
      // It takes only IPv4, which never needs screening.
      if (!is_zero(faults) || !hasher.takes(datagrams)) [[unlikely]] {
        return false;
      }
      dispatcher_.add_four(mbufs, completions, hasher.hash<Level>(datagrams));
      return true;
    };
    offer_in_fours<Level>(batch, takes, rest);
#else
    offer_in_fours<Level>(
        batch, [](const auto&...) { return false; }, rest);
#endif
  }

  [[gnu::noinline]] void dispatch_scalar(Completions completions, rte_mbuf* const* mbufs,
                                         unsigned first, unsigned end) noexcept {
    for (unsigned index = first; index < end; ++index) {
      const Completion completion = completions.one(index);
      const std::uint8_t* const datagram = datagram_of(mbufs[index]);
      if (passes(completion, datagram)) [[likely]] {
        dispatcher_.add(mbufs[index], datagram, completion.length, completion);
      } else {
        buffers_.push(mbufs[index]);
      }
    }
  }

  // For scattered receive, and pools whose buffers are pinned, moved or in several regions.
  [[gnu::noinline]] void dispatch_chains(const Batch batch) noexcept {
    for (unsigned index = 0; index < batch.size; ++index) {
      const Completion completion = batch.completions.one(index);
      if (rte_mbuf* const chain = take_chain(index, completion)) {
        dispatcher_.add(chain, datagram_in(chain), std::min(completion.length, first_room_),
                        completion);
      }
    }
  }

  // Null if the datagram goes no further. The mbufs that it does not fill become spare.
  [[nodiscard]] rte_mbuf* take_chain(unsigned index, const Completion& completion) noexcept {
    const std::span<rte_mbuf* const> mbufs = slots_.at(index);
    const unsigned used = passes(completion, datagram_in(mbufs.front()))
                              ? mbufs_to_hold(completion.length, buffers_.pool())
                              : 0;
    for (rte_mbuf* unused : mbufs.subspan(used)) buffers_.push(unused);
    return used == 0 ? nullptr : link_chain(mbufs.first(used), completion.length, port_id_);
  }

  template <Simd Level>
  [[gnu::always_inline]] void dispatch_by_rules(const Batch& batch) noexcept {
    std::array<RxDescriptor, kMaxBatch> descs;
    std::array<const std::uint8_t*, kMaxBatch> datagrams;
    std::array<FlowKey, kMaxBatch> keys;
    const std::uint32_t first_room = first_room_;
    std::size_t count = 0;
    const auto take = [&](rte_mbuf* mbuf, const std::uint8_t* datagram,
                          const Completion& completion) {
      descs[count] = RxDescriptor::of(mbuf, completion, {});
      datagrams[count] = datagram;
      keys[count++].read(datagram, std::min(completion.length, first_room) - kGrhSize);
    };
    if (buffers_.is_uniform()) [[likely]] {
      const auto takes = [&](rte_mbuf* const* mbufs, const Datagrams& four,
                             const hca::FourCompletions& completions, U32x4 faults) {
        if (!is_zero(faults) ||
            !FlowKey::read_four(&keys[count], four, completions.lengths - kEach<kGrhSize>)) {
          return false;
        }
        RxDescriptor::make_four(&descs[count], mbufs, completions, U32x4{}, U32x4{});
#pragma GCC unroll 4
        for (std::size_t lane = 0; lane < 4; ++lane) datagrams[count + lane] = four[lane];
        count += 4;
        return true;
      };
      const auto rest = [&](Completions completions, rte_mbuf* const* mbufs, unsigned first,
                            unsigned end) {
        for (unsigned index = first; index < end; ++index) {
          const Completion completion = completions.one(index);
          if (passes(completion, datagram_of(mbufs[index]))) [[likely]] {
            take(mbufs[index], datagram_of(mbufs[index]), completion);
          } else {
            buffers_.push(mbufs[index]);
          }
        }
      };
      offer_in_fours<Level>(batch, takes, rest);
    } else {
      for (unsigned index = 0; index < batch.size; ++index) {
        const Completion completion = batch.completions.one(index);
        if (rte_mbuf* chain = take_chain(index, completion))
          take(chain, datagram_in(chain), completion);
      }
    }
    for (std::size_t index = flows_.looks_at_macs() ? 0 : count; index < count; ++index) {
      Completion completion = descs[index].completion();
      completion.source = descs[index].source();
      keys[index].read_macs(fast_path_, datagrams[index],
                            std::min(completion.length, first_room) - kGrhSize, completion);
    }
    std::array<FlowRule*, kMaxBatch> rules;
    flows_.look_up({keys.data(), count}, rules.data());
    dispatcher_.add_by_rules({descs.data(), count}, datagrams.data(), rules.data(), first_room,
                             flows_.is_isolated());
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
      return false;
    }
    if (ipoib::is_control(datagram) && completion.length <= first_room_) {
      ExceptionRing::Record record;
      record.arrival = {completion.slid, completion.has_grh, completion.source};
      record.length = length;
      std::memcpy(record.bytes.data(), datagram, length);
      if (!exceptions_.push(record)) counters_[Stat::kRxControlOverflow].add();
      alarm_.wake_if_dozing();
    }
    return true;
  }

  const Simd simd_;
  const std::uint16_t port_id_;
  RxBuffers& buffers_;
  const std::uint32_t first_room_;
  const std::uint32_t longest_;
  const std::size_t datagram_offset_;
  Counters& counters_;
  const std::uint64_t probe_token_;
  const int timestamp_offset_;
  const bool samples_senders_;
  unsigned batches_ = 0;
  bool frames_here_ = false;  // The polling thread will probably frame the batch itself.
  const RxLane& first_lane_;
  const FlowTable& flows_;
  const ipoib::FastPath& fast_path_;
  Alarm& alarm_;
  RxSlots slots_;
  Ring ring_;
  Dispatcher dispatcher_;
};

using DirectRxQp = RxQpOn<hca::Mlx5ReceiveRing>;
using VerbsRxQp = RxQpOn<hca::VerbsReceiveRing>;

[[gnu::always_inline]] inline auto on_its_ring(RxQp& qp, const auto& work) noexcept {
  if (qp.access() == hca::Access::kDirect) [[likely]] {
    return work(static_cast<DirectRxQp&>(qp));
  }
  return work(static_cast<VerbsRxQp&>(qp));
}

}  // namespace

std::unique_ptr<RxQp> RxQp::make(const RxQpSetup& setup) {
  if (setup.access == hca::Access::kDirect) {
    return std::unique_ptr<RxQp>{new (Node{setup.node}) DirectRxQp{setup}};
  }
  return std::unique_ptr<RxQp>{new (Node{setup.node}) VerbsRxQp{setup}};
}

void RxQp::operator delete(RxQp* qp, std::destroying_delete_t) noexcept {
  on_its_ring(*qp, [](auto& whole) { std::destroy_at(&whole); });
  rte_free(qp);
}

unsigned RxQp::poll(Role role, unsigned most) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.poll(role, most); });
}

int RxQp::receive(const Framer& framer, rte_mbuf** frames, std::uint16_t room) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.receive(framer, frames, room); });
}

bool RxQp::arm(std::uint32_t events) noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.arm(events); });
}

void RxQp::retire() noexcept {
  return on_its_ring(*this, [&](auto& qp) { return qp.retire(); });
}

void RxQp::repair() noexcept { static_cast<DirectRxQp*>(this)->repair(); }

std::uint32_t RxQp::take_stock() noexcept { return static_cast<DirectRxQp*>(this)->take_stock(); }

}  // namespace ibpmd::driver
