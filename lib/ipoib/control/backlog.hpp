// Packets that wait, in order, for one destination. All backlogs share one allowance of memory.
#pragma once

#include <list>

#include "ibpmd/ipoib/control/context.hpp"

namespace ibpmd::ipoib {

class Backlog {
 public:
  static constexpr std::size_t kMaxPackets = 1024;
  static constexpr std::size_t kMaxBytes = 4 << 20;
  static constexpr Duration kLongestWait = 8s;

  // Destinations that may not exist get only half of the allowance, so that a flood of them leaves
  // room for those that do.
  void push(Context& context, const Datagram& datagram, bool exists) {
    const std::size_t cost = cost_of(datagram.payload);
    if (waiting_.size() >= kMaxPackets ||
        context.backlog_bytes + cost > (exists ? kMaxBytes : kMaxBytes / 2)) {
      if (draining_) ++overflows_;
      return context.drop(datagram, Drop::backlog_full);
    }
    context.backlog_bytes += cost;
    waiting_.push_back({Bytes(datagram.payload.begin(), datagram.payload.end()),
                        context.now + kLongestWait, datagram.type, datagram.own});
  }

  // Returns whether all have gone.
  bool flush(Context& context, Route route, std::uint32_t limit) {
    draining_ = true;
    while (!empty() && context.transmit(waiting_.front().datagram(), route, limit)) pop(context);
    return empty();
  }

  // Drops those whose time is up at `when`; by default, all.
  void drop(Context& context, Drop reason, Instant when = kNever) {
    while (!empty() && waiting_.front().deadline <= when) {
      context.drop(waiting_.front().datagram(), reason);
      pop(context);
    }
  }

  [[nodiscard]] bool empty() const noexcept { return waiting_.empty(); }
  [[nodiscard]] std::size_t size() const noexcept { return waiting_.size(); }
  // Packets come faster than the service sends them, so it would never empty. Then the route is
  // published regardless: order is worth less than all the packets that are being lost.
  [[nodiscard]] bool is_overwhelmed() const noexcept { return overflows_ > kMaxPackets; }

 private:
  struct Waiting {
    Bytes payload;
    Instant deadline;
    EtherType type;
    bool own;

    [[nodiscard]] Datagram datagram() const noexcept { return {type, payload, own}; }
  };

  [[nodiscard]] static std::size_t cost_of(ByteView payload) noexcept {
    return payload.size() + 2 * sizeof(Waiting);
  }

  void pop(Context& context) {
    context.backlog_bytes -= cost_of(waiting_.front().payload);
    waiting_.pop_front();
    if (!empty()) return;
    overflows_ = 0;
    draining_ = false;
  }

  std::list<Waiting> waiting_;
  std::size_t overflows_ = 0;
  bool draining_ = false;
};

}  // namespace ibpmd::ipoib
