// Puts a QP's datagrams into the lanes of the queues that RSS and the flow rules pick.
#pragma once

#include "counters.hpp"
#include "flow/table.hpp"
#include "hca/rings.hpp"
#include "rx/lane.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

// Sorts up to a batch of datagrams by queue, so that each ring is written once. For one thread at
// a time.
class Dispatcher {
 public:
  // `lanes` has one for each queue.
  Dispatcher(std::span<RxLane* const> lanes, RxBuffers& buffers, const Rss& rss,
             Counters& counters) noexcept
      : borrowers_{set_of_first(lanes.size())}, buffers_{buffers}, rss_{rss}, counters_{counters} {
    std::ranges::copy(lanes, lanes_.begin());
  }

  [[nodiscard]] const Rss& rss() const noexcept { return rss_; }
  // Whether some of the last packets went to a queue whose own QP is another.
  [[nodiscard]] bool has_just_crossed() const noexcept { return crossed_; }

  // `contiguous` is how much of the completion's length is in the first mbuf.
  void add(rte_mbuf* mbuf, const std::uint8_t* datagram, std::uint32_t contiguous,
           const hca::Completion& completion) noexcept {
    const Rss::Hash hash =
        rss_.enabled() ? rss_.hash(datagram, contiguous - kGrhSize) : Rss::Hash{};
    queue_of_each_[count_] = rss_.queue_of(hash);
    descs_[count_++] = RxDescriptor::of(mbuf, completion, hash);
  }

  // Four datagrams without a GRH, which have these hashes.
  [[gnu::always_inline]] void add_four(rte_mbuf* const* mbufs,
                                       const hca::FourCompletions& completions,
                                       U32x4 hashes) noexcept {
    const std::size_t count = std::exchange(count_, count_ + 4);
    const Rss& rss = rss_;
#pragma GCC unroll 4
    for (int lane = 0; lane < 4; ++lane)
      queue_of_each_[count + lane] = rss.queue_of({hashes[lane], 1});
    RxDescriptor::make_four(&descs_[count], mbufs, completions, hashes,
                            kEach<RxDescriptor::kHashed>);
  }

  // `descs` have no hashes yet, and `rules` are null where none has matched. `first_room` is what
  // the first mbuf of a datagram holds.
  void add_by_rules(std::span<const RxDescriptor> descs, const std::uint8_t* const* datagrams,
                    FlowRule* const* rules, std::uint32_t first_room, bool isolated) noexcept {
    std::size_t count = count_;
    for (std::size_t index = 0; index < descs.size(); ++index) {
      RxDescriptor desc = descs[index];
      const auto queue = apply(rules[index], desc, datagrams[index], first_room, isolated);
      if (!queue) continue;
      queue_of_each_[count] = *queue;
      descs_[count++] = desc;
    }
    count_ = count;
  }

  // Takes back the buffers that the queues have given, and hands over what was added. A queue that
  // is full loses its own packets, and holds up no other. `posted` is how many WQEs the QP has.
  template <Simd Level>
  [[gnu::always_inline]] void deliver(std::uint32_t posted) noexcept {
    for (std::uint64_t rest = borrowers_; rest != 0; rest &= rest - 1) {
      rte_ring* const fill = lanes_[std::countr_zero(rest)]->fill.get();
      if (entries_in(*fill) != 0) buffers_.push_all(fill);
    }
    const std::size_t count = std::exchange(count_, 0);
    if (posted * buffers_.mbufs_per_entry() + buffers_.spare() == buffers_.total()) borrowers_ = 0;
    crossed_ &= count == 0;
    std::uint32_t available = posted + buffers_.spare_entries() + count;
    // Appending to a list for each queue would make every store wait for the hash that picks it.
    for (std::uint64_t left = set_of_first(count); left != 0;) {
      const std::uint8_t queue = queue_of_each_[std::countr_zero(left)];
      const std::uint64_t packets = left & packets_for<Level>(queue, count);
      left &= ~packets;
      borrowers_ |= set_of_one(queue);
      available -= enqueue(*lanes_[queue], packets, available);
    }
  }

  // After its user has died. What it had yet to hand over is lost.
  void repair() noexcept {
    counters_[Stat::kRxFlushed].add(std::exchange(count_, 0));
    for (std::size_t queue = 0; queue < kMaxQueues && lanes_[queue] != nullptr; ++queue) {
      undo_enqueue(*lanes_[queue]->packets);
      undo_dequeue(*lanes_[queue]->fill);
      lanes_[queue]->inbox.pending.fetch_or(lanes_[queue]->pending_bit);
    }
    expect_buffers();
  }
  // From any queue, until all are home again.
  void expect_buffers() noexcept {
    borrowers_ = set_of_first(std::ranges::find(lanes_, nullptr) - lanes_.begin());
  }

 private:
  // A set of a batch's packets is a word.
  static_assert(hca::kMaxBatch == 64);

