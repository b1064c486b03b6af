// How a packet is sent.
//
//   1. tx_burst frees the mbufs of completed WQEs (slots.hpp).
//   2. The simple path (simple_path.hpp) takes frames for as long as they are single mbufs of one
//      pool, without offloads, to neighbours that have a route. Each becomes a WQE: the address
//      vector, the IPoIB header inline, and the IP packet inline or by pointer. A peer with several
//      receive QPs gets it on that of the flow's queue (steering.hpp).
//   3. The full path (full_path.cpp) takes the rest: chains, offloads, ARP and ND, and frames that
//      must wait for a route (waiting_room.hpp). While any wait, it takes every frame, so that none
//      overtakes them.
//   4. One doorbell tells the adapter of the whole burst (qp.cpp).
#include "tx/queue.hpp"

#include <rte_cycles.h>

#include "tx/full_path.hpp"

namespace ibpmd::driver {
namespace {

// Steps 3 and 4.
[[gnu::noinline]] std::uint16_t send_in_full(TxQueue& tx, rte_mbuf** frames, std::uint16_t taken,
                                             std::uint16_t count) noexcept {
  tx.full_path_bursts.add();
  tx.sent.free(UINT32_MAX);
  TxQp& qp = *tx.qp;
  qp.release();
  const CopyBuffer::Mark before = qp.copies().mark();
  FullPath full{tx};
  full.send_waiting();
  while (taken != count && qp.room() != 0) {
    const std::uint16_t simple =
        tx.room.empty() ? qp.post_simple(frames + taken, count - taken) : 0;
    if (simple == 0 && !full.send(frames[taken])) break;
    taken += std::max<std::uint16_t>(simple, 1);
  }
  full.send_waiting();
  if (taken != count) tx.counters[Stat::kTxQueueFull].add();
  qp.commit(taken != count || qp.copies().mark() != before);
  tx.publish();
  if (!tx.room.empty() || !tx.exceptions.empty()) tx.port.alarm.wake_if_dozing();
  return taken;
}

// Plain IPv4 gets its checksums first, and then takes the simple path.
[[gnu::noinline]] std::uint16_t send_with_checksums(TxQueue& tx, rte_mbuf** frames,
                                                    std::uint16_t count) noexcept {
  for (std::uint16_t done = 0;;) {
    std::array<std::uint64_t, hca::kMaxBatch> flags;
    const std::span some{frames + done, std::min<std::size_t>(count - done, flags.size())};
    finish_checksums_in_place(tx.qp->simd(), some, flags.data());
    std::uint16_t taken = 0;
    if (tx.holds_packets() ||
        (taken = tx.qp->send_simple(some.data(), some.size())) != some.size()) {
      taken = send_in_full(tx, some.data(), taken, some.size());
    }
    for (std::size_t refused = taken; refused != some.size(); ++refused) {
      if (some[refused]->ol_flags != flags[refused]) some[refused]->ol_flags = flags[refused];
    }
    done += taken;
    if (done == count || taken != some.size()) return done;
  }
}

[[gnu::always_inline]] inline std::uint16_t send(TxQueue& tx, rte_mbuf** frames,
                                                 std::uint16_t count) noexcept {
  std::uint16_t taken = 0;
  if (tx.has_chores || (taken = tx.qp->send_simple(frames, count)) != count) [[unlikely]] {
    taken = tx.has_checksums ? send_with_checksums(tx, frames, count)
                             : send_in_full(tx, frames, taken, count);
  }
  return taken;
}

[[gnu::noinline]] std::uint16_t send_at_closed_gate(TxQueue& tx, rte_mbuf** frames,
                                                    std::uint16_t count) noexcept {
  if (!tx.gate.enter_when_returned()) return send_without_qp(tx, frames, count);
  const std::uint16_t taken = send_in_full(tx, frames, 0, count);
  tx.gate.leave();
  return taken;
}

}  // namespace

std::uint16_t tx_burst(void* queue, rte_mbuf** frames, std::uint16_t count) noexcept {
  auto& tx = *static_cast<TxQueue*>(queue);
  if (!tx.gate.enter()) return send_at_closed_gate(tx, frames, count);
  const std::uint16_t taken = send(tx, frames, count);
  tx.gate.leave();
  return taken;
}

std::uint16_t send_behind_gate(TxQueue& tx, rte_mbuf** frames, std::uint16_t count) noexcept {
  return send(tx, frames, count);
}

// It takes nothing, until the link has been down for long: see FullPath.
std::uint16_t send_without_qp(TxQueue& tx, rte_mbuf** frames, std::uint16_t count) noexcept {
  if (!tx.started || !tx.port.link_given_up.load(std::memory_order_relaxed)) return 0;
  tx.counters.drop_outbound(ipoib::Drop::link_down, count);
  rte_pktmbuf_free_bulk(frames, count);
  return count;
}

int tx_done_cleanup(void* queue, std::uint32_t most) noexcept {
  auto& tx = *static_cast<TxQueue*>(queue);
  if (!tx.gate.enter() && !tx.gate.enter_when_returned()) return 0;
  const std::uint32_t freed = tx.clean_up(most == 0 ? UINT32_MAX : most);
  tx.gate.leave();
  return static_cast<int>(freed);
}

int tx_descriptor_status(void* queue, std::uint16_t offset) noexcept {
  const auto& tx = *static_cast<const TxQueue*>(queue);
  if (offset >= tx.descriptors) return -EINVAL;
  if (tx.gate.is_closed()) return RTE_ETH_TX_DESC_UNAVAIL;
  return offset + tx.in_flight.get() < tx.descriptors ? RTE_ETH_TX_DESC_DONE : RTE_ETH_TX_DESC_FULL;
}

std::uint32_t TxQueue::clean_up(std::uint32_t most) noexcept {
  std::uint32_t freed = sent.free(most);
  qp->commit(true);
  // An adapter needs microseconds. The limit is for one that has stopped.
  constexpr unsigned kWaitsPerSecond = 100;
  const std::uint64_t deadline = rte_get_timer_cycles() + rte_get_timer_hz() / kWaitsPerSecond;
  for (bool expired = false; !expired && freed < most && qp->mbufs_held() != 0; rte_pause()) {
    expired = rte_get_timer_cycles() > deadline;
    freed += qp->release(most - freed);
  }
  publish();
  return freed;
}

void TxQueue::post_answer(const Answer& answer) noexcept {
  if (rte_ring_sp_enqueue_bulk_elem(answers.get(), &answer, sizeof answer, 1, nullptr) == 0) {
    answers_overflowed = true;
  }
}

bool TxQueue::has_work() const noexcept {
  const Waiting state = waiting.load(std::memory_order_relaxed);
  return state == Waiting::kToBeSent ||
         (state == Waiting::kForAnswers && (entries_in(*answers) != 0 || answers_overflowed));
}

void TxQueue::stand_in() noexcept {
  if (room.empty()) {
    qp->poll();
  } else {
    qp->set_aside(sent);
    FullPath{*this}.send_waiting();
  }
  qp->commit(true);
  publish();
}

void TxQueue::resume() noexcept {
  in_flight.set(0);
  room.ask_again();
  publish();
}

void TxQueue::discard_waiting() noexcept {
  counters[Stat::kTxFlushed].add(room.clear());
  publish();
}

void TxQueue::repair() noexcept {
  qp->repair();
  sent.recount();
  exceptions.undo_push();
  undo_dequeue(*answers);
  counters[Stat::kTxFlushed].add(room.frames());
  std::construct_at(&room, counters);  // Its lists may be half linked.
  publish();
}

void TxQueue::publish() noexcept {
  has_chores = has_checksums || holds_packets();
  const Waiting held = room.first_due() != nullptr ? Waiting::kToBeSent : Waiting::kForAnswers;
  waiting.store(room.empty() ? Waiting::kNothing : held, std::memory_order_relaxed);
}

}  // namespace ibpmd::driver
