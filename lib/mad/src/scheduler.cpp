#include "scheduler.hpp"

#include <algorithm>

namespace ibpmd::mad {

Destination destination_of(const Request& request) noexcept {
  if (!request.to) return Destination::kSa;
  if (request.mgmt_class != Class::kDirectedSmp) return Destination{raw(request.to->lid)};
  // FNV-1a. Two routes that collide only share a budget.
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::uint8_t port : request.route) hash = (hash ^ port) * 0x100000001b3;
  return Destination{hash | std::uint64_t{1} << 63};
}

Scheduler::Scheduler(const Limits& limits)
    : limits_{limits},
      sa_gap_{limits.sa_requests_per_second == 0
                  ? Duration::zero()
                  : Duration{std::chrono::seconds{1}} / limits.sa_requests_per_second} {}

bool Scheduler::has_room(Destination destination) const {
  const auto found = lanes_.find(destination);
  if (destination != Destination::kSa && found == lanes_.end()) return true;
  const Lane& lane = destination == Destination::kSa ? sa_ : found->second;
  return lane.waiting.size() + lane.in_flight < limits_.max_requests_per_destination;
}

void Scheduler::add(Destination destination, RequestId id) {
  Lane& lane = destination == Destination::kSa ? sa_ : lanes_[destination];
  lane.waiting.insert(id);
  update(destination, lane);
}

void Scheduler::remove(Destination destination, RequestId id) {
  Lane& lane = destination == Destination::kSa ? sa_ : lanes_.at(destination);
  if (lane.waiting.erase(id) == 0) --lane.in_flight;
  recent_.cancel(id);
  update(destination, lane);
}

std::optional<RequestId> Scheduler::next(Instant now) {
  constexpr Duration kRecent = std::chrono::milliseconds{20};
  if (is_ready(Destination::kSa, sa_) && now >= sa_opens_at()) {
    sa_paid_until_ = std::max(sa_paid_until_, now) + sa_gap_;
    return start(sa_);
  }
  while (recent_.take_expired(now)) {
  }
  while (!turns_.empty() && recent_.size() < std::max(limits_.in_flight, 1U)) {
    const Destination destination = turns_.front();
    turns_.pop_front();
    Lane& lane = lanes_.at(destination);
    lane.has_turn = false;
    const auto id = is_ready(destination, lane) ? std::optional{start(lane)} : std::nullopt;
    update(destination, lane);
    if (!id) continue;
    recent_.set(*id, now + kRecent);
    return id;
  }
  return std::nullopt;
}

Instant Scheduler::next_deadline() const noexcept {
  const Instant for_sa = is_ready(Destination::kSa, sa_) ? sa_opens_at() : kNever;
  if (turns_.empty()) return for_sa;
  const bool full = recent_.size() >= std::max(limits_.in_flight, 1U);
  return full ? std::min(for_sa, recent_.next_deadline()) : Instant{};
}

bool Scheduler::is_ready(Destination destination, const Lane& lane) const noexcept {
  const unsigned budget =
      destination == Destination::kSa ? limits_.in_flight_to_sa : limits_.in_flight_per_destination;
  return !lane.waiting.empty() && lane.in_flight < std::max(budget, 1U);
}

// Gives the lane a turn if it can use one, and forgets it when it is empty.
void Scheduler::update(Destination destination, Lane& lane) {
  if (destination == Destination::kSa || lane.has_turn) return;
  if (is_ready(destination, lane)) {
    lane.has_turn = true;
    turns_.push_back(destination);
  } else if (lane.waiting.empty() && lane.in_flight == 0) {
    lanes_.erase(destination);
  }
}

RequestId Scheduler::start(Lane& lane) {
  ++lane.in_flight;
  return lane.waiting.extract(lane.waiting.begin()).value();
}

// A token bucket as deep as the SA's budget.
Instant Scheduler::sa_opens_at() const noexcept {
  const Duration burst = sa_gap_ * (std::max(limits_.in_flight_to_sa, 1U) - 1);
  return std::max(sa_paid_until_ - burst, Instant{});
}

}  // namespace ibpmd::mad
