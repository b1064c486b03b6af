#include "ibpmd/sim/kernel/mad_agent.hpp"

#include <algorithm>
#include <cerrno>

namespace ibpmd::sim {
namespace {

using namespace std::chrono_literals;

// Linux's fixed times: for an ACK, for a whole transfer, and for repeats of a finished one.
constexpr Duration kAckWait = 2s, kTransferLimit = 40s, kLinger = 10s;

bool same_transaction(ByteView a, ByteView b) {
  return get(a, mad::kTid) == get(b, mad::kTid) && get(a, mad::kClass) == get(b, mad::kClass);
}

constexpr unsigned kConnectionManagement = 0x07;

// Linux 6.17's get_sol_fc_max_outstanding(), at the default recv_queue_size. It goes by the class
// that the agent registered, not by what the agent sends.
unsigned credits_of(unsigned cls) {
  if (cls == mad::kSubnetAdmin) return 16;
  return cls == 0 || cls == kConnectionManagement || mad::is_subnet_class(cls) ? 128 : 0;
}

}  // namespace

MadAgent::MadAgent(Fabric& fabric, Scheduler& scheduler, Port& port,
                   const Registration& registration, uint32_t tid_high, Receive receive)
    : fabric_(fabric),
      scheduler_(scheduler),
      port_(port),
      registration_(registration),
      tid_high_(tid_high),
      receive_(std::move(receive)),
      credits_(credits_of(registration.mgmt_class)) {}

int MadAgent::send(Outgoing outgoing) {
  Bytes& mad = outgoing.mad;
  const bool segmented = kernel_rmpp() && rmpp::is_active(mad);
  const bool user_segment = !kernel_rmpp() && rmpp::is_active(mad);
  if (!segmented && mad.size() > mad::kSize) return -EINVAL;
  if (registration_.rmpp_version != 0 && !mad::has_rmpp(mad)) return -EINVAL;
  if (!mad::is_response(mad)) put(mad, mad::kTidHigh, tid_high_);
  if (!user_segment && is_duplicate(outgoing)) return -EINVAL;

  if (segmented) {
    const auto send = sends_.emplace(sends_.end(), std::move(outgoing), scheduler_);
    send->segments.emplace(send->mad);
    send_window(send);
    return 0;
  }
  mad.resize(mad::kSize);
  if (kernel_rmpp()) std::fill(mad.begin() + mad::kHeaderSize, mad.begin() + rmpp::kHeaderEnd, 0);
  const bool limited = needs_credit(outgoing);
  if (limited && credits_taken_ == credits_) {
    backlog_.emplace_back(std::move(outgoing), scheduler_);
    return 0;
  }
  if (!transmit(outgoing.to, mad)) return -EINVAL;
  if (outgoing.timeout == 0s) return 0;
  const auto send = sends_.emplace(sends_.end(), std::move(outgoing), scheduler_);
  if (limited) take_credit(send);
  wait(send, send->timeout);
  return 0;
}

bool MadAgent::needs_credit(const Outgoing& outgoing) const {
  const auto cls = get<unsigned>(outgoing.mad, mad::kClass);
  return credits_ != 0 && outgoing.timeout != 0s &&
         !(registration_.rmpp_version != 0 && rmpp::is_active(outgoing.mad)) &&
         (cls == mad::kSubnetAdmin || cls == kConnectionManagement || mad::is_subnet_class(cls));
}

void MadAgent::take_credit(Sends::iterator send) {
  send->holds_credit = true;
  ++credits_taken_;
}

// Its credit goes to the oldest request of the backlog.
void MadAgent::finish(Sends::iterator send) {
  credits_taken_ -= send->holds_credit;
  sends_.erase(send);
  if (backlog_.empty() || credits_taken_ == credits_) return;
  const auto next = backlog_.begin();
  sends_.splice(sends_.end(), backlog_, next);
  take_credit(next);
  wait(next, next->timeout);
  transmit(next->to, next->mad);
}

void MadAgent::receive(const Address& from, Bytes mad) {
  if (kernel_rmpp() && rmpp::is_active(mad))
    receive_rmpp(from, mad);
  else
    complete(from, std::move(mad));
}

bool MadAgent::is_duplicate(const Outgoing& outgoing) const {
  const bool response = mad::is_response(outgoing.mad);
  const auto equal = [&](const Send& send) {
    return same_transaction(send.mad, outgoing.mad) && mad::is_response(send.mad) == response &&
           (!response || send.to.lid == outgoing.to.lid);
  };
  return std::ranges::any_of(sends_, equal) || std::ranges::any_of(backlog_, equal);
}

// A response may come from any LID. An ACK of our own response must come from where that went.
// Either has a GRH only if what it answers had one.
MadAgent::Sends::iterator MadAgent::find_send(const Address& from, ByteView mad) {
  return std::ranges::find_if(sends_, [&](const Send& send) {
    if (!same_transaction(send.mad, mad) || mad::is_response(send.mad) == mad::is_response(mad))
      return false;
    if (get(mad, mad::kClass) == mad::kSubnetDirected) return true;
    if (send.to.grh.has_value() != from.grh.has_value()) return false;
    if (from.grh)
      return mad::is_response(mad) ? send.to.grh->sgid == from.grh->sgid
                                   : send.to.grh->dgid == from.grh->dgid;
    return mad::is_response(mad) ? ((send.to.path_bits ^ from.path_bits) & port_.path_mask()) == 0
                                 : send.to.lid == from.lid;
  });
}

bool MadAgent::transmit(const Address& to, Bytes mad) {
  // Only QP0 may talk to QP0. The write succeeds, and the packet is lost on the way.
  const bool is_smp = registration_.qp == mad::kSmiQp;
  if (is_smp != (to.qp == mad::kSmiQp) || to.pkey_index >= port_.pkey_count()) return true;
  const Header header{.slid = Lid(raw(port_.lid()) | (to.path_bits & port_.path_mask())),
                      .dlid = to.lid,
                      .pkey = is_smp ? kDefaultPKey : port_.pkey(to.pkey_index),
                      .sl = to.sl,
                      .has_grh = to.grh.has_value(),
                      .source_qp = registration_.qp,
                      .destination_qp = to.qp,
                      .qkey = is_smp ? QKey{} : mad::kGsiQkey,  // Linux ignores the user's.
                      .grh = to.grh.value_or(GlobalRoute{})};
  return fabric_.send(port_, {.header = header, .payload = std::move(mad)});
}

void MadAgent::send_window(Sends::iterator send) {
  std::vector<Bytes> segments = send->segments->take_sendable();
  if (segments.empty()) return;
  for (Bytes& segment : segments) transmit(send->to, std::move(segment));
  wait(send, send->timeout == 0s ? kAckWait : std::min(send->timeout, kAckWait));
}

void MadAgent::wait(Sends::iterator send, Duration time) {
  send->timer.start(time, [this, send] { retry_or_give_up(send); });
}

void MadAgent::retry_or_give_up(Sends::iterator send) {
  if (send->retries_left == 0 || (send->segments && send->segments->done())) {
    send->on_timeout(ByteView(send->mad).first(mad::kHeaderSize));
    finish(send);
    return;
  }
  --send->retries_left;
  if (send->segments) {
    send->segments->rewind();
    send_window(send);
  } else {
    transmit(send->to, send->mad);
    wait(send, send->timeout);
  }
}

void MadAgent::complete(const Address& from, Bytes mad) {
  if (mad::is_response(mad)) {
    const auto send = find_send(from, mad);
    if (send != sends_.end())
      finish(send);
    else if (kernel_rmpp() || !rmpp::is_active(mad))
      return;  // late or unasked for; only the segments of user-space RMPP pass unmatched
  }
  receive_(from, std::move(mad));
}

void MadAgent::receive_rmpp(const Address& from, ByteView mad) {
  const rmpp::Status fault = rmpp::check(mad);
  if (fault != rmpp::kNormal) transmit(from, rmpp::make_abort(mad, fault));
  const auto type = get(mad, rmpp::kType);
  if (type == rmpp::kData) {
    if (fault == rmpp::kNormal) receive_segment(from, mad);
    return;
  }
  const auto send = find_send(from, mad);
  if (send == sends_.end() || !send->segments || send->segments->done()) return;
  if (type == rmpp::kAck && fault == rmpp::kNormal)
    receive_ack(send, from, mad);
  else
    sends_.erase(send);  // user space hears of timeouts only, not of aborts
}

void MadAgent::receive_ack(Sends::iterator send, const Address& from, ByteView ack) {
  using Ack = rmpp::Sender::Ack;
  const Ack kind = send->segments->on_ack(ack);
  if (kind == Ack::kStale) return;
  if (kind == Ack::kBeyondWindow) {
    transmit(from, rmpp::make_abort(ack, rmpp::kSegmentTooBig));
    sends_.erase(send);
    return;
  }
  if (kind == Ack::kProgress) send->retries_left = send->retries;
  if (!send->segments->done())
    send_window(send);
  else if (send->timeout == 0s)
    sends_.erase(send);
  else
    wait(send, send->timeout);
}

void MadAgent::receive_segment(const Address& from, ByteView segment) {
  const TransferKey key{get(segment, mad::kTid), get(segment, {0, 32}), from.lid, from.qp};
  auto found = reassemblies_.find(key);
  if (found == reassemblies_.end()) {
    if (!get(segment, rmpp::kFirst)) return;
    found = reassemblies_.try_emplace(key, scheduler_).first;
    found->second.expiry.start(
        kTransferLimit,
        [this, found, from, abort = rmpp::make_abort(segment, rmpp::kTotalTimeTooLong)] {
          transmit(from, abort);
          reassemblies_.erase(found);
        });
  }
  rmpp::Receiver::Step step = found->second.receiver.on_data(segment);
  if (step.ack) transmit(from, std::move(*step.ack));
  if (!step.message) return;
  found->second.expiry.start(kLinger, [this, found] { reassemblies_.erase(found); });
  complete(from, std::move(*step.message));
}

}  // namespace ibpmd::sim
