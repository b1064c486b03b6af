#include "ibpmd/sim/adapter/completion_queue.hpp"

#include <infiniband/verbs.h>

namespace ibpmd::sim {
namespace {

constexpr int kConsumerRecord = 0, kArmRecord = 1;
constexpr uint32_t kIndexMask = 0xffffff, kSolicitedOnly = 1 << 24;

// On mlx5 the first request to arm is all zeros, like the fresh record, and all CQs share one
// doorbell. So the device leaves this mark in the record, which the host writes but never reads.
constexpr uint32_t kNotArmed = 0xffffffff;

}  // namespace

CompletionQueue::CompletionQueue(Setup setup, Tallies& tallies)
    : setup_(std::move(setup)),
      tallies_(tallies),
      holding_(tallies, Tally::cqs),
      entries_(setup_.layout.ring.size() / setup_.layout.entry_size),
      arm_request_(kNotArmed) {
  holding_.pin(setup_.layout.ring, setup_.enforce_memlock);
  if (setup_.channel) setup_.layout.doorbell_record[kArmRecord] = kNotArmed;
}

CompletionQueue::~CompletionQueue() {
  setup_.async_events->take_back(&events_read_.async_events_reported);
  if (setup_.channel) setup_.channel->take_back(&events_read_.comp_events_reported);
}

void CompletionQueue::push(const Completion& completion) {
  if (broken_) return;
  const CqLayout& layout = setup_.layout;
  const auto is_full = [this] { return ((produced_ - consumed_) & kIndexMask) >= entries_; };
  if (is_full()) consumed_ = read_doorbell_record(layout.doorbell_record[kConsumerRecord]);
  if (is_full() && !setup_.ignore_overrun) {
    report_violation(tallies_, "a CQ of %u entries has overrun", entries_);
    return overrun();
  }
  const size_t end = size_t{(produced_ & (entries_ - 1)) + 1} * layout.entry_size;
  layout.write(layout.ring.data() + end, completion, (produced_ & entries_) != 0);
  ++produced_;
  if (completion.syndrome != Syndrome::kNone || (completion.header && completion.header->solicited))
    produced_at_last_urgent_ = produced_;
}

void CompletionQueue::notify() {
  if (!setup_.channel || broken_) return;
  const uint32_t record =
      std::atomic_ref(setup_.layout.doorbell_record[kArmRecord]).exchange(kNotArmed);
  if (record != kNotArmed) arm_request_ = big_endian(record);
  if (arm_request_ == kNotArmed) return;

  // The request holds the host's consumer index, so a completion just before it counts too.
  const uint32_t unseen = (produced_ - arm_request_) & kIndexMask;
  if (unseen <= (arm_request_ & kSolicitedOnly ? produced_ - produced_at_last_urgent_ : 0)) return;
  arm_request_ = kNotArmed;
  setup_.channel->push(setup_.user_handle, 0, &events_read_.comp_events_reported);
}

void CompletionQueue::overrun() {
  if (std::exchange(broken_, true)) return;
  setup_.async_events->push(setup_.user_handle, IBV_EVENT_CQ_ERR,
                            &events_read_.async_events_reported);
}

void CompletionQueue::note_unmapped(ByteView memory) {
  broken_ |= overlap(memory, setup_.layout.ring) ||
             overlap(memory, bytes_of(*setup_.layout.doorbell_record));
}

}  // namespace ibpmd::sim
