// What waits for one destination: send queues, and the ARP, ND, DHCP and reports that the service
// sends itself. All backlogs share one allowance of memory.
#pragma once

#include <list>

#include "ibpmd/ipoib/control/context.hpp"

namespace ibpmd::ipoib {

class Backlog {
 public:
  static constexpr std::size_t kMaxPackets = 1024;
  static constexpr std::size_t kMaxBytes = 4 << 20;
  static constexpr std::size_t kMaxWaiters = 1 << 17;
  static constexpr Duration kLongestWait = 8s;

  // Destinations that may not exist get only half of the allowance, so that a flood of them leaves
  // room for those that do.
  void push(Context& context, const Datagram& datagram, bool exists) {
    const std::size_t cost = datagram.waiter ? 0 : cost_of(datagram.payload);
    const unsigned share = exists ? 1 : 2;
    const bool full = datagram.waiter ? context.waiters >= kMaxWaiters / share
                                      : waiting_.size() >= kMaxPackets ||
                                            context.backlog_bytes + cost > kMaxBytes / share;
    if (full) return context.drop(datagram, Drop::backlog_full);
    waiting_.push_back({Bytes(datagram.payload.begin(), datagram.payload.end()),
                        context.ran + kLongestWait, datagram.type, datagram.own, datagram.waiter});
    context.backlog_bytes += cost;
    context.waiters += datagram.waiter ? 1 : 0;
  }

  // Returns whether all have gone.
  bool flush(Context& context, Route route, std::uint32_t limit) {
    while (!empty() && context.transmit(waiting_.front().datagram(), route, limit)) pop(context);
    return empty();
  }

  // Drops those whose time is up at `when`; by default, all.
  void drop(Context& context, Drop reason, Duration when = Duration::max()) {
    while (!empty() && waiting_.front().deadline <= when) {
      context.drop(waiting_.front().datagram(), reason);
      pop(context);
    }
  }

  [[nodiscard]] bool empty() const noexcept { return waiting_.empty(); }
  [[nodiscard]] std::size_t size() const noexcept { return waiting_.size(); }

 private:
  struct Waiting {
    Bytes payload;
    Duration deadline;  // By Context::ran.
    EtherType type;
    bool own;
    std::optional<Waiter> waiter;

    [[nodiscard]] Datagram datagram() const noexcept { return {type, payload, own, waiter}; }
  };

  [[nodiscard]] static std::size_t cost_of(ByteView payload) noexcept {
    return payload.size() + 2 * sizeof(Waiting);
  }

  void pop(Context& context) {
    if (waiting_.front().waiter) {
      --context.waiters;
    } else {
      context.backlog_bytes -= cost_of(waiting_.front().payload);
    }
    waiting_.pop_front();
  }

  std::list<Waiting> waiting_;
};

}  // namespace ibpmd::ipoib
