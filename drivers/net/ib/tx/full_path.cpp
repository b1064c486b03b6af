#include "tx/full_path.hpp"

namespace ibpmd::driver {
namespace {

using ipoib::kEthernetHeaderSize;
using ipoib::Outbound;
using Verdict = Outbound::Verdict;

bool lengths_agree(const rte_mbuf* chain) {
  std::uint64_t length = 0;
  const rte_mbuf* segment = chain;
  for (unsigned left = chain->nb_segs; left > 0; --left, segment = segment->next) {
    if (segment == nullptr || segment->data_off + segment->data_len > segment->buf_len) {
      return false;
    }
    length += segment->data_len;
  }
  return segment == nullptr && length == chain->pkt_len;
}

// Frees the mbuf if the queue has taken its frames, by copying or by counting them.
bool free_if(bool taken, rte_mbuf* chain) {
  if (taken) rte_pktmbuf_free(chain);
  return taken;
}

}  // namespace

bool FullPath::send(rte_mbuf* chain) noexcept {
  if (!lengths_agree(chain)) {
    counters_[Stat::kTxBadLength].add();
    return free_if(true, chain);
  }
  if (chain->pkt_len < kEthernetHeaderSize) return free_if(drop(ipoib::Drop::too_short, 1), chain);
  if ((chain->ol_flags & kTxOffloadFlags) != 0) return send_offloaded(chain);
  if (chain->pkt_len > kLongestFrame) return free_if(drop(ipoib::Drop::over_path_mtu, 1), chain);
  return send_plain(chain);
}

bool FullPath::send_plain(rte_mbuf* chain) noexcept {
  const std::uint32_t length = chain->pkt_len;
  std::array<std::uint8_t, ipoib::kOutboundPeek> head;
  copy_out(chain, 0, std::min(length, ipoib::kOutboundPeek), head.data());
  const Outbound outbound = queue_.fast_path->outbound(head.data(), length);
  if (!is_next_in_line(head.data(), length, outbound)) return false;
  if (outbound.verdict != Verdict::send) {
    const auto write = [&](unsigned, std::uint8_t* out) {
      copy_out(chain, 0, length, out);
      return length;
    };
    return free_if(divert(head.data(), outbound, 1, length, write), chain);
  }

  const Outbound steered = qp_.steer(outbound, head.data());
  if (qp_.room() != 0 && qp_.post_chain(chain, steered)) return true;
  if (!qp_.has_room_to_copy(1, outbound.length)) return false;
  std::uint8_t* const copy = qp_.copies().take(outbound.length);
  copy_out(chain, kEthernetHeaderSize, outbound.length, copy);
  qp_.post_copy(steered.route, raw(outbound.type), {copy, outbound.length}, length);
  counters_[Stat::kTxCopied].add();
  return free_if(true, chain);
}

// The first frame is the longest, and all go the same way.
bool FullPath::send_offloaded(rte_mbuf* chain) noexcept {
  const OffloadedFrames frames{chain};
  if (frames.valid() && frames.longest() > kLongestFrame) {
    return free_if(drop(ipoib::Drop::over_path_mtu, 1), chain);
  }
  if (!frames.valid() || frames.count() > queue_.descriptors ||
      CopyBuffer::room_for(frames.count(), frames.longest()) > qp_.copies().size()) {
    counters_[Stat::kTxBadOffload].add();
    return free_if(true, chain);
  }
  std::array<std::uint8_t, ipoib::kOutboundPeek> head;
  frames.peek(head);
  const Outbound outbound = queue_.fast_path->outbound(head.data(), frames.longest());
  if (!is_next_in_line(head.data(), frames.longest(), outbound)) return false;
  if (outbound.verdict != Verdict::send) {
    const auto write = [&](unsigned index, std::uint8_t* out) { return frames.write(index, out); };
    return free_if(divert(head.data(), outbound, frames.count(), frames.longest(), write), chain);
  }
  if (!qp_.has_room_to_copy(frames.count(), frames.longest())) return false;
  qp_.post_offloaded(chain, frames, qp_.steer(outbound, head.data()));
  return true;
}

// A route can appear at any moment, so each frame that has one looks for earlier ones.
bool FullPath::is_next_in_line(const std::uint8_t* head, std::uint32_t length,
                               const Outbound& outbound) noexcept {
  if (room_.empty() || outbound.verdict == Verdict::wait || outbound.verdict == Verdict::drop) {
    return true;
  }
  Destination* const earlier = room_.find(queue_.fast_path->destination_of(head, length));
  // ARP and ND must not wait behind the frames that wait for them.
  return earlier == nullptr ||
         (drain(*earlier) && (earlier->empty() || outbound.verdict == Verdict::exception));
}

// For frames that cannot be posted. `write` puts one in a buffer, and returns its length.
template <class Write>
bool FullPath::divert(const std::uint8_t* head, const Outbound& outbound, unsigned frames,
                      std::uint32_t longest, const Write& write) noexcept {
  if (outbound.verdict == Verdict::drop) return drop(outbound.reason, frames);
  ExceptionRing::Record record;
  if (outbound.verdict == Verdict::exception && frames == 1) {
    record.length = write(0, record.bytes.data());
    if (!pass_to_service(record)) return false;
  } else {
    const Duration now = queue_.port.link_time.load(std::memory_order_relaxed);
    const auto [verdict, destination] = room_.admit(
        {queue_.fast_path->destination_of(head, longest), outbound.heard, frames, longest}, now);
    if (destination == nullptr) return verdict == WaitingRoom::Admission::Verdict::kDropped;
    for (unsigned index = 0; index < frames; ++index) {
      record.length = write(index, record.bytes.data());
      room_.push(*destination, record.view(), now);
    }
  }
  counters_[Stat::kTxHandedOver].add(frames);
  return true;
}

// A link that is down is usually back soon, so frames are refused. But some programs try for ever.
bool FullPath::drop(ipoib::Drop reason, unsigned frames) noexcept {
  if (reason == ipoib::Drop::link_down &&
      !queue_.port.link_given_up.load(std::memory_order_relaxed)) {
    return false;
  }
  counters_.drop_outbound(reason, frames);
  return true;
}

bool FullPath::pass_to_service(const ExceptionRing::Record& record) noexcept {
  if (queue_.exceptions.push(record)) return true;
  counters_[Stat::kTxExceptionRingFull].add();
  return false;
}

void FullPath::send_waiting() noexcept {
  TxQueue::Answer answer;
  while (rte_ring_sc_dequeue_elem(queue_.answers.get(), &answer, sizeof answer) == 0) {
    room_.on_answer(answer.destination, answer.refusal);
  }
  if (queue_.answers_overflowed && queue_.answers_overflowed.exchange(false)) room_.ask_again();
  while (Destination* const due = room_.first_due()) {
    if (!drain(*due) || !(due->empty() || ask_about(*due))) return;
  }
}

// Goes on up to the first frame that has no route. False if it is held up before that.
bool FullPath::drain(Destination& destination) noexcept {
  for (; !destination.empty(); room_.pop(destination)) {
    const std::uint32_t length = room_.length_of(destination);
    const Outbound outbound = queue_.fast_path->outbound(room_.head_of(destination), length);
    if (outbound.verdict == Verdict::wait && !destination.is_relayed()) break;
    if (outbound.verdict == Verdict::send) {
      if (!qp_.has_room_to_copy(1, outbound.length)) return false;
      const ByteSpan copy{qp_.copies().take(outbound.length), outbound.length};
      room_.read(destination, kEthernetHeaderSize, copy);
      qp_.post_copy(qp_.steer(outbound, room_.head_of(destination)).route, raw(outbound.type), copy,
                    length);
      room_.on_routed(destination);
    } else if (outbound.verdict == Verdict::drop) {
      if (!drop(outbound.reason, 1)) return false;
    } else {
      ExceptionRing::Record record;
      record.length = length;
      room_.read(destination, 0, {record.bytes.data(), length});
      if (!pass_to_service(record)) return false;
    }
  }
  return true;
}

bool FullPath::ask_about(Destination& destination) noexcept {
  ExceptionRing::Record record;
  record.question = {destination.key(), room_.length_of(destination)};
  record.length = ipoib::kOutboundPeek;
  std::memcpy(record.bytes.data(), room_.head_of(destination), record.length);
  if (!pass_to_service(record)) return false;
  room_.on_asked(destination);
  return true;
}

}  // namespace ibpmd::driver
