#include "datapath/queues.hpp"

#include "datapath/poller.hpp"
#include "datapath/received.hpp"
#include "datapath/sender.hpp"
#include "offload/rx_offload.hpp"

namespace ibpmd::driver {
namespace {

// False if the datagram was dropped, counted and freed.
[[gnu::noinline]] bool translate_in_full(const ipoib::FastPath& translator, rte_mbuf* mbuf,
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
  const auto* type = rte_pktmbuf_mtod_offset(mbuf, const std::uint8_t*, ipoib::kEtherTypeAt);
  mbuf->packet_type =
      ipoib::holds_be16(type, RTE_ETHER_TYPE_ARP) ? RTE_PTYPE_L2_ETHER_ARP : ip_packet_type(type);
  return true;
}

}  // namespace

unsigned ReceiveQueue::flush() noexcept {
  unsigned count = 0;
  for (void* mbuf = nullptr; rte_ring_sc_dequeue(ring.get(), &mbuf) == 0; ++count) {
    rte_pktmbuf_free(static_cast<rte_mbuf*>(mbuf));
  }
  return count;
}

unsigned ReceiveQueue::translate(rte_mbuf** mbufs, unsigned count) noexcept {
  // Another core wrote these last. All at once, so that the misses overlap.
  for (const rte_mbuf* mbuf : std::span{mbufs, count}) {
    rte_prefetch0(datagram_in(mbuf));
    rte_prefetch0(datagram_in(mbuf) + RTE_CACHE_LINE_SIZE);
  }
  const ipoib::FastPath& fast_path = *translator;
  rte_mbuf** kept = mbufs;
  std::uint64_t bytes = 0;
  for (rte_mbuf* mbuf : std::span{mbufs, count}) {
    std::uint8_t* const datagram = datagram_in(mbuf);
    const ipoib::Arrival arrival = stashed_arrival(mbuf);
    const std::uint32_t packet_type = ip_packet_type(datagram);
    const std::uint32_t length = mbuf->pkt_len;
    if (fast_path.inbound_at_once(datagram, length - ipoib::kFrameLead, arrival.slid,
                                  arrival.has_grh)) [[likely]] {
      mbuf->packet_type = packet_type;
      bytes += length;
    } else if (translate_in_full(fast_path, mbuf, counters)) {
      bytes += mbuf->pkt_len;
    } else {
      continue;
    }
    *kept++ = mbuf;
  }
  counters[Stat::kRxBytes].add(bytes);
  return kept - mbufs;
}

std::uint16_t ReceiveQueue::receive_from_ring(rte_mbuf** frames, std::uint16_t room) noexcept {
  const unsigned datagrams =
      rte_ring_sc_dequeue_burst(ring.get(), reinterpret_cast<void**>(frames), room, nullptr);
  if (datagrams == 0) return 0;
  const unsigned count = translate(frames, datagrams);
  if ((offloads & kRxChecksumOffloads) != 0) {
    for (rte_mbuf* frame : std::span{frames, count}) annotate(frame, offloads);
  }
  counters[Stat::kRxPackets].add(count);
  return static_cast<std::uint16_t>(count);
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
  const std::uint32_t count = rx.waiting();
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
