// The two ends of a reliable multi-packet transfer, with Linux's choices. No timers and no I/O.
#pragma once

#include <map>

#include "ibpmd/sim/common/mad.hpp"

namespace ibpmd::sim::rmpp {

// An ACK or ABORT that answers `received`.
Bytes make_ack(ByteView received, uint32_t segment, uint32_t window_last);
Bytes make_abort(ByteView received, Status status);

// What is wrong with an active RMPP packet, judged without the state of its transfer.
Status check(ByteView received);

class Sender {
 public:
  enum class Ack { kStale, kRepeated, kProgress, kBeyondWindow };

  explicit Sender(Bytes message);

  // The segments that the window allows and that have not been sent.
  std::vector<Bytes> take_sendable();
  Ack on_ack(ByteView ack);
  void rewind() { sent_ = acknowledged_; }
  bool done() const { return acknowledged_ == count_; }

 private:
  Bytes segment(uint32_t number) const;

  Bytes message_;
  size_t header_size_;
  uint32_t count_;
  uint32_t sent_ = 0;
  uint32_t acknowledged_ = 0;
  uint32_t window_last_ = 1;
};

class Receiver {
 public:
  struct Step {
    std::optional<Bytes> ack;
    std::optional<Bytes> message;
  };

  Step on_data(ByteView segment);
  bool done() const { return done_; }

 private:
  void absorb(ByteView segment);

  Bytes message_;
  std::map<uint32_t, Bytes> early_;
  uint32_t in_order_ = 0;
  uint32_t acknowledged_ = 0;
  uint32_t window_last_ = 1;
  bool done_ = false;
};

}  // namespace ibpmd::sim::rmpp
