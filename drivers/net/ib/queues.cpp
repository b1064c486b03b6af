#include "queues.hpp"

#include "rx/qp.hpp"
#include "tx/qp.hpp"

namespace ibpmd::driver {

unsigned RxQueue::flush() noexcept {
  unsigned count = 0;
  for (RxDescriptor desc; rte_ring_sc_dequeue_elem(ring.get(), &desc, sizeof desc) == 0; ++count) {
    rte_pktmbuf_free(desc.discarded());
  }
  return count;
}

[[gnu::noinline]] std::uint16_t RxQueue::receive_from_ring(rte_mbuf** frames,
                                                           std::uint16_t room) noexcept {
  std::array<RxDescriptor, hca::kMaxBatch> descs;
  unsigned count = 0;
  // What is dropped uses up room too, so that a flood of it cannot hold the caller.
  for (unsigned left = room, taken = descs.size(); taken == descs.size() && left != 0;
       left -= taken) {
    taken = rte_ring_sc_dequeue_burst_elem(ring.get(), descs.data(), sizeof(RxDescriptor),
                                           std::min(left, hca::kMaxBatch), nullptr);
    if (taken == 0) break;
    if (!framer.finds_buffers()) [[unlikely]] {
      count += framer.frame_any({descs.data(), taken}, frames + count);
      continue;
    }
    rte_mbuf** const mbufs = frames + count;
    const std::size_t plain =
        with_simd(simd, [this, mbufs, taken, list = descs.data()](auto level) {
          for (std::size_t index = 0; index < taken; ++index) mbufs[index] = list[index].mbuf;
          framer.prefetch_first(mbufs, taken);
          return framer.frame_unicast<level>(mbufs, taken, DescriptorList{list});
        });
    count += plain;
    if (plain != taken) [[unlikely]] {
      count += framer.frame_any({&descs[plain], taken - plain}, frames + count);
    }
  }
  annotate(frames, count);
  return static_cast<std::uint16_t>(count);
}

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept {
  auto& rx = *static_cast<RxQueue*>(queue);
  if (!rx.gate.enter()) return 0;
  const std::uint16_t count = rx.poller->runs_on_service() ? rx.receive_from_ring(frames, room)
                                                           : rx.poller->receive(rx, frames, room);
  rx.gate.leave();
  return count;
}

std::uint16_t tx_burst(void* queue, rte_mbuf** frames, std::uint16_t count) noexcept {
  auto& tx = *static_cast<TxQueue*>(queue);
  if (!tx.gate.enter()) return 0;
  const std::uint16_t taken = tx.sender->send(frames, count);
  tx.gate.leave();
  return taken;
}

int tx_done_cleanup(void* queue, std::uint32_t most) noexcept {
  auto& tx = *static_cast<TxQueue*>(queue);
  if (!tx.gate.enter()) return 0;
  const std::uint32_t freed = tx.sender->clean_up(most == 0 ? UINT32_MAX : most);
  tx.gate.leave();
  return static_cast<int>(freed);
}

std::uint32_t rx_queue_count(void* queue) noexcept {
  auto& rx = *static_cast<RxQueue*>(queue);
  if (!rx.gate.enter()) return 0;
  if (!rx.poller->runs_on_service()) rx.poller->poll(RxQp::Role::kApplication);
  const std::uint32_t count = rx.waiting();
  rx.gate.leave();
  return count;
}

int rx_descriptor_status(void* queue, std::uint16_t offset) noexcept {
  if (offset >= static_cast<RxQueue*>(queue)->descriptors) return -EINVAL;
  return offset < rx_queue_count(queue) ? RTE_ETH_RX_DESC_DONE : RTE_ETH_RX_DESC_AVAIL;
}

int tx_descriptor_status(void* queue, std::uint16_t offset) noexcept {
  auto& tx = *static_cast<TxQueue*>(queue);
  if (offset >= tx.descriptors) return -EINVAL;
  if (!tx.gate.enter()) return RTE_ETH_TX_DESC_UNAVAIL;
  const TxQp::Progress progress = tx.sender->reclaim();
  tx.gate.leave();
  const std::uint32_t vacant = tx.descriptors - (progress.posted - progress.completed);
  return offset < vacant ? RTE_ETH_TX_DESC_DONE : RTE_ETH_TX_DESC_FULL;
}

}  // namespace ibpmd::driver
