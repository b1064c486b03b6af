#include "datapath/distributor.hpp"

#include <bit>

namespace ibpmd::driver {

// Sorts by queue, so that each ring is written once. A set of packets is a word, and a list of
// them would make each store wait for the last one to the same list.
void Distributor::deliver(Screened& screened, unsigned count) noexcept {
  if (!hashes()) return enqueue(0, screened.mbufs.data(), count);
  rss_.hash_burst(screened.datagrams.data(), screened.lengths.data(), count, hashes_.data());

  static_assert(hca::kMaxBatch <= 64 && kMaxQueues <= 16);
  // Bit N of a plane is that bit of packet N's queue.
  std::array<std::uint64_t, 4> planes{};
  for (unsigned first = 0; first < count; first += 8) {
    std::uint64_t queues = 0;  // Of eight packets, a byte each.
    for (unsigned index = std::min(first + 8, count); index-- > first;) {
      rte_mbuf* const mbuf = screened.mbufs[index];
      const Rss::Hash hash = hashes_[index];
      queues = queues << 8 | rss_.queue_of(hash);
      mbuf->hash.rss = hash.value;
      if (hash.valid) [[likely]] {
        mbuf->ol_flags |= RTE_MBUF_F_RX_RSS_HASH;
      }
    }
    constexpr std::uint64_t kLowBitOfEachByte = 0x0101'0101'0101'0101;
    constexpr std::uint64_t kGatherThemInTopByte = 0x0102'0408'1020'4080;
    for (unsigned bit = 0; bit < planes.size(); ++bit) {
      planes[bit] |= ((queues >> bit & kLowBitOfEachByte) * kGatherThemInTopByte >> 56) << first;
    }
  }

  std::uint64_t left = count == 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << count) - 1;
  for (std::size_t queue = 0; left != 0; ++queue) {
    std::uint64_t packets = left;
    for (unsigned bit = 0; bit < planes.size(); ++bit) {
      packets &= (queue >> bit & 1) != 0 ? planes[bit] : ~planes[bit];
    }
    left &= ~packets;
    std::array<rte_mbuf*, hca::kMaxBatch> mbufs;
    unsigned size = 0;
    for (; packets != 0; packets &= packets - 1) {
      mbufs[size++] = screened.mbufs[std::countr_zero(packets)];
    }
    enqueue(queue, mbufs.data(), size);
  }
}

void Distributor::enqueue(std::size_t index, rte_mbuf** mbufs, unsigned count) noexcept {
  if (count == 0) return;
  const ReceiveQueue& queue = *queues_[index];
  const bool started = queue.started.load(std::memory_order_relaxed);
  const unsigned queued =
      started ? rte_ring_sp_enqueue_burst(queue.ring.get(), reinterpret_cast<void**>(mbufs), count,
                                          nullptr)
              : 0;
  if (queued == count) [[likely]] {
    return;
  }
  counters_[started ? Stat::kRxRingFull : Stat::kRxQueueStopped].add(count - queued);
  rte_pktmbuf_free_bulk(mbufs + queued, count - queued);
}

}  // namespace ibpmd::driver
