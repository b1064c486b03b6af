// How a packet is received.
//
//   1. The adapter writes a datagram into a posted mbuf, and a CQE.
//   2. Whoever polls the QP (qp.cpp) reads the CQE and copies ARP and ND for the service. It puts a
//      descriptor in the ring of the queue that RSS picks (dispatch.hpp).
//   3. rx_burst takes descriptors from its ring. For each it gives the QP a buffer back: a fresh
//      mbuf if their pool is the same, or else the QP's own, once it has copied the datagram.
//   4. It writes an Ethernet header over the GRH and the IPoIB header, and fills in the mbuf
//      (framer.hpp). Then it checks checksums, if asked to (offloads.hpp).
//
// With one queue and no RSS, RxQp::receive() does 2 to 4 at once, with no ring.
#include "rx/queue.hpp"

namespace ibpmd::driver {
namespace {

// Makes the descriptor name a copy in `mbufs`, of the queue's pool.
void copy_datagram(const RxQueue& rx, RxDescriptor& desc, std::span<rte_mbuf* const> mbufs) {
  rte_mbuf* const lent = desc.mbuf;
  const std::uint32_t length = desc.completion().length;
  if (rx.source->is_uniform()) {
    follow_buffer(lent, length);
    link_chain({&lent, 1}, length, lent->port);
  }
  desc.mbuf = link_chain(mbufs, length, rx.framer.port_id());
  desc.mbuf->hash = lent->hash;
  std::memcpy(datagram_in(desc.mbuf) - kGrhSize, datagram_in(lent) - kGrhSize, kCompletionExcess);
  std::uint32_t offset = 0;
  for (rte_mbuf* segment : mbufs) {
    copy_out(lent, offset, segment->data_len, rte_pktmbuf_mtod(segment, std::uint8_t*));
    offset += segment->data_len;
  }
  rx.rings.give_back_chain(lent);
}

// Step 3 for any packet. False if it is dropped.
bool claim(const RxQueue& rx, RxDescriptor& desc) {
  std::array<rte_mbuf*, kLongestChain> room;
  const auto fresh = std::span{room}.first(mbufs_to_hold(desc.completion().length, rx.pool));
  const bool too_long = fresh.size() > 1 && (rx.offloads & RTE_ETH_RX_OFFLOAD_SCATTER) == 0;
  if (too_long || !allocate_mbufs(rx.pool, fresh)) {
    rx.counters[too_long ? Stat::kRxTooLong : Stat::kRxNoMbuf].add();
    rx.rings.give_back_chain(desc.mbuf);
    return false;
  }
  const auto can_post = [&](const rte_mbuf* mbuf) { return rx.source->can_post(mbuf); };
  if (rx.pool == rx.source->pool() && std::ranges::all_of(fresh, can_post)) {
    rx.rings.give_back(fresh.data(), fresh.size());
  } else {
    copy_datagram(rx, desc, fresh);
  }
  return true;
}

// Step 4, for datagrams that lie just after their mbufs. Returns how many became frames.
std::size_t make_frames(const RxQueue& rx, std::span<const RxDescriptor> descs, rte_mbuf** frames) {
  const std::size_t unicast = with_simd(rx.simd, [&framer = rx.framer, descs, frames](auto level) {
    for (std::size_t index = 0; index < descs.size(); ++index) frames[index] = descs[index].mbuf;
    framer.prefetch_first(frames, descs.size());
    return framer.frame_unicast<level>(frames, descs.size(), DescriptorList{descs.data()});
  });
  if (unicast == descs.size()) [[likely]] {
    return unicast;
  }
  return unicast + rx.framer.frame_any(descs.subspan(unicast), frames + unicast);
}

[[gnu::noinline]] std::size_t take_one_by_one(const RxQueue& rx, std::span<RxDescriptor> descs,
                                              rte_mbuf** frames) {
  std::size_t kept = 0;
  bool in_place = true;
  for (RxDescriptor desc : descs) {
    if (!claim(rx, desc)) continue;
    descs[kept++] = desc;
    in_place &= has_buffer_in_place(desc.mbuf);
  }
  return in_place ? make_frames(rx, descs.first(kept), frames)
                  : rx.framer.frame_any(descs.first(kept), frames);
}

// Steps 3 and 4. Returns how many became frames.
[[gnu::always_inline]] inline std::size_t take(const RxQueue& rx, std::span<RxDescriptor> descs,
                                               rte_mbuf** frames) {
  if (rx.pool == rx.source->pool() && rx.source->is_uniform()) [[likely]] {
    std::array<rte_mbuf*, hca::kMaxBatch> room;
    rte_mempool_cache* const cache = rte_mempool_default_cache(rx.pool, rte_lcore_id());
    if (rte_mbuf* const* fresh = take_from_pool(rx.pool, cache, descs.size(), room.data())) {
      rx.rings.give_back(fresh, descs.size());
      return make_frames(rx, descs, frames);
    }
  }
  return take_one_by_one(rx, descs, frames);
}

[[gnu::noinline]] int receive_through_ring(RxQueue& rx, rte_mbuf** frames,
                                           std::uint16_t room) noexcept {
  rx.ring_reads.add();
  if (!rx.qp->runs_on_service()) {
    // With one queue, polling ahead of the reader would only move the backlog into its ring.
    const bool ahead = rx.qp->has_one_queue() && rx.rings.waiting() >= room;
    rx.qp->poll(RxQp::Role::kApplication, ahead ? 0 : hca::kMaxBatch);
  }
  std::array<RxDescriptor, hca::kMaxBatch> descs;
  std::size_t count = 0;
  // What is dropped uses up room too, so that a flood of it cannot hold the caller.
  for (unsigned left = room, taken = descs.size(); taken == descs.size() && left != 0;
       left -= taken) {
    taken = rte_ring_sc_dequeue_burst_elem(rx.rings.packets.get(), descs.data(), sizeof descs[0],
                                           std::min(left, hca::kMaxBatch), nullptr);
    if (taken == 0) break;
    count += take(rx, {descs.data(), taken}, frames + count);
  }
  return static_cast<int>(count);
}

// It returns `count`, which saves rx_burst a register.
[[gnu::noinline]] int annotate_all(const RxQueue& rx, rte_mbuf** frames, int count) noexcept {
  for (rte_mbuf* frame : std::span(frames, count)) annotate(frame, rx.offloads);
  return count;
}

}  // namespace

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept {
  auto& rx = *static_cast<RxQueue*>(queue);
  if (!rx.gate.enter()) return 0;
  int count = rx.qp->may_skip_rings() ? rx.qp->receive(rx.framer, frames, room) : RxQp::kDeclined;
  if (count == RxQp::kDeclined) count = receive_through_ring(rx, frames, room);
  if ((rx.offloads & kRxChecksumOffloads) != 0) [[unlikely]] {
    count = annotate_all(rx, frames, count);
  }
  rx.gate.leave();
  return static_cast<std::uint16_t>(count);
}

unsigned RxQueue::flush() noexcept {
  unsigned count = 0;
  // No more than is there now, which the fill ring has room for.
  RxDescriptor desc;
  for (const unsigned waiting = rings.waiting(); count != waiting; ++count) {
    if (rte_ring_sc_dequeue_elem(rings.packets.get(), &desc, sizeof desc) != 0) break;
    rings.give_back_chain(desc.mbuf);
  }
  return count;
}

std::uint32_t rx_queue_count(void* queue) noexcept {
  return static_cast<const RxQueue*>(queue)->rings.waiting();
}

int rx_descriptor_status(void* queue, std::uint16_t offset) noexcept {
  if (offset >= static_cast<const RxQueue*>(queue)->descriptors) return -EINVAL;
  return offset < rx_queue_count(queue) ? RTE_ETH_RX_DESC_DONE : RTE_ETH_RX_DESC_AVAIL;
}

}  // namespace ibpmd::driver
