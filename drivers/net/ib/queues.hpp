// The queues that ethdev knows. They last from set-up to release, and so through any reset.
#pragma once

#include "counters.hpp"
#include "gate.hpp"
#include "memory/dpdk_memory.hpp"
#include "rx/framer.hpp"
#include "rx/offloads.hpp"

namespace ibpmd::driver {

class RxQp;
class TxQp;

struct alignas(RTE_CACHE_LINE_SIZE) RxQueue : OnNode {
  RxQueue(int node, Counters& own_counters, rte_mempool* mbufs, std::uint16_t size)
      : counters{own_counters},
        ring{make_ring(node, sizeof(RxDescriptor), size)},
        pool{mbufs},
        descriptors{size} {}
  ~RxQueue() { flush(); }

  // For any thread. rte_ring_count() reads without atomics, and in the other order.
  [[nodiscard]] std::uint32_t waiting() const noexcept {
    const std::uint32_t taken = __atomic_load_n(&ring->cons.tail, __ATOMIC_ACQUIRE);
    return __atomic_load_n(&ring->prod.tail, __ATOMIC_RELAXED) - taken;
  }
  // Frees what waits in the ring, and returns how many packets that was. The gate must be empty.
  unsigned flush() noexcept;
  // Takes datagrams from the ring, and turns them into frames.
  [[nodiscard]] std::uint16_t receive_from_ring(rte_mbuf** frames, std::uint16_t room) noexcept;
  // Adds what the offloads ask for.
  void annotate(rte_mbuf* const* frames, unsigned count) const noexcept {
    if ((offloads & kRxChecksumOffloads) == 0) [[likely]] {
      return;
    }
    for (rte_mbuf* frame : std::span{frames, count}) driver::annotate(frame, offloads);
  }

  Gate gate;
  // These four change only while the gate is closed.
  Simd simd = Simd::kPortable;
  RxQp* poller = nullptr;
  std::uint64_t offloads = 0;
  Framer framer;
  Counters& counters;

  // The poller reads these, so they are apart from what each burst writes.
  alignas(RTE_CACHE_LINE_SIZE) const SpscRing ring;
  std::atomic<bool> started{false};
  rte_mempool* const pool;
  const std::uint16_t descriptors;
  bool deferred_start = false;
};

struct alignas(RTE_CACHE_LINE_SIZE) TxQueue : OnNode {
  explicit TxQueue(std::uint16_t size) : descriptors{size} {}

  Gate gate;
  TxQp* sender = nullptr;  // Changes only while the gate is closed.
  bool started = false;
  bool deferred_start = false;
  const std::uint16_t descriptors;
};

struct Queues {
  std::array<std::unique_ptr<RxQueue>, kMaxQueues> rx;
  std::array<std::unique_ptr<TxQueue>, kMaxQueues> tx;
};

// ethdev's fast-path functions.
std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept;
std::uint16_t tx_burst(void* queue, rte_mbuf** frames, std::uint16_t count) noexcept;
int tx_done_cleanup(void* queue, std::uint32_t most) noexcept;
// Packets that wait for the application. With an inline poller it first fetches what has arrived.
std::uint32_t rx_queue_count(void* queue) noexcept;
int rx_descriptor_status(void* queue, std::uint16_t offset) noexcept;
int tx_descriptor_status(void* queue, std::uint16_t offset) noexcept;

}  // namespace ibpmd::driver