  // Gives the datagram its hash and mark, and returns its queue. Nothing if it is dropped.
  [[nodiscard, gnu::always_inline]] std::optional<std::uint8_t> apply(FlowRule* rule,
                                                                      RxDescriptor& desc,
                                                                      const std::uint8_t* datagram,
                                                                      std::uint32_t first_room,
                                                                      bool isolated) noexcept {
    const std::uint32_t length = desc.completion().length;
    if (rule != nullptr) rule->count(length - kCompletionExcess);
    if (rule != nullptr ? rule->actions.drop : isolated) {
      counters_[Stat::kRxFlowDropped].add();
      buffers_.push_chain(desc.mbuf);
      return std::nullopt;
    }
    const Rss& rss = rule != nullptr && rule->actions.rss ? *rule->actions.rss : rss_;
    const Rss::Hash hash =
        rss.enabled() ? rss.hash(datagram, std::min(length, first_room) - kGrhSize) : Rss::Hash{};
    desc.hash = hash.value;
    desc.status |= hash.valid * RxDescriptor::kHashed;
    if (rule == nullptr) return rss.queue_of(hash);
    const FlowActions& actions = rule->actions;
    if (actions.mark) desc.mark(*actions.mark);
    if (actions.queue) return actions.queue;
    return actions.rss ? actions.queues[rss.queue_of(hash)] : rss.queue_of(hash);
  }

  template <Simd Level>
  [[nodiscard, gnu::always_inline]] std::uint64_t packets_for(std::uint8_t queue,
                                                              std::size_t count) const noexcept {
    std::uint64_t packets = 0;
#ifdef IBPMD_X86_VECTORS
    if constexpr (Level != Simd::kPortable) {
#pragma GCC unroll 4
      for (unsigned first = 0; first < hca::kMaxBatch; first += 16) {
        const __m128i equal =
            _mm_cmpeq_epi8(load<__m128i>(&queue_of_each_[first]), _mm_set1_epi8(queue));
        packets |= std::uint64_t{static_cast<std::uint32_t>(_mm_movemask_epi8(equal))} << first;
      }
      return packets;
    }
#endif
    constexpr std::uint64_t kEachByte = 0x0101'0101'0101'0101;
    constexpr std::uint64_t kGatherInTopByte = 0x0102'0408'1020'4080;
    for (unsigned first = 0; first < count; first += 8) {
      // No byte has its top bit set, so adding 0x7f sets that in just those that are not zero.
      const std::uint64_t differences =
          load<std::uint64_t>(&queue_of_each_[first]) ^ queue * kEachByte;
      const std::uint64_t equal = ~(differences + 0x7f * kEachByte) >> 7 & kEachByte;
      packets |= equal * kGatherInTopByte >> 56 << first;
    }
    return packets;
  }

  // Returns how many the ring took.
  [[gnu::always_inline]] unsigned enqueue(const RxLane& lane, std::uint64_t packets,
                                          std::uint32_t available) noexcept {
    if (!lane.inbox.started.load(std::memory_order_relaxed)) [[unlikely]] {
      lose(packets, Stat::kRxQueueStopped);
      return 0;
    }
    constexpr unsigned kShare = RxBuffers::kQueueShare;
    const std::uint32_t waiting = lane.waiting();
    const std::uint32_t fair = (std::max(kShare * available, waiting) - waiting) / (kShare + 1);
    const unsigned wanted =
        std::min(std::min<unsigned>(std::popcount(packets), fair), lane.most_waiting - waiting);
    rte_ring_zc_data room{};
    const unsigned queued = rte_ring_enqueue_zc_burst_elem_start(
        lane.packets.get(), sizeof(RxDescriptor), wanted, &room, nullptr);
    const auto copy_to = [&](void* start, unsigned count) {
      for (RxDescriptor& place : std::span{static_cast<RxDescriptor*>(start), count}) {
        place = descs_[std::countr_zero(packets)];
        packets &= packets - 1;
      }
    };
    if (queued != 0) [[likely]] {
      copy_to(room.ptr1, room.n1);
      copy_to(room.ptr2, queued - room.n1);
      rte_ring_enqueue_zc_elem_finish(lane.packets.get(), queued);
      if (lane.pending_bit != 0) {
        lane.inbox.pending.fetch_or(lane.pending_bit);
        counters_[Stat::kRxCrossed].add(queued);
        crossed_ = true;
      }
      if (lane.inbox.eventfd >= 0) lane.inbox.interrupt_if_wanted();
    }
    if (packets != 0) [[unlikely]] {
      lose(packets, Stat::kRxRingFull);
    }
    return queued;
  }

  [[gnu::noinline]] void lose(std::uint64_t packets, Stat reason) noexcept {
    counters_[reason].add(std::popcount(packets));
    for (; packets != 0; packets &= packets - 1) {
      buffers_.push_chain(descs_[std::countr_zero(packets)].mbuf);
    }
  }

  std::array<const RxLane*, kMaxQueues> lanes_{};
  std::uint64_t borrowers_;  // The queues that may have buffers to give back.
  RxBuffers& buffers_;
  const Rss& rss_;
  Counters& counters_;
  std::size_t count_ = 0;
  bool crossed_ = false;
  alignas(64) std::array<std::uint8_t, hca::kMaxBatch> queue_of_each_{};
  std::array<RxDescriptor, hca::kMaxBatch> descs_{};
};

}  // namespace ibpmd::driver
