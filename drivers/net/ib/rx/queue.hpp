// A receive queue, as ethdev knows it. It lasts from set-up to release, and so through any reset.
#pragma once

#include <memory>

#include "gate.hpp"
#include "rx/offloads.hpp"
#include "rx/qp.hpp"

namespace ibpmd::driver {

struct alignas(RTE_CACHE_LINE_SIZE) RxQueue : OnNode {
  RxQueue(int node, Counters& own_counters, rte_mempool* mbufs, std::uint16_t size)
      : counters{own_counters}, pool{mbufs}, descriptors{size}, rings{node, size} {}

  // Gives back the buffers of the packets in its ring, and returns how many packets those were.
  // The gate must be empty.
  unsigned flush() noexcept;

  Gate gate;
  Counter ring_reads;
  // These change only while the gate is closed.
  Simd simd = Simd::kPortable;
  RxQp* qp = nullptr;
  std::uint64_t offloads = 0;
  Framer framer;
  const RxBuffers* source = nullptr;  // What its packets arrive in.

  Counters& counters;
  rte_mempool* const pool;
  const std::uint16_t descriptors;
  bool deferred_start = false;
  std::unique_ptr<RxBuffers> buffers;  // From start to stop, for a queue that has a QP.
  RxRings rings;
};

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept;

// These only read, so any thread may call them. They do not count what is still in the QP.
std::uint32_t rx_queue_count(void* queue) noexcept;
int rx_descriptor_status(void* queue, std::uint16_t offset) noexcept;

}  // namespace ibpmd::driver
