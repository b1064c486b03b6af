// The events of a context or a completion channel, and a descriptor to poll for them.
#pragma once

#include <rdma/ib_user_verbs.h>

#include <deque>

#include "ibpmd/sim/common/system.hpp"

namespace ibpmd::sim {

class EventQueue {
 public:
  enum class Kind { kAsync, kCompletion };

  explicit EventQueue(Kind kind) : kind_(kind) {}

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] Fd descriptor_for_user() const { return duplicate(pipe_.near); }

  // `read_count` goes up when the event is read; a destroy call waits for as many acknowledgements.
  void push(uint64_t element, uint32_t type, uint32_t* read_count = nullptr);
  void take_back(const uint32_t* read_count);

  // Returns 0 if there is no event yet.
  size_t read(ByteSpan buffer);
  // The device has gone: after the last event come POLLERR and EIO.
  void shut();

 private:
  struct Event {
    ib_uverbs_async_event_desc description;
    uint32_t* read_count;
  };

  void update_readiness();

  Kind kind_;
  DevicePipe pipe_;
  std::deque<Event> events_;
  bool readable_ = false;
  bool shut_ = false;
};

}  // namespace ibpmd::sim
