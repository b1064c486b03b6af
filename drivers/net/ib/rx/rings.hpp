// The two lockless rings between a receive QP and a queue: packets go one way, buffers the other.
#pragma once

#include <atomic>

#include "memory/dpdk_memory.hpp"
#include "rx/descriptor.hpp"

namespace ibpmd::driver {

struct alignas(RTE_CACHE_LINE_SIZE) RxRings {
  RxRings(int node, unsigned descriptors)
      : packets{make_ring(node, sizeof(RxDescriptor), descriptors)},
        // The poller empties it before it adds packets, so it always has room.
        fill{make_ring(node, sizeof(void*),
                       (descriptors + 2 * hca::kMaxBatch) * (hca::kMaxReceiveSges - 1))} {}

  // For any thread.
  [[nodiscard]] std::uint32_t waiting() const noexcept { return entries_in(*packets); }
  // For the queue's own thread, with the QP's lock: neither end of the ring can move.
  [[nodiscard]] bool is_empty() const noexcept { return packets->prod.tail == packets->cons.tail; }

  void give_back(rte_mbuf* const* mbufs, unsigned count) const noexcept {
    rte_ring_sp_enqueue_bulk(fill.get(), reinterpret_cast<void* const*>(mbufs), count, nullptr);
  }
  void give_back_chain(rte_mbuf* chain) const noexcept {
    unlink_chain(chain, [this](rte_mbuf* mbuf) { give_back(&mbuf, 1); });
  }

  const SpscRing packets;
  const SpscRing fill;
  std::uint32_t most_waiting = 0;  // Set at each start.
  std::atomic<bool> started{false};
};

}  // namespace ibpmd::driver
