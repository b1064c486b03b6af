// A receive queue, as ethdev knows it. It lasts from set-up to release, and so through any reset.
#pragma once

#include <memory>

#include "gate.hpp"
#include "rx/offloads.hpp"
#include "rx/qp.hpp"
#include "snapshot.hpp"

namespace ibpmd::driver {

// Queue `q` of a port with `n` QPs has QP `q % n` as its own. It polls that one, and reads the
// lanes of all.
struct alignas(RTE_CACHE_LINE_SIZE) RxQueue : OnNode {
  RxQueue(Snapshot& port_snapshot, std::uint16_t port_number, std::uint16_t number,
          rte_mempool* mbufs, std::uint16_t size)
      : port{port_snapshot},
        counters{port_snapshot.counted.rx[number]},
        pool{mbufs},
        port_id{port_number},
        index{number},
        descriptors{size},
        inbox{port_snapshot.alarm} {}

  // For any thread.
  [[nodiscard]] RxLane* lane(std::size_t from_qp) const noexcept {
    return lanes[from_qp].load(std::memory_order_acquire);
  }
  [[nodiscard]] std::uint32_t waiting() const noexcept;

  // These two need the gate empty.

  // Makes a lane from each QP, unless those that it has will do.
  void make_lanes(int node, unsigned qps, bool scatter);
  // Gives back the buffers of the packets in its lanes, and returns how many packets those were.
  unsigned flush() noexcept;

  // After a secondary process has died behind the gate.
  void repair() noexcept;

  Gate gate;
  Counter lane_reads;
  // These change only while the gate is closed.
  Simd simd = Simd::kPortable;
  RxQp* qp = nullptr;
  std::uint64_t annotations = 0;  // The offloads that cost a pass over the frames.
  std::uint64_t offloads = 0;
  Framer framer;
  std::span<const std::unique_ptr<RxQp>> all_qps;
  std::uint8_t own_qp = 0;
  int timestamp_offset = -1;
  std::uint64_t timestamp_flag = 0;

  std::uint8_t next_lane = 0;
  std::uint64_t unfinished = 0;             // Lanes of other QPs that may still hold packets.
  std::atomic<std::uint64_t> adopted{0};    // QPs that nobody else polls. The service sets it.
  std::atomic<std::uint64_t> short_qps{0};  // Those that miss buffers of its pool. Likewise.
  std::atomic<bool> is_asleep{false};       // From enabling its interrupt to disabling it.

  const Snapshot& port;
  Counters& counters;
  rte_mempool* pool;
  const std::uint16_t port_id;
  const std::uint16_t index;
  const std::uint16_t descriptors;
  bool deferred_start = false;
  bool is_set_up = true;  // If not, it only keeps the place for a set-up at run time.
  std::array<std::atomic<RxLane*>, kMaxQueues> lanes{};
  // None goes before the queue does, since any thread may be counting its packets.
  std::vector<std::unique_ptr<RxLane>> owned_lanes;
  alignas(RTE_CACHE_LINE_SIZE) RxInbox inbox;
};

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept;
// For a secondary process, which has its own way through the gate.
std::uint16_t receive_behind_gate(RxQueue& rx, rte_mbuf** frames, std::uint16_t room) noexcept;

// These only read, so any thread may call them. They do not count what is still in the QP.
std::uint32_t rx_queue_count(void* queue) noexcept;
int rx_descriptor_status(void* queue, std::uint16_t offset) noexcept;

}  // namespace ibpmd::driver
