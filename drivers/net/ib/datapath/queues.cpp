#include "datapath/queues.hpp"

#include "datapath/poller.hpp"
#include "datapath/received.hpp"
#include "datapath/sender.hpp"
#include "offload/rx_offload.hpp"

namespace ibpmd::driver {

bool translate_in_full(const ipoib::FastPath& translator, rte_mbuf* mbuf,
                       Counters& counters) noexcept {
  const ipoib::Inbound frame =
      translator.inbound_in_full(datagram_in(mbuf), mbuf->pkt_len - ipoib::kFrameLead,
                                 mbuf->data_len - ipoib::kFrameLead, stashed_arrival(mbuf));
  if (frame.length == 0) {
    counters.drop_inbound(frame.reason);
    rte_pktmbuf_free(mbuf);
    return false;
  }
  if (mbuf->nb_segs == 1) mbuf->pkt_len = mbuf->data_len = frame.length;
  const auto* bytes = rte_pktmbuf_mtod(mbuf, const std::uint8_t*);
  mbuf->packet_type = ipoib::holds_be16(bytes + ipoib::kEtherTypeAt, RTE_ETHER_TYPE_ARP)
                          ? RTE_PTYPE_L2_ETHER_ARP
                          : ip_packet_type(bytes);
  return true;
}

unsigned ReceiveQueue::flush() noexcept {
  unsigned count = 0;
  for (void* mbuf = nullptr; rte_ring_sc_dequeue(ring.get(), &mbuf) == 0; ++count) {
    rte_pktmbuf_free(static_cast<rte_mbuf*>(mbuf));
  }
  return count;
}

std::uint16_t ReceiveQueue::receive_from_ring(rte_mbuf** frames, std::uint16_t room) noexcept {
  const unsigned count =
      rte_ring_sc_dequeue_burst(ring.get(), reinterpret_cast<void**>(frames), room, nullptr);
  if (count == 0) return 0;
  const ipoib::FastPath& fast_path = *translator;
  rte_mbuf** kept = frames;
  std::uint64_t bytes = 0;
  for (rte_mbuf* mbuf : std::span{frames, count}) {
    std::uint8_t* const datagram = datagram_in(mbuf);
    const ipoib::Arrival arrival = stashed_arrival(mbuf);
    if (fast_path.inbound_at_once(datagram, mbuf->pkt_len - ipoib::kFrameLead, arrival.slid,
                                  arrival.has_grh)) [[likely]] {
      mbuf->packet_type = ip_packet_type(datagram - ipoib::kFrameLead);
    } else if (!translate_in_full(fast_path, mbuf, counters)) {
      continue;
    }
    bytes += mbuf->pkt_len;
    *kept++ = mbuf;
  }
  if ((offloads & kRxChecksumOffloads) != 0) {
    std::for_each(frames, kept, [this](rte_mbuf* frame) { annotate(frame, offloads); });
  }
  counters[Stat::kRxPackets].add(kept - frames);
  counters[Stat::kRxBytes].add(bytes);
  return static_cast<std::uint16_t>(kept - frames);
}

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept {
  auto& rx = *static_cast<ReceiveQueue*>(queue);
  if (!rx.gate.enter()) return 0;
  const std::uint16_t count = rx.poller->runs_on_service() ? rx.receive_from_ring(frames, room)
                                                           : rx.poller->receive(rx, frames, room);
  rx.gate.leave();
  return count;
}

std::uint16_t tx_burst(void* queue, rte_mbuf** frames, std::uint16_t count) noexcept {
  auto& tx = *static_cast<SendQueue*>(queue);
  if (!tx.gate.enter()) return 0;
  const std::uint16_t taken = tx.sender->send(frames, count);
  tx.gate.leave();
  return taken;
}

int tx_done_cleanup(void* queue, std::uint32_t most) noexcept {
  auto& tx = *static_cast<SendQueue*>(queue);
  if (!tx.gate.enter()) return 0;
  const std::uint32_t freed = tx.sender->clean_up(most == 0 ? UINT32_MAX : most);
  tx.gate.leave();
  return static_cast<int>(freed);
}

std::uint32_t rx_queue_count(void* queue) noexcept {
  auto& rx = *static_cast<ReceiveQueue*>(queue);
  if (!rx.gate.enter()) return 0;
  if (!rx.poller->runs_on_service()) rx.poller->poll(Poller::Role::kApplication);
  const std::uint32_t count = rte_ring_count(rx.ring.get());
  rx.gate.leave();
  return count;
}

int rx_descriptor_status(void* queue, std::uint16_t offset) noexcept {
  if (offset >= static_cast<ReceiveQueue*>(queue)->descriptors) return -EINVAL;
  return offset < rx_queue_count(queue) ? RTE_ETH_RX_DESC_DONE : RTE_ETH_RX_DESC_AVAIL;
}

int tx_descriptor_status(void* queue, std::uint16_t offset) noexcept {
  auto& tx = *static_cast<SendQueue*>(queue);
  if (offset >= tx.descriptors) return -EINVAL;
  if (!tx.gate.enter()) return RTE_ETH_TX_DESC_UNAVAIL;
  const Sender::Progress progress = tx.sender->reclaim();
  tx.gate.leave();
  const std::uint32_t vacant = tx.descriptors - (progress.posted - progress.completed);
  return offset < vacant ? RTE_ETH_TX_DESC_DONE : RTE_ETH_TX_DESC_FULL;
}

}  // namespace ibpmd::driver
