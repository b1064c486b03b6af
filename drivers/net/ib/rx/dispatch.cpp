#include "rx/dispatch.hpp"

#include <bit>

namespace ibpmd::driver {
namespace {

// A set of a batch's packets is a word.
static_assert(hca::kMaxBatch == 64);
using QueueOfEach = std::array<std::uint8_t, hca::kMaxBatch>;

template <Simd Level>
[[gnu::always_inline]] inline std::uint64_t packets_for(std::uint8_t queue,
                                                        const QueueOfEach& queues,
                                                        std::size_t count) {
  std::uint64_t packets = 0;
#ifdef IBPMD_X86_VECTORS
  if constexpr (Level != Simd::kPortable) {
#pragma GCC unroll 4
    for (unsigned first = 0; first < hca::kMaxBatch; first += 16) {
      const __m128i equal = _mm_cmpeq_epi8(load<__m128i>(&queues[first]), _mm_set1_epi8(queue));
      packets |= std::uint64_t{static_cast<std::uint32_t>(_mm_movemask_epi8(equal))} << first;
    }
    return packets;
  }
#endif
  constexpr std::uint64_t kEachByte = 0x0101'0101'0101'0101;
  constexpr std::uint64_t kGatherInTopByte = 0x0102'0408'1020'4080;
  for (unsigned first = 0; first < count; first += 8) {
    // No byte has its top bit set, so adding 0x7f sets that in just those that are not zero.
    const std::uint64_t differences = load<std::uint64_t>(&queues[first]) ^ queue * kEachByte;
    const std::uint64_t equal = ~(differences + 0x7f * kEachByte) >> 7 & kEachByte;
    packets |= equal * kGatherInTopByte >> 56 << first;
  }
  return packets;
}

}  // namespace

// Appending to a list for each queue would make every store wait for the hash that picks its list.
[[gnu::noinline]] void Dispatcher::deliver() noexcept {
  with_simd(simd_, [this](auto level) {
    const std::size_t count = std::exchange(count_, 0);
    std::uint64_t left = count == 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << count) - 1;
    for (std::size_t queue = 0; left != 0; ++queue) {
      const std::uint64_t packets = left & packets_for<level>(queue, queue_of_each_, count);
      left &= ~packets;
      if (packets != 0) enqueue(*queues_[queue], packets);
    }
  });
}

[[gnu::always_inline]] inline void Dispatcher::enqueue(const RxQueue& queue,
                                                       std::uint64_t packets) noexcept {
  if (!queue.started.load(std::memory_order_relaxed)) [[unlikely]] {
    return lose(packets, Stat::kRxQueueStopped);
  }
  rte_ring_zc_data room{};
  const unsigned queued = rte_ring_enqueue_zc_burst_elem_start(
      queue.ring.get(), sizeof(RxDescriptor), std::popcount(packets), &room, nullptr);
  const auto copy_to = [&](void* start, unsigned count) {
    for (RxDescriptor& place : std::span{static_cast<RxDescriptor*>(start), count}) {
      place = descs_[std::countr_zero(packets)];
      packets &= packets - 1;
    }
  };
  if (queued != 0) [[likely]] {
    copy_to(room.ptr1, room.n1);
    copy_to(room.ptr2, queued - room.n1);
    rte_ring_enqueue_zc_elem_finish(queue.ring.get(), queued);
  }
  if (packets != 0) [[unlikely]] {
    lose(packets, Stat::kRxRingFull);
  }
}

[[gnu::noinline]] void Dispatcher::lose(std::uint64_t packets, Stat reason) noexcept {
  std::array<rte_mbuf*, hca::kMaxBatch> mbufs;
  unsigned count = 0;
  for (; packets != 0; packets &= packets - 1) {
    mbufs[count++] = descs_[std::countr_zero(packets)].discarded();
  }
  counters_[reason].add(count);
  rte_pktmbuf_free_bulk(mbufs.data(), count);
}

}  // namespace ibpmd::driver
