#include "control/notifier.hpp"

#include <rte_alarm.h>
#include <rte_interrupts.h>

#include <array>
#include <mutex>
#include <optional>

#include "patience.hpp"

namespace ibpmd::driver {
namespace {

// Static, because a callback that closes the port returns into the loop that called it.
class EventQueue {
 public:
  void push(rte_eth_event_type event) {
    const std::lock_guard lock{mutex_};
    if (end_ - first_ == events_.size()) ++first_;  // A callback has been stuck for that long.
    events_[end_++ % events_.size()] = event;
  }

  // True if there is something to deliver, and nobody on the way to do it.
  bool release() {
    const std::lock_guard lock{mutex_};
    released_ = end_;
    return first_ != end_ && !std::exchange(scheduled_, true);
  }

  std::optional<rte_eth_event_type> pop() {
    const std::lock_guard lock{mutex_};
    scheduled_ = delivering_ = first_ < released_;
    return scheduled_ ? std::optional{events_[first_++ % events_.size()]} : std::nullopt;
  }

  void unschedule() {
    const std::lock_guard lock{mutex_};
    scheduled_ = false;
  }

  // True if an alarm is set for them, and has not gone off yet.
  bool drop_events() {
    const std::lock_guard lock{mutex_};
    first_ = end_;
    return !delivering_ && std::exchange(scheduled_, false);
  }

  bool is_delivering() {
    const std::lock_guard lock{mutex_};
    return delivering_;
  }

 private:
  std::mutex mutex_;
  std::array<rte_eth_event_type, 256> events_{};
  std::size_t first_ = 0;
  std::size_t released_ = 0;
  std::size_t end_ = 0;
  bool scheduled_ = false;
  bool delivering_ = false;
};

constinit std::array<EventQueue, RTE_MAX_ETHPORTS> event_queues;

void deliver_events(void* argument) {
  auto& queue = *static_cast<EventQueue*>(argument);
  while (const auto event = queue.pop()) {
    rte_eth_dev_callback_process(&rte_eth_devices[&queue - event_queues.data()], *event, nullptr);
  }
}

}  // namespace

void raise_event(std::uint16_t port_id, rte_eth_event_type event) noexcept {
  event_queues[port_id].push(event);
}

void release_events(std::uint16_t port_id) noexcept {
  EventQueue& queue = event_queues[port_id];
  // Without an alarm they wait for the next call.
  if (queue.release() && rte_eal_alarm_set(1, deliver_events, &queue) != 0) queue.unschedule();
}

bool cancel_events(std::uint16_t port_id) noexcept {
  EventQueue& queue = event_queues[port_id];
  // Only then, because it spins for as long as the alarm's callback runs.
  if (queue.drop_events()) rte_eal_alarm_cancel(deliver_events, &queue);
  return rte_thread_is_intr() != 0 ||
         wait_until(std::chrono::seconds{1}, [&] { return !queue.is_delivering(); });
}

}  // namespace ibpmd::driver
