// Writes completions into the host's ring, and raises the queue's events.
#pragma once

#include "ibpmd/sim/adapter/event_queue.hpp"
#include "ibpmd/sim/adapter/memory.hpp"
#include "ibpmd/sim/adapter/provider.hpp"

namespace ibpmd::sim {

class CompletionQueue {
 public:
  struct Setup {
    CqLayout layout;
    uint64_t user_handle;
    bool ignore_overrun;
    bool enforce_memlock;
    std::shared_ptr<EventQueue> async_events;
    std::shared_ptr<EventQueue> channel;  // May be null.
  };

  CompletionQueue(Setup setup, Tallies& tallies);
  ~CompletionQueue();

  void push(const Completion& completion);
  // Raises a completion event if the host asked for one and a completion is there for it.
  void notify();

  void overrun();
  void note_unmapped(ByteView memory);
  [[nodiscard]] bool broken() const { return broken_; }
  [[nodiscard]] ib_uverbs_destroy_cq_resp events_read() const { return events_read_; }

 private:
  Setup setup_;
  Tallies& tallies_;
  Holding holding_;
  uint32_t entries_;
  uint32_t produced_ = 0;
  uint32_t consumed_ = 0;  // As last read.
  uint32_t produced_at_last_urgent_ = 0;
  uint32_t arm_request_;
  bool broken_ = false;
  ib_uverbs_destroy_cq_resp events_read_{};
};

}  // namespace ibpmd::sim
