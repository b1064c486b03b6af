#include "ibpmd/sim/kernel/rmpp.hpp"

#include <algorithm>

namespace ibpmd::sim::rmpp {
namespace {

constexpr uint32_t kWindow = 64;  // an eighth of Linux's default receive queue

size_t header_size_of(ByteView mad) {
  return mad::rmpp_data_offset(get<unsigned>(mad, mad::kClass));
}

// A full-size packet with the MAD and class headers of `model` and a fresh RMPP header.
Bytes start_packet(ByteView model, Type type) {
  Bytes packet(mad::kSize);
  std::ranges::copy(model.first(header_size_of(model)), packet.begin());
  std::fill(packet.begin() + mad::kHeaderSize, packet.begin() + kHeaderEnd, 0);
  put(packet, kVersion, 1);
  put(packet, kType, type);
  put(packet, kActive, 1);
  return packet;
}

Bytes start_answer(ByteView received, Type type) {
  Bytes packet = start_packet(received, type);
  put(packet, mad::kMethod, get(received, mad::kMethod) ^ mad::kResponseBit);
  return packet;
}

}  // namespace

Bytes make_ack(ByteView received, uint32_t segment, uint32_t window_last) {
  Bytes ack = start_answer(received, kAck);
  put(ack, kSegment, segment);
  put(ack, kWindowLast, window_last);
  return ack;
}

Bytes make_abort(ByteView received, Status status) {
  Bytes abort = start_answer(received, kAbort);
  put(abort, kStatus, status);
  return abort;
}

Status check(ByteView received) {
  if (get(received, kVersion) != 1) return kUnsupportedVersion;
  const auto type = get(received, kType);
  if (type == kStop || type == kAbort) return kNormal;
  if (type != kData && type != kAck) return kBadType;
  if (get(received, kStatus) != kNormal) return kIllegalStatus;
  const auto segment = get(received, kSegment);
  if (type == kAck) return get(received, kWindowLast) < segment ? kWindowTooSmall : kNormal;
  return (segment == 1) == get<bool>(received, kFirst) ? kNormal : kBadFirstSegment;
}

Sender::Sender(Bytes message)
    : message_(std::move(message)), header_size_(header_size_of(message_)) {
  message_.resize(std::max(message_.size(), header_size_));
  const size_t room = mad::kSize - header_size_;
  count_ = static_cast<uint32_t>(
      std::max<size_t>(1, (message_.size() - header_size_ + room - 1) / room));
}

std::vector<Bytes> Sender::take_sendable() {
  std::vector<Bytes> segments;
  while (sent_ < std::min(window_last_, count_)) segments.push_back(segment(++sent_));
  return segments;
}

Sender::Ack Sender::on_ack(ByteView ack) {
  const auto number = get<uint32_t>(ack, kSegment);
  const auto window_last = get<uint32_t>(ack, kWindowLast);
  if (number > std::min(window_last_, count_)) return Ack::kBeyondWindow;
  if (number < acknowledged_ || window_last < window_last_) return Ack::kStale;
  const bool progress = number > acknowledged_;
  acknowledged_ = number;
  window_last_ = window_last;
  return progress ? Ack::kProgress : Ack::kRepeated;
}

Bytes Sender::segment(uint32_t number) const {
  const size_t room = mad::kSize - header_size_;
  const ByteView rest = ByteView(message_).subspan(header_size_ + (number - 1) * room);
  Bytes packet = start_packet(message_, kData);
  std::ranges::copy(rest.first(std::min(rest.size(), room)), packet.data() + header_size_);
  put(packet, kSegment, number);
  put(packet, kFirst, number == 1);
  put(packet, kLast, number == count_);
  // The first and the last segment give the payload still to come, counting each repeat of the
  // class header.
  if (number == 1 || number == count_)
    put(packet, kPayloadLength, rest.size() + (count_ - number + 1) * (header_size_ - kHeaderEnd));
  return packet;
}

Receiver::Step Receiver::on_data(ByteView segment) {
  const auto number = get<uint32_t>(segment, kSegment);
  if (number > window_last_) return {};
  if (done_ || number <= acknowledged_) {
    acknowledged_ = in_order_;
    return {make_ack(segment, in_order_, window_last_), std::nullopt};
  }
  if (number > in_order_) early_.try_emplace(number, segment.begin(), segment.end());
  while (!done_ && early_.contains(in_order_ + 1)) absorb(early_.extract(in_order_ + 1).mapped());

  if (!done_ && in_order_ < window_last_) return {};
  if (!done_) window_last_ += kWindow;
  acknowledged_ = in_order_;
  return {make_ack(segment, in_order_, window_last_),
          done_ ? std::optional(std::move(message_)) : std::nullopt};
}

void Receiver::absorb(ByteView segment) {
  const size_t header_size = header_size_of(segment);
  done_ = get(segment, kLast);
  const size_t end =
      done_ ? std::clamp(kHeaderEnd + get(segment, kPayloadLength), header_size, mad::kSize)
            : mad::kSize;
  append(message_, segment.first(end).subspan(++in_order_ == 1 ? 0 : header_size));
}

}  // namespace ibpmd::sim::rmpp
