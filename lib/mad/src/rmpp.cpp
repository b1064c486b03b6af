#include "rmpp.hpp"

#include <algorithm>

namespace ibpmd::mad::rmpp {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kVersionAt = 24;
constexpr std::size_t kTypeAt = 25;
constexpr std::size_t kFlagsAt = 26;
constexpr std::size_t kCodeAt = 27;
constexpr std::size_t kSegmentAt = 28;
constexpr std::size_t kLengthAt = 32;
constexpr std::uint8_t kActive = 1;
constexpr std::uint8_t kFirst = 2;
constexpr std::uint8_t kLast = 4;
constexpr std::uint8_t kNoResponseTime = 0x1f << 3;
constexpr std::size_t kSegmentSize = kMadSize - kRmppHeaderEnd;

constexpr Duration kFirstProd = 100ms;
constexpr Duration kLongestProd = 1s;
// Linux resends after 2 s, and OpenSM lets it do so three times.
constexpr Duration kLongestSilence = 10s;

// RMPP's lengths count the class's header, which each segment repeats.
std::size_t repeated_size(const Mad& mad) noexcept {
  return payload_offset(mad.mgmt_class()) - kRmppHeaderEnd;
}

Mad with_header(Mad mad, const Header& header, ByteView payload = {}) noexcept {
  mad.bytes[kVersionAt] = 1;
  mad.bytes[kTypeAt] = raw(header.type);
  mad.bytes[kFlagsAt] =
      kNoResponseTime | kActive | (header.first ? kFirst : 0) | (header.last ? kLast : 0);
  mad.bytes[kCodeAt] = raw(header.code);
  mad.set<std::uint32_t, kSegmentAt>(header.segment);
  mad.set<std::uint32_t, kLengthAt>(header.length);
  mad.set_payload(payload);
  return mad;
}

Mad turned_round(Mad mad) noexcept {
  mad.set_method(mad.method() ^ kResponseBit);
  return mad;
}

}  // namespace

bool is_active(const Mad& mad) noexcept {
  return has_rmpp(mad.mgmt_class()) && (mad.bytes[kFlagsAt] & kActive) != 0;
}

Header header_of(const Mad& mad) noexcept {
  return {.type = Type{mad.bytes[kTypeAt]},
          .first = (mad.bytes[kFlagsAt] & kFirst) != 0,
          .last = (mad.bytes[kFlagsAt] & kLast) != 0,
          .code = Code{mad.bytes[kCodeAt]},
          .segment = mad.get<std::uint32_t, kSegmentAt>(),
          .length = mad.get<std::uint32_t, kLengthAt>()};
}

Code check(const Mad& mad) noexcept {
  const Header header = header_of(mad);
  if (mad.bytes[kVersionAt] != 1) return Code::kBadVersion;
  if (header.type == Type::kStop || header.type == Type::kAbort) return Code::kNormal;
  if (header.type != Type::kData && header.type != Type::kAck) return Code::kBadType;
  if (header.code != Code::kNormal) return Code::kBadStatus;
  if (header.type == Type::kAck) {
    return header.length < header.segment ? Code::kWindowTooSmall : Code::kNormal;
  }
  if (header.segment == 0 || header.first != (header.segment == 1)) return Code::kBadFirstSegment;
  if (header.last && (header.length < repeated_size(mad) || header.length > kSegmentSize)) {
    return Code::kBadLength;
  }
  return Code::kNormal;
}

Mad ack_for(const Mad& data, std::uint32_t segment, std::uint32_t window_end) {
  return with_header(turned_round(data),
                     {.type = Type::kAck, .segment = segment, .length = window_end});
}

Mad refusal_for(const Mad& data, Code code) {
  const Type type = code == Code::kNoResources ? Type::kStop : Type::kAbort;
  return with_header(turned_round(data), {.type = type, .code = code});
}

Patience::Patience(Instant now) noexcept
    : prod_at_{now + kFirstProd}, give_up_at_{now + kLongestSilence} {}

bool Patience::should_prod(Instant now) noexcept {
  if (now < prod_at_) return false;
  prod_at_ = now + backoff(kFirstProd, kLongestProd, ++prods_);
  return true;
}

Sender::Sender(Context& context, const Address& to, const Mad& headers, ByteView payload,
               Duration answer_within)
    : context_{context},
      to_{to},
      headers_{headers},
      payload_{payload},
      answer_within_{answer_within},
      count_{static_cast<std::uint32_t>(
          (std::max<std::size_t>(payload.size(), 1) - 1) / payload_room(headers.mgmt_class()) + 1)},
      patience_{context.now} {}

int Sender::start() { return send_window(); }

Progress Sender::on_ack(const Header& ack) {
  if (ack.segment > std::min(count_, window_end_)) return fail(Code::kSegmentTooBig);
  if (ack.segment < acknowledged_ || ack.length < window_end_) {
    context_.count(Count::kDuplicate);
    return {};
  }
  if (ack.segment > acknowledged_) patience_ = Patience{context_.now};
  acknowledged_ = ack.segment;
  sent_ = std::max(sent_, acknowledged_);
  window_end_ = ack.length;
  if (acknowledged_ < count_) {
    send_window();
    return {};
  }
  invite_answer();
  return {.done = true};
}

