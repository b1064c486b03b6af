#include "ibpmd/ipoib/control/groups.hpp"

#include "ibpmd/ib/text.hpp"

namespace ibpmd::ipoib {
namespace {

constexpr std::size_t kJoinWindow = 16;
constexpr Duration kFirstJoinRetry = 250ms;
// The SA answers a join before the switches forward for it.
constexpr Duration kSettleTime = 50ms;
// After a port event the kernel's IPoIB leaves its groups, perhaps just after we joined them.
constexpr std::array<Duration, 2> kEarlyRejoins{3s, 1s};

// A send-only membership ends without notice when the last listener leaves, so it is asked for
// again as often as these allow.
constexpr Duration kShortestSendOnlyPeriod = 2s;
constexpr Duration kPeriodForEachSendOnly = 62500us;

}  // namespace

std::optional<Drop> Groups::Group::refusal() const noexcept {
  if (membership || !failure || *failure == Failure::Kind::no_answer) return std::nullopt;
  return *failure == Failure::Kind::refused && listeners == 0 ? Drop::no_listeners : Drop::no_group;
}

Groups::Groups(Context& context)
    : context_{context}, broadcast_{find_or_add(IpAddress::ipv4(UINT32_MAX))} {
  listen(broadcast_.address);
}

Groups::Group& Groups::find_or_add(const IpAddress& address) {
  const Gid mgid = mgid_of(address, context_.config.pkey);
  const auto [at, added] = groups_.try_emplace(mgid);
  if (added) {
    at->second.mgid = mgid;
    at->second.address = address;
  }
  return at->second;
}

void Groups::listen(const IpAddress& address) {
  Group& group = find_or_add(address);
  if (group.listeners++ > 0) return;
  ++listened_;
  untried_.erase(group.mgid);
  absent_.cancel(group.mgid);
  context_.fast->set_subscribed(group.mgid, true);
  if (!group.membership) context_.fast->erase_group(group.mgid);
  abandon_request(group);
  group.failure.reset();
  group.failures = 0;
  schedule(group, 0s);
}

void Groups::unlisten(const IpAddress& address) {
  Group& group = find_or_add(address);
  if (--group.listeners > 0) return;
  --listened_;
  context_.fast->set_subscribed(group.mgid, false);
  if (group.backlog.empty()) return erase(group);
  abandon_request(group);
  give_up(group, JoinState::full);
  schedule(group, 0s);
}

void Groups::give_up(Group& group, JoinState state) {
  if ((group.states_asked & raw(state)) == 0) return;
  group.states_asked &= ~raw(state);
  group.states_held &= ~raw(state);
  if (state == JoinState::full) context_.link.stop_receiving(group.mgid);
  context_.link.leave(group.mgid, state);
}

void Groups::drop_membership(Group& group) {
  context_.fast->erase_group(group.mgid);
  flushes_due_.cancel(group.mgid);
  give_up(group, JoinState::full);
  give_up(group, JoinState::send_only);
  if (group.membership) context_.link.release(group.membership->handle);
  group.membership.reset();
  if (&group == &broadcast_) context_.link_mtu = 0;
}

void Groups::erase(Group& group) {
  abandon_request(group);
  drop_membership(group);
  group.backlog.drop(context_, Drop::no_group);
  joins_due_.cancel(group.mgid);
  untried_.erase(group.mgid);
  absent_.cancel(group.mgid);
  groups_.erase(Gid{group.mgid});
}

bool Groups::make_room_to_send() {
  if (groups_.size() - listened_ < kMaxSendOnly) return true;
  const std::optional<Gid> absent = absent_.take_expired(context_.now);
  if (absent) erase(groups_.at(*absent));
  return absent.has_value();
}

Duration Groups::send_only_period() const noexcept {
  const auto count = static_cast<Duration::rep>(groups_.size() - listened_ - absent_.size());
  return std::clamp(count * kPeriodForEachSendOnly, kShortestSendOnlyPeriod, kRejoinPeriod);
}

void Groups::send(const IpAddress& address, const Datagram& datagram) {
  const bool known = groups_.contains(mgid_of(address, context_.config.pkey));
  if (!known && !make_room_to_send()) {
    // Some of those may prove absent.
    if (datagram.waiter && !untried_.empty()) return without_room_.push(context_, datagram, false);
    context_.notice(Topic::full, Severity::warning,
                    "cannot send to {}: {} other groups are being sent to", to_string(address),
                    kMaxSendOnly);
    return context_.drop(datagram, Drop::no_group);
  }
  Group& group = find_or_add(address);
  group.used = context_.now;
  if (!known) {
    untried_.insert(group.mgid);
    schedule(group, 0s);
  }
  // The driver's own solicitations are few, and may as well wait for the next try.
  if (const auto reason = group.refusal(); reason && !datagram.own) {
    return context_.drop(datagram, *reason);
  }
  const bool ready = group.membership && context_.now >= group.settled;
  if (ready && group.backlog.empty()) {
    // Its slots may all have been taken when it was joined.
    if (datagram.waiter) flush(group);
    if (context_.transmit(datagram, context_.link.route(group.membership->handle, kMulticastQpn),
                          ip_mtu(group.membership->path.mtu))) {
      return;
    }
    flushes_due_.set(group.mgid, context_.now + Context::kCongestionPause);
  }
  group.backlog.push(context_, datagram, group.membership.has_value());
}

void Groups::recheck(const IpAddress& address) {
  const auto found = groups_.find(mgid_of(address, context_.config.pkey));
  if (found != groups_.end() && found->second.listeners == 0) on_trap(found->first);
}

void Groups::recheck_all(bool restarted) {
  Instant& next = next_recheck_[restarted ? 1 : 0];
  if (context_.now < next) return;
  next = context_.now + kFirstJoinRetry;
  const Duration gap = restarted ? 1s : send_only_period() * 2 / 3;
  for (const auto& [mgid, group] : groups_) {
    if (group.listeners > 0 || !group.membership || group.request) continue;
    joins_due_.bring_forward(mgid, std::max(context_.now, group.asked + gap));
  }
}

void Groups::flush(Group& group) {
  if (context_.now < group.settled) return flushes_due_.set(group.mgid, group.settled);
  const Route route = context_.link.route(group.membership->handle, kMulticastQpn);
  const std::uint32_t limit = ip_mtu(group.membership->path.mtu);
  context_.fast->set_group(group.mgid, route, limit);
  if (!group.backlog.flush(context_, route, limit)) {
    flushes_due_.set(group.mgid, context_.now + Context::kCongestionPause);
  }
}

void Groups::schedule(Group& group, Duration delay) {
  if (!context_.attached) return;
  if (&group == &broadcast_) {
    broadcast_due_ = context_.now + delay;
  } else {
    joins_due_.set(group.mgid, context_.now + delay);
  }
}

void Groups::abandon_request(Group& group) {
  if (group.request) --in_flight_;
  group.request.reset();
}

void Groups::rejoin_all() {
  // With the link up, this is a new SM, which every host is about to ask.
  const Duration spread = context_.is_up() ? 200ms : 0ms;
  for (auto& entry : groups_) {
    Group& group = entry.second;
    abandon_request(group);
    group.failures = group.refusals = 0;
    group.early_rejoins = kEarlyRejoins.size();
    schedule(group, context_.jitter.below(spread));
  }
}

void Groups::retry_unanswered() {
  for (auto& entry : groups_) {
    Group& group = entry.second;
    if (group.failure == Failure::Kind::no_answer && !group.request) {
      schedule(group, context_.jitter.below(100ms));
    }
  }
}

void Groups::detach() {
  without_room_.drop(context_, Drop::link_down);
  for (auto at = groups_.begin(); at != groups_.end();) {
    Group& group = (at++)->second;
    group.backlog.drop(context_, Drop::link_down);
    abandon_request(group);
    drop_membership(group);
    group.failure.reset();
    if (group.listeners == 0) erase(group);
  }
  // These may have got as far as attaching the QP.
  for (const auto& entry : requests_) {
    if (entry.second.state == JoinState::full) context_.link.stop_receiving(entry.second.mgid);
  }
  requests_.clear();
  joins_due_ = {};
  broadcast_due_ = kNever;
}

void Groups::on_trap(const Gid& mgid) {
  const auto found = groups_.find(mgid);
  if (found == groups_.end() || found->second.request) return;
  // No sooner than a first retry, so that a storm of traps is no storm of joins.
  schedule(found->second,
           std::max<Duration>(0s, found->second.asked + kFirstJoinRetry - context_.now));
}

void Groups::ask(Group& group) {
  group.asked = context_.now;
  group.states_asked |= raw(group.wanted());
  group.request = context_.new_request();
  ++in_flight_;
  requests_.emplace(*group.request, Request{group.mgid, group.wanted()});
  context_.link.join(*group.request, {group.mgid, group.wanted(),
                                      &group == &broadcast_ ? std::nullopt : broadcast()});
}

void Groups::on_join(RequestId request, const JoinResult& result) {
  const auto asked = requests_.extract(request);
  const auto found = asked ? groups_.find(asked.mapped().mgid) : groups_.end();
  if (found != groups_.end() && found->second.request == request) {
    Group& group = found->second;
    abandon_request(group);
    untried_.erase(group.mgid);
    absent_.cancel(group.mgid);
    if (!result) return on_failed(group, result.error());
    if (ip_mtu(result->path.mtu) != 0) return on_joined(group, asked.mapped().state, *result);
    on_failed(group, {Failure::Kind::refused, "the SA's record has no valid MTU"});
  }
  if (!result) return;
  context_.link.release(result->handle);
  if (!asked) return;
  // Nobody waits for this any more, but the SA and the QP have been changed all the same.
  Group unwanted;
  unwanted.mgid = asked.mapped().mgid;
  Group& group = found != groups_.end() ? found->second : unwanted;
  group.states_asked |= raw(asked.mapped().state);
  group.states_held |= raw(asked.mapped().state);
  if (&group == &unwanted || (asked.mapped().state == JoinState::full && group.listeners == 0)) {
    give_up(group, asked.mapped().state);
  }
}

void Groups::on_joined(Group& group, JoinState state, const Membership& membership) {
  const std::optional<Membership> old = std::exchange(group.membership, membership);
  const bool is_broadcast = &group == &broadcast_;
  const bool changed = !old || old->path != membership.path || old->handle != membership.handle;
  if (state == JoinState::full && (changed || (group.states_held & raw(state)) == 0)) {
    context_.notice(
        is_broadcast ? Topic::link : Topic::joined, is_broadcast ? Severity::info : Severity::debug,
        "joined {} group {}: MLID {:#x}, MTU {}, Q_Key {:#x}",
        is_broadcast ? "the broadcast" : to_string(group.address) + " as", to_string(group.mgid),
        raw(membership.path.dlid), bytes_in(membership.path.mtu), raw(membership.qkey));
  }
  group.states_held |= raw(state);
  group.failure.reset();
  group.failures = group.refusals = 0;
  if (is_broadcast) context_.link_mtu = ip_mtu(membership.path.mtu);
  if (is_broadcast && old && (changed || group.early_rejoins == kEarlyRejoins.size())) {
    context_.missed_broadcasts = true;
  }
  if (changed) {
    context_.fast->erase_group(group.mgid);
    if (!old && !is_broadcast) group.settled = context_.now + kSettleTime;
    flush(group);
  }
  if (old) context_.link.release(old->handle);
  // Never later than the period, which is a promise.
  Duration delay = group.listeners > 0 ? kRejoinPeriod : send_only_period();
  if (group.early_rejoins > 0) delay = std::min(delay, kEarlyRejoins[--group.early_rejoins]);
  schedule(group, delay - context_.jitter.below(delay / 4));
}

void Groups::on_failed(Group& group, const Failure& failure) {
  const bool is_broadcast = &group == &broadcast_;
  const bool answered = failure.kind != Failure::Kind::no_answer;
  const bool absent = failure.kind == Failure::Kind::refused && group.listeners == 0;
  if (group.failure != failure.kind && !absent && (answered || is_broadcast)) {
    context_.notice(is_broadcast ? Topic::link : Topic::join_failed, Severity::warning,
                    "cannot join {} ({}): {}{}; trying again",
                    is_broadcast ? "the broadcast group" : to_string(group.address),
                    to_string(group.mgid),
                    failure.kind == Failure::Kind::exhausted ? "out of multicast groups: " : "",
                    failure.detail);
  }
  group.failure = failure.kind;
  group.refusals = answered ? group.refusals + 1 : 0;
  // What works is kept while the SA is away, and through one refusal by an SM that has just begun.
  if (group.membership && (absent || group.refusals > 1)) {
    note_use(group);
    drop_membership(group);
  }
  if (absent) absent_.set(group.mgid, context_.now);
  if (const auto reason = group.refusal()) {
    group.backlog.drop(context_, *reason);
    context_.fast->refuse_group(group.mgid, *reason);
  }
  Duration longest = answered && !absent ? 8s : 2s;
  if (is_broadcast) longest = 1s;
  schedule(group, context_.jitter.around(backoff(kFirstJoinRetry, longest, group.failures++)));
}

void Groups::note_use(Group& group) {
  if (context_.fast->take_used(group.mgid) || !group.backlog.empty()) group.used = context_.now;
}

void Groups::tick() {
  without_room_.flush(context_, Route{}, 0);
  const bool crowded = groups_.size() - listened_ - absent_.size() > kMaxSendOnly / 2;
  for (auto at = groups_.begin(); at != groups_.end();) {
    Group& group = (at++)->second;
    group.backlog.drop(context_, group.membership ? Drop::backlog_full : Drop::no_group,
                       context_.ran);
    if (group.listeners > 0) continue;
    note_use(group);
    if (crowded && context_.now - group.used > 1s) erase(group);
  }
}

bool Groups::may_ask() const noexcept { return broadcast() && in_flight_ < kJoinWindow; }

Instant Groups::poll() {
  const Instant now = context_.now;
  if (broadcast_due_ <= now) {
    broadcast_due_ = kNever;
    ask(broadcast_);
  }
  for (unsigned left = Context::kPollBudget; left > 0 && may_ask(); --left) {
    const auto mgid = joins_due_.take_expired(now);
    if (!mgid) break;
    Group& group = groups_.at(*mgid);
    note_use(group);
    const Duration grace = group.membership ? kRejoinPeriod : 0s;
    if (group.listeners == 0 && group.used < group.asked && now - group.used > grace) {
      erase(group);
    } else {
      ask(group);
    }
  }
  for (unsigned left = Context::kPollBudget; left > 0; --left) {
    const auto mgid = flushes_due_.take_expired(now);
    if (!mgid) break;
    flush(groups_.at(*mgid));
  }
  return std::min({broadcast_due_, flushes_due_.next_deadline(),
                   may_ask() ? joins_due_.next_deadline() : kNever});
}

std::vector<GroupInfo> Groups::list() const {
  std::vector<GroupInfo> list;
  for (const auto& [mgid, group] : groups_) {
    std::string_view state = "joining";
    if (group.membership && (group.listeners == 0 || (group.states_held & raw(JoinState::full)))) {
      state = "joined";
    } else if (group.failure == Failure::Kind::exhausted) {
      state = "exhausted";
    } else if (group.failure == Failure::Kind::refused) {
      state = group.listeners == 0 ? "absent" : "refused";
    }
    list.push_back({mgid, group.address, group.wanted(), state,
                    group.membership ? group.membership->path.dlid : Lid{}});
  }
  return list;
}

}  // namespace ibpmd::ipoib
