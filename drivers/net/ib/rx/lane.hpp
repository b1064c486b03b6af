// What joins receive QPs to a queue: a lane from each, and an inbox that they all share.
#pragma once

#include <sys/eventfd.h>

#include <atomic>

#include "alarm.hpp"
#include "rx/buffers.hpp"

namespace ibpmd::driver {

struct RxInbox {
  explicit RxInbox(const Alarm& port_alarm) noexcept : alarm{port_alarm} {}

  // For whoever has just added packets, or has just asked for an interrupt while there are some.
  void interrupt_if_wanted() noexcept {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!wants_interrupt.load(std::memory_order_relaxed)) return;
    // The eventfd is the primary's, so its service passes the interrupt on.
    if (this_process() != Process::kPrimary) return alarm.wake();
    if (wants_interrupt.exchange(false)) eventfd_write(eventfd, 1);
  }

  const Alarm& alarm;
  std::atomic<bool> started{false};
  std::atomic<bool> wants_interrupt{false};
  int eventfd = -1;  // Only for a port that was configured with receive interrupts.
  // The QPs, other than the queue's own, whose lanes have got packets since it last looked.
  alignas(RTE_CACHE_LINE_SIZE) std::atomic<std::uint64_t> pending{0};
};

// Two lockless rings between one QP and one queue: packets go one way, buffers the other.
struct alignas(RTE_CACHE_LINE_SIZE) RxLane : OnNode {
  RxLane(int node, RxInbox& queue_inbox, std::uint32_t descriptors, unsigned mbufs_per_packet)
      : packets{make_ring(node, sizeof(RxDescriptor), descriptors)},
        // The poller empties it before it adds packets, so it always has room.
        fill{make_ring(node, sizeof(void*), fill_size(descriptors, mbufs_per_packet))},
        inbox{queue_inbox} {}

  [[nodiscard]] bool can_hold(std::uint32_t descriptors, unsigned mbufs_per_packet) const noexcept {
    return descriptors <= packets->capacity &&
           fill_size(descriptors, mbufs_per_packet) <= fill->capacity;
  }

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

  // With both of its ends at rest: the mbufs in its two rings.
  [[nodiscard]] std::uint32_t count_mbufs() const noexcept {
    rte_ring_zc_data found{};
    const unsigned count = rte_ring_dequeue_zc_burst_elem_start(packets.get(), sizeof(RxDescriptor),
                                                                packets->capacity, &found, nullptr);
    std::uint32_t mbufs = entries_in(*fill);
    for (unsigned at = 0; at < count; ++at) {
      const RxDescriptor& desc = at < found.n1
                                     ? static_cast<RxDescriptor*>(found.ptr1)[at]
                                     : static_cast<RxDescriptor*>(found.ptr2)[at - found.n1];
      mbufs += mbufs_to_hold(desc.completion().length, source->pool());
    }
    if (count != 0) rte_ring_dequeue_zc_elem_finish(packets.get(), 0);
    return mbufs;
  }

  const SpscRing packets;
  const SpscRing fill;
  RxInbox& inbox;
  // These are set at each start.
  const RxBuffers* source = nullptr;  // What its packets arrive in.
  std::uint64_t pending_bit = 0;      // 0 from the queue's own QP, which it reads without a hint.
  std::uint32_t most_waiting = 0;

 private:
  [[nodiscard]] static std::uint32_t fill_size(std::uint32_t descriptors, unsigned mbufs) noexcept {
    return (descriptors + 2 * hca::kMaxBatch) * mbufs;
  }
};

}  // namespace ibpmd::driver