Progress Sender::on_timer() {
  if (patience_.exhausted(context_.now)) return fail(Code::kTooManyRetries);
  if (patience_.should_prod(context_.now)) {
    context_.count(Count::kRmppResent);
    sent_ = acknowledged_;
    send_window();
  }
  return {};
}

Mad Sender::abort(Code code) const {
  return with_header(headers_, {.type = Type::kAbort, .code = code});
}

// The kernel passes on an answer without RMPP only while a send waits for it, and each ACK ends
// one such wait. So the last few segments wait, which is more than there can be ACKs. Two
// segments get two ACKs, and need one wait more. That goes before the last segment, because the
// answer can be here before our next send.
int Sender::send_window() {
  constexpr std::uint32_t kWaitingSegments = 8;
  const std::uint32_t end = std::min({count_, window_end_, acknowledged_ + kWindow});
  while (sent_ < end) {
    const bool waits = count_ - ++sent_ < kWaitingSegments;
    if (sent_ == count_ && count_ <= 2) invite_answer();
    const int error = context_.send(to_, segment(sent_), waits ? answer_within_ : Duration::zero());
    if (error != 0) return error;
  }
  return 0;
}

// The ACK of segment 0, with which the sender of a request becomes the receiver of its answer.
void Sender::invite_answer() {
  if (answer_within_ == Duration::zero()) return;
  context_.send(to_, with_header(headers_, {.type = Type::kAck, .length = 1}), answer_within_);
}

Progress Sender::fail(Code code) {
  context_.count(Count::kRmppAborted);
  context_.send(to_, abort(code));
  return {.failure = code};
}

Mad Sender::segment(std::uint32_t number) const {
  const ByteView rest = payload_.subspan((number - 1) * payload_room(headers_.mgmt_class()));
  Header header{.first = number == 1, .last = number == count_, .segment = number};
  if (header.first || header.last) {
    header.length =
        static_cast<std::uint32_t>(rest.size() + (count_ - number + 1) * repeated_size(headers_));
  }
  return with_header(headers_, header, rest);
}

Receiver::Receiver(Context& context, const Address& from, const Mad& first)
    : context_{context}, from_{from}, first_{first}, patience_{context.now} {}

Progress Receiver::on_data(const Mad& data) {
  const std::uint32_t number = header_of(data).segment;
  if (number > window_end_) {
    context_.count(Count::kMalformed);
    return {};
  }
  if (done_ || number <= in_order_ || early_.contains(number)) {
    context_.count(Count::kDuplicate);
    // The sender has missed an ACK. It repeats a whole window, and one ACK will do for that.
    if (std::exchange(repeated_at_, context_.now) != context_.now) acknowledge();
    return {};
  }
  if (!reserve(kMadSize)) return fail(Code::kNoResources);
  early_.emplace(number, data);
  while (!done_ && early_.contains(in_order_ + 1)) {
    const Code code = absorb(early_.extract(++in_order_).mapped());
    if (code != Code::kNormal) return fail(code);
    patience_ = Patience{context_.now};
  }
  // Half way, so that the sender need not stop and wait.
  if (done_ || acknowledged_ == 0 || in_order_ - acknowledged_ >= kWindow / 2) acknowledge();
  return {.done = done_};
}

Progress Receiver::on_timer() {
  if (patience_.exhausted(context_.now)) return fail(Code::kTooSlow);
  if (patience_.should_prod(context_.now)) acknowledge();
  return {};
}

Bytes Receiver::take_payload() noexcept {
  early_.clear();
  context_.reassembly_bytes -= std::exchange(reserved_, 0);
  return std::move(payload_);
}

Code Receiver::absorb(const Mad& data) {
  const Header header = header_of(data);
  const std::size_t repeated = repeated_size(first_);
  const std::size_t size = (header.last ? header.length : kSegmentSize) - repeated;
  const std::size_t announced = header_of(first_).length;  // 0 if the sender does not know.
  const std::size_t so_far = payload_.size() + size + in_order_ * repeated;
  if (announced != 0 && (header.last ? so_far != announced : so_far >= announced)) {
    return Code::kBadLength;
  }
  const std::size_t announced_segments = (announced + kSegmentSize - 1) / kSegmentSize;
  const std::size_t announced_size = announced - std::min(announced, announced_segments * repeated);
  if (std::max(announced_size, payload_.size() + size) > context_.limits.max_message_size) {
    return Code::kNoResources;
  }
  const ByteView part = data.payload().first(size);
  payload_.insert(payload_.end(), part.begin(), part.end());
  done_ = header.last;
  return Code::kNormal;
}

bool Receiver::reserve(std::size_t size) noexcept {
  if (context_.reassembly_bytes + size > context_.limits.max_reassembly_bytes) return false;
  context_.reassembly_bytes += size;
  reserved_ += size;
  return true;
}

void Receiver::acknowledge() {
  acknowledged_ = in_order_;
  window_end_ = in_order_ + kWindow;
  context_.send(from_, ack_for(first_, in_order_, window_end_));
}

Progress Receiver::fail(Code code) {
  context_.count(Count::kRmppAborted);
  context_.send(from_, refusal_for(first_, code));
  return {.failure = code};
}

}  // namespace ibpmd::mad::rmpp
