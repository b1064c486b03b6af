// Whose turn it is to send. Each destination has its own queue and budget.
#pragma once

#include <deque>
#include <set>
#include <unordered_map>

#include "context.hpp"
#include "ibpmd/base/timers.hpp"

namespace ibpmd::mad {

enum class Destination : std::uint64_t { kSa = 0 };

[[nodiscard]] Destination destination_of(const Request& request) noexcept;

class Scheduler {
 public:
  explicit Scheduler(const Limits& limits);

  [[nodiscard]] bool has_room(Destination destination) const;
  void add(Destination destination, RequestId id);
  // Whether it was waiting or in flight.
  void remove(Destination destination, RequestId id);

  // The next request that may be sent. It is in flight from then until it is removed.
  [[nodiscard]] std::optional<RequestId> next(Instant now);
  [[nodiscard]] Instant next_deadline() const noexcept;

 private:
  struct Lane {
    std::set<RequestId> waiting;  // IDs grow, so the first is the oldest.
    unsigned in_flight = 0;
    bool has_turn = false;
  };

  [[nodiscard]] bool is_ready(Destination destination, const Lane& lane) const noexcept;
  void update(Destination destination, Lane& lane);
  [[nodiscard]] static RequestId start(Lane& lane);
  [[nodiscard]] Instant sa_opens_at() const noexcept;

  const Limits& limits_;
  std::unordered_map<Destination, Lane> lanes_;
  std::deque<Destination> turns_;  // Round robin over the nodes.
  Timers<RequestId> recent_;       // Those that count towards Limits::in_flight.
  Lane sa_;                        // Outside the round robin, so that no sweep delays a join.
  Duration sa_gap_;
  Instant sa_paid_until_;
};

}  // namespace ibpmd::mad
