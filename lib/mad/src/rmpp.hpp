// RMPP, which carries a message that is longer than one MAD: one sender and one receiver.
#pragma once

#include <map>

#include "context.hpp"

namespace ibpmd::mad::rmpp {

enum class Type : std::uint8_t { kData = 1, kAck, kStop, kAbort };

// kNoResources goes with a STOP, the others with an ABORT.
enum class Code : std::uint8_t {
  kNormal = 0,
  kNoResources = 1,
  kTooSlow = 118,
  kBadLength = 119,
  kBadFirstSegment = 120,
  kBadType = 121,
  kWindowTooSmall = 122,
  kSegmentTooBig = 123,
  kBadStatus = 124,
  kBadVersion = 125,
  kTooManyRetries = 126,
};

// Segments that may be unacknowledged. A quarter of the kernel's receive queue, which all share.
inline constexpr std::uint32_t kWindow = 128;

struct Header {
  Type type = Type::kData;
  bool first = false;
  bool last = false;
  Code code = Code::kNormal;
  std::uint32_t segment = 0;
  std::uint32_t length = 0;  // In an ACK, the end of the window.
};

[[nodiscard]] bool is_active(const Mad& mad) noexcept;
[[nodiscard]] Header header_of(const Mad& mad) noexcept;
// The rule that an active MAD breaks, or kNormal.
[[nodiscard]] Code check(const Mad& mad) noexcept;

// These go the other way from `data`, a segment that was received.
[[nodiscard]] Mad ack_for(const Mad& data, std::uint32_t segment, std::uint32_t window_end);
[[nodiscard]] Mad refusal_for(const Mad& data, Code code);

// When to prod a silent peer, and when to give it up.
class Patience {
 public:
  explicit Patience(Instant now) noexcept;
  [[nodiscard]] bool exhausted(Instant now) const noexcept { return now >= give_up_at_; }
  // True when it is time, and then not again for a longer while.
  [[nodiscard]] bool should_prod(Instant now) noexcept;
  [[nodiscard]] Instant next_deadline() const noexcept { return std::min(prod_at_, give_up_at_); }

 private:
  Instant prod_at_;
  Instant give_up_at_;
  unsigned prods_ = 0;
};

// Both ends tell the peer themselves when they fail.
struct Progress {
  bool done = false;
  Code failure = Code::kNormal;
};

class Sender {
 public:
  // `payload` must outlive it. `answer_within` is for a request, whose answer the kernel must
  // be kept waiting for.
  Sender(Context& context, const Address& to, const Mad& headers, ByteView payload,
         Duration answer_within = Duration::zero());

  // Sends the first segment. Returns 0 or an errno.
  int start();
  [[nodiscard]] Progress on_ack(const Header& ack);
  [[nodiscard]] Progress on_timer();
  [[nodiscard]] Instant next_deadline() const noexcept { return patience_.next_deadline(); }
  [[nodiscard]] bool heard_from_peer() const noexcept { return acknowledged_ > 0; }
  [[nodiscard]] Mad abort(Code code) const;

 private:
  int send_window();
  void invite_answer();
  Progress fail(Code code);
  [[nodiscard]] Mad segment(std::uint32_t number) const;

  Context& context_;
  Address to_;
  Mad headers_;
  ByteView payload_;
  Duration answer_within_;
  std::uint32_t count_;
  std::uint32_t sent_ = 0;
  std::uint32_t acknowledged_ = 0;
  std::uint32_t window_end_ = 1;
  Patience patience_;
};

class Receiver {
 public:
  // `first` is segment 1, which must then be given to on_data() like the others.
  Receiver(Context& context, const Address& from, const Mad& first);
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;
  ~Receiver() { context_.reassembly_bytes -= reserved_; }

  // `data` has passed check(). Reports `done` once; later segments are only acknowledged.
  [[nodiscard]] Progress on_data(const Mad& data);
  [[nodiscard]] Progress on_timer();
  [[nodiscard]] Instant next_deadline() const noexcept { return patience_.next_deadline(); }

  [[nodiscard]] const Mad& headers() const noexcept { return first_; }
  [[nodiscard]] Bytes take_payload() noexcept;

 private:
  [[nodiscard]] Code absorb(const Mad& data);
  [[nodiscard]] bool reserve(std::size_t size) noexcept;
  void acknowledge();
  Progress fail(Code code);

  Context& context_;
  Address from_;
  Mad first_;
  Bytes payload_;
  std::map<std::uint32_t, Mad> early_;  // Inside the window, and after a gap.
  std::size_t reserved_ = 0;
  std::uint32_t in_order_ = 0;
  std::uint32_t acknowledged_ = 0;
  std::uint32_t window_end_ = 1;
  bool done_ = false;
  Instant repeated_at_ = kNever;
  Patience patience_;
};

}  // namespace ibpmd::mad::rmpp
