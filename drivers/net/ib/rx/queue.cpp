// How a packet is received.
//
//   1. The adapter writes a datagram into a posted mbuf of the QP that the sender named, and a CQE.
//   2. Whoever polls that QP (qp.cpp) reads the CQE and copies ARP and ND for the service. It puts
//      a descriptor in its lane to the queue that RSS or a flow rule picks (dispatch.hpp). From a
//      sender that steers, that is the queue which polls, so no packet changes cores.
//   3. rx_burst takes descriptors from its lanes. For each it gives that QP a buffer back: a fresh
//      mbuf if their pool is the same, or else the QP's own, once it has copied the datagram.
//   4. It writes an Ethernet header over the GRH and the IPoIB header, and fills in the mbuf
//      (framer.hpp). Then it checks checksums, if asked to (offloads.hpp).
//
// With one queue and no RSS, RxQp::receive() does 2 to 4 at once, with no lane.
#include "rx/queue.hpp"

#include <rte_mbuf_dyn.h>

namespace ibpmd::driver {
namespace {

// Whether the lane's mbufs come just before their datagrams, and any of the queue's can replace
// one.
bool is_exchange(const RxQueue& rx, const RxLane& lane) {
  return rx.pool == lane.source->pool() && lane.source->is_uniform();
}

// Makes the descriptor name a copy in `mbufs`, of the queue's pool.
void copy_datagram(const RxQueue& rx, const RxLane& lane, RxDescriptor& desc,
                   std::span<rte_mbuf* const> mbufs) {
  rte_mbuf* const lent = desc.mbuf;
  const std::uint32_t length = desc.completion().length;
  if (lane.source->is_uniform()) {
    follow_buffer(lent, length);
    link_chain({&lent, 1}, length, lent->port);
  }
  desc.mbuf = link_chain(mbufs, length, rx.framer.port_id());
  desc.mbuf->hash = lent->hash;
  if (rx.timestamp_offset >= 0) {
    *RTE_MBUF_DYNFIELD(desc.mbuf, rx.timestamp_offset, rte_mbuf_timestamp_t*) =
        *RTE_MBUF_DYNFIELD(lent, rx.timestamp_offset, rte_mbuf_timestamp_t*);
  }
  std::memcpy(datagram_in(desc.mbuf) - kGrhSize, datagram_in(lent) - kGrhSize, kCompletionExcess);
  std::uint32_t offset = 0;
  for (rte_mbuf* segment : mbufs) {
    copy_out(lent, offset, segment->data_len, rte_pktmbuf_mtod(segment, std::uint8_t*));
    offset += segment->data_len;
  }
  lane.give_back_chain(lent);
}

// Step 3 for any packet. False if it is dropped.
bool claim(const RxQueue& rx, const RxLane& lane, RxDescriptor& desc) {
  std::array<rte_mbuf*, kLongestChain> room;
  const auto fresh = std::span{room}.first(mbufs_to_hold(desc.completion().length, rx.pool));
  const bool too_long = fresh.size() > 1 && (rx.offloads & RTE_ETH_RX_OFFLOAD_SCATTER) == 0;
  if (too_long || !allocate_mbufs(rx.pool, fresh)) {
    rx.counters[too_long ? Stat::kRxTooLong : Stat::kRxNoMbuf].add();
    lane.give_back_chain(desc.mbuf);
    return false;
  }
  const auto can_post = [&](const rte_mbuf* mbuf) { return lane.source->can_post(mbuf); };
  if (rx.pool == lane.source->pool() && std::ranges::all_of(fresh, can_post)) {
    lane.give_back(fresh.data(), fresh.size());
  } else {
    copy_datagram(rx, lane, desc, fresh);
  }
  return true;
}

// Step 4, for datagrams that lie just after their mbufs. Returns how many became frames.
std::size_t make_frames(const RxQueue& rx, std::span<const RxDescriptor> descs,
                        bool posted_in_place, rte_mbuf** frames) {
  const std::size_t unicast = with_simd(rx.simd, [&framer = rx.framer, descs, frames](auto level) {
    for (std::size_t index = 0; index < descs.size(); ++index) frames[index] = descs[index].mbuf;
    framer.prefetch_first(frames, descs.size());
    return framer.frame_unicast<level>(frames, descs.size(), DescriptorList{descs.data()});
  });
  if (unicast == descs.size()) [[likely]] {
    return unicast;
  }
  return unicast + rx.framer.frame_any(descs.subspan(unicast), posted_in_place, frames + unicast);
}

[[gnu::noinline]] std::size_t take_one_by_one(const RxQueue& rx, const RxLane& lane,
                                              std::span<RxDescriptor> descs, rte_mbuf** frames) {
  std::size_t kept = 0;
  bool in_place = true;
  for (RxDescriptor desc : descs) {
    if (!claim(rx, lane, desc)) continue;
    descs[kept++] = desc;
    in_place &= has_buffer_in_place(desc.mbuf);
  }
  return in_place ? make_frames(rx, descs.first(kept), false, frames)
                  : rx.framer.frame_any(descs.first(kept), is_exchange(rx, lane), frames);
}

// Steps 3 and 4. Returns how many became frames.
[[gnu::always_inline]] inline std::size_t take(const RxQueue& rx, const RxLane& lane,
                                               std::span<RxDescriptor> descs, rte_mbuf** frames) {
  if (is_exchange(rx, lane)) [[likely]] {
    std::array<rte_mbuf*, hca::kMaxBatch> room;
    rte_mempool_cache* const cache = rte_mempool_default_cache(rx.pool, rte_lcore_id());
    if (rte_mbuf* const* fresh = take_from_pool(rx.pool, cache, descs.size(), room.data())) {
      lane.give_back(fresh, descs.size());
      return make_frames(rx, descs, true, frames);
    }
  }
  return take_one_by_one(rx, lane, descs, frames);
}

// Returns how many frames it has made. `room` shrinks by what is dropped too, so that a flood of
// that cannot hold the caller.
[[gnu::always_inline]] inline std::size_t read_lane(const RxQueue& rx, const RxLane& lane,
                                                    rte_mbuf** frames, unsigned& room) noexcept {
  std::array<RxDescriptor, hca::kMaxBatch> descs;
  std::size_t count = 0;
  for (unsigned taken = descs.size(); taken == descs.size() && room != 0; room -= taken) {
    taken = rte_ring_sc_dequeue_burst_elem(lane.packets.get(), descs.data(), sizeof descs[0],
                                           std::min(room, hca::kMaxBatch), nullptr);
    if (taken == 0) break;
    count += take(rx, lane, {descs.data(), taken}, frames + count);
  }
  return count;
}

// Each lane goes first in its turn, so that a busy one starves no other.
[[gnu::noinline]] int read_all_lanes(RxQueue& rx, rte_mbuf** frames, unsigned room) noexcept {
  if (rx.inbox.pending.load(std::memory_order_relaxed) != 0)
    rx.unfinished |= rx.inbox.pending.exchange(0);
  std::size_t count = 0;
  for (std::uint64_t left = rx.unfinished | set_of_one(rx.own_qp); left != 0 && room != 0;) {
    const unsigned qp =
        (rx.next_lane + std::countr_zero(std::rotr(left, rx.next_lane))) % kMaxQueues;
    rx.next_lane = (qp + 1) % kMaxQueues;
    left &= ~set_of_one(qp);
    count += read_lane(rx, *rx.lane(qp), frames + count, room);
    if (room != 0) rx.unfinished &= ~set_of_one(qp);
  }
  return static_cast<int>(count);
}

// Gives QPs new buffers for those that a secondary process took with it.
[[gnu::cold, gnu::noinline]] void make_up_buffers(RxQueue& rx) noexcept {
  for (std::uint64_t rest = rx.short_qps; rest != 0; rest &= rest - 1) {
    const RxLane& lane = *rx.lane(std::countr_zero(rest));
    std::uint32_t missing = lane.source->missing();
    if (missing == 0) rx.short_qps &= ~set_of_one(std::countr_zero(rest));
    std::array<rte_mbuf*, hca::kMaxBatch> room;
    const auto fresh = std::span{room}.first(std::min(missing, hca::kMaxBatch));
    // The fill ring has room for just one batch more than the lane's packets.
    if (missing == 0 || entries_in(*lane.fill) != 0 || !allocate_mbufs(rx.pool, fresh)) continue;
    const auto can_post = [&](const rte_mbuf* mbuf) { return lane.source->can_post(mbuf); };
    if (std::ranges::all_of(fresh, can_post) &&
        lane.source->missing().compare_exchange_strong(missing, missing - fresh.size())) {
      lane.give_back(fresh.data(), fresh.size());
    } else {
      for (rte_mbuf* mbuf : fresh) rte_mbuf_raw_free(mbuf);
    }
  }
}

[[gnu::noinline]] int receive_through_lanes(RxQueue& rx, rte_mbuf** frames,
                                            unsigned room) noexcept {
  rx.lane_reads.add();
  if (rx.short_qps.load(std::memory_order_relaxed) != 0) [[unlikely]] {
    make_up_buffers(rx);
  }
  const RxLane& own = *rx.lane(rx.own_qp);
  if (!rx.qp->runs_on_service()) {
    // With one queue, polling ahead of the reader would only move the backlog into its lane.
    const bool ahead = rx.qp->has_one_queue() && own.waiting() >= room;
    rx.qp->poll(RxQp::Role::kApplication, ahead ? 0 : hca::kMaxBatch);
  }
  for (auto rest = rx.adopted.load(std::memory_order_relaxed); rest != 0; rest &= rest - 1) {
    rx.all_qps[std::countr_zero(rest)]->poll(RxQp::Role::kHelper);
  }
  if ((rx.unfinished | rx.inbox.pending.load(std::memory_order_relaxed)) != 0) {
    return read_all_lanes(rx, frames, room);
  }
  return static_cast<int>(read_lane(rx, own, frames, room));
}

// It returns `count`, which saves rx_burst a register.
[[gnu::noinline]] int annotate_all(const RxQueue& rx, rte_mbuf** frames, int count) noexcept {
  const std::span all(frames, count);
  if ((rx.offloads & kRxChecksumOffloads) != 0) annotate(rx.simd, all, rx.offloads);
  if (rx.timestamp_flag == 0) return count;
  for (rte_mbuf* frame : all) frame->ol_flags |= rx.timestamp_flag;
  return count;
}

[[gnu::always_inline]] inline int receive(RxQueue& rx, rte_mbuf** frames,
                                          std::uint16_t room) noexcept {
  int count = rx.qp->may_skip_lanes() ? rx.qp->receive(rx.framer, frames, room) : RxQp::kDeclined;
  if (count == RxQp::kDeclined) count = receive_through_lanes(rx, frames, room);
  if (rx.annotations != 0) [[unlikely]] {
    count = annotate_all(rx, frames, count);
  }
  return count;
}

}  // namespace

std::uint16_t rx_burst(void* queue, rte_mbuf** frames, std::uint16_t room) noexcept {
  auto& rx = *static_cast<RxQueue*>(queue);
  if (!rx.gate.enter()) return 0;
  const int count = receive(rx, frames, room);
  rx.gate.leave();
  return static_cast<std::uint16_t>(count);
}

std::uint16_t receive_behind_gate(RxQueue& rx, rte_mbuf** frames, std::uint16_t room) noexcept {
  return static_cast<std::uint16_t>(receive(rx, frames, room));
}

void RxQueue::make_lanes(int node, unsigned qps, bool scatter) {
  // Beyond this many QPs the lanes from other queues' QPs shrink, since there are so many.
  constexpr unsigned kFullLanes = 8;
  const unsigned mbufs = scatter ? hca::kMaxReceiveSges - 1 : 1;
  const unsigned crossing =
      std::max(descriptors * kFullLanes / std::max(qps, kFullLanes), hca::kMaxBatch);
  own_qp = index % qps;
  for (unsigned from = 0; from < qps; ++from) {
    const unsigned size = from == own_qp ? descriptors : crossing;
    if (lane(from) == nullptr || !lane(from)->can_hold(size, mbufs)) {
      std::unique_ptr<RxLane> made{new (Node{node}) RxLane{node, inbox, size, mbufs}};
      lanes[from].store(owned_lanes.emplace_back(std::move(made)).get(), std::memory_order_release);
    }
    lane(from)->pending_bit = from == own_qp ? 0 : set_of_one(from);
    lane(from)->most_waiting = size;
  }
}

std::uint32_t RxQueue::waiting() const noexcept {
  std::uint32_t count = 0;
  for (std::size_t from = 0; from < kMaxQueues && lane(from) != nullptr; ++from) {
    count += lane(from)->waiting();
  }
  return count;
}

unsigned RxQueue::flush() noexcept {
  unsigned count = 0;
  for (const auto& each : owned_lanes) {
    RxDescriptor desc;
    // No more than is there now, which the fill ring has room for.
    for (unsigned left = each->waiting(); left != 0; --left, ++count) {
      if (rte_ring_sc_dequeue_elem(each->packets.get(), &desc, sizeof desc) != 0) break;
      each->give_back_chain(desc.mbuf);
    }
  }
  return count;
}

void RxQueue::repair() noexcept {
  for (std::size_t from = 0; from < all_qps.size(); ++from) {
    undo_dequeue(*lane(from)->packets);
    undo_enqueue(*lane(from)->fill);
  }
  unfinished = set_of_first(all_qps.size());
}

std::uint32_t rx_queue_count(void* queue) noexcept {
  const auto& rx = *static_cast<const RxQueue*>(queue);
  return std::min<std::uint32_t>(rx.waiting(), rx.descriptors);
}

int rx_descriptor_status(void* queue, std::uint16_t offset) noexcept {
  if (offset >= static_cast<const RxQueue*>(queue)->descriptors) return -EINVAL;
  return offset < rx_queue_count(queue) ? RTE_ETH_RX_DESC_DONE : RTE_ETH_RX_DESC_AVAIL;
}

}  // namespace ibpmd::driver
