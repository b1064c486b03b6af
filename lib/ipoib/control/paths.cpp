#include "ibpmd/ipoib/control/paths.hpp"

#include "ibpmd/ib/text.hpp"
#include "ibpmd/ipoib/control/backlog.hpp"

namespace ibpmd::ipoib {
namespace {

constexpr std::size_t kPathWindow = 32;
constexpr std::size_t kRefreshWindow = 8;
constexpr std::uint8_t kScansPerRefresh = 60;
constexpr unsigned kRechecks = 5;

}  // namespace

Paths::Paths(Context& context, OnChange on_change)
    : context_{context}, on_change_{std::move(on_change)} {}

Peer& Paths::find_or_add(const Gid& gid) { return *peers_.try_emplace(gid).first; }

void Paths::remove(Peer& peer) {
  if (peer.second.has_path()) context_.link.release(peer.second.handle);
  urgent_.erase(peer.first);
  urgent_due_.cancel(peer.first);
  peers_.erase(Gid{peer.first});
}

void Paths::hurry(Peer& peer, Urgent& urgent) {
  if (peer.second.asking || urgent.scheduled) return;
  urgent.scheduled = true;
  const Duration delay =
      urgent.tries == 0 ? 0s : context_.jitter.around(backoff(125ms, 1s, urgent.tries - 1));
  urgent_due_.set(peer.first, context_.now + delay);
}

void Paths::want(Peer& peer) {
  Urgent& urgent = urgent_[peer.first];
  urgent.wanted_until = context_.ran + Backlog::kLongestWait;
  hurry(peer, urgent);
}

void Paths::recheck(Peer& peer, Lid lid) {
  if (!peer.second.has_path() && !peer.second.asking) return;
  peer.second.stale = true;
  Urgent& urgent = urgent_[peer.first];
  if (std::exchange(urgent.expected, lid) != lid) urgent.tries = std::min(urgent.tries, 1U);
  hurry(peer, urgent);
}

void Paths::on_trap(const Gid& gid) {
  const auto found = peers_.find(gid);
  if (found != peers_.end()) recheck(*found, Lid{});
}

void Paths::refresh_all() {
  // Answers from the old SM are not worth waiting for.
  requests_.clear();
  for (auto& entry : peers_) {
    entry.second.stale = true;
    entry.second.asking = false;
  }
  retry_unanswered();
}

void Paths::retry_unanswered() {
  for (auto& [gid, urgent] : urgent_) {
    urgent.tries = 0;
    urgent.scheduled = false;
    urgent_due_.cancel(gid);
    Peer& peer = *peers_.find(gid);
    if (peer.second.has_path() || context_.ran < urgent.wanted_until) hurry(peer, urgent);
  }
  refresh_from_ = context_.now + context_.jitter.below(500ms);
  collect_stale();
}

void Paths::drop_all() {
  for (auto& entry : peers_) {
    PeerState& state = entry.second;
    if (state.has_path()) context_.link.release(state.handle);
    state = PeerState{.first = state.first};
  }
  requests_.clear();
  urgent_.clear();
  urgent_due_ = {};
  to_refresh_.clear();
}

void Paths::ask(Peer& peer) {
  if (peer.second.asking) return;
  peer.second.asking = true;
  peer.second.stale = false;
  const RequestId request = context_.new_request();
  requests_.emplace(request, peer.first);
  context_.link.resolve_path(request, peer.first);
}

void Paths::on_path(RequestId request, const PathResult& result) {
  const auto asked = requests_.extract(request);
  const auto found = asked ? peers_.find(asked.mapped()) : peers_.end();
  const bool usable = result && is_unicast(result->path.dlid) && ip_mtu(result->path.mtu) != 0;
  if (result && (found == peers_.end() || !usable)) context_.link.release(result->handle);
  if (found == peers_.end()) return;

  Peer& peer = *found;
  PeerState& state = peer.second;
  state.asking = false;
  const bool unanswered = !result && result.error().kind == Failure::Kind::no_answer;
  if (usable) {
    accept(peer, *result);
  } else if (unanswered) {
    state.stale = true;
    to_refresh_.clear();  // The rest would fare no better. The next scan finds them again.
  } else {
    refuse(peer, result ? "the SA's record is not valid" : result.error().detail);
  }

  const auto pending = urgent_.find(peer.first);
  if (pending == urgent_.end()) return;
  Urgent& urgent = pending->second;
  ++urgent.tries;
  if (!state.has_path()) {
    // After a refusal the next packet asks again, no sooner than the back-off allows.
    if (unanswered && context_.ran < urgent.wanted_until) hurry(peer, urgent);
  } else if (urgent.tries < kRechecks &&
             (state.stale || (urgent.expected != Lid{} && urgent.expected != state.dlid))) {
    hurry(peer, urgent);
  } else {
    urgent_due_.cancel(peer.first);
    urgent_.erase(pending);
  }
}

void Paths::accept(Peer& peer, const ResolvedPath& resolved) {
  PeerState& state = peer.second;
  const PeerState old = state;
  state.handle = resolved.handle;
  state.dlid = resolved.path.dlid;
  state.mtu = resolved.path.mtu;
  state.scans = state.refusals = 0;
  if (old.handle != state.handle || old.dlid != state.dlid || old.mtu != state.mtu) {
    on_change_(peer, old.dlid);
  }
  if (old.has_path()) context_.link.release(old.handle);
}

void Paths::refuse(Peer& peer, const std::string& detail) {
  PeerState& state = peer.second;
  // An SM that has just begun may not know the port yet, so a working path gets a second chance.
  if (state.has_path() && state.refusals++ == 0) {
    state.stale = true;
    return;
  }
  context_.notice(Topic::unresolved, Severity::warning, "no path to {}: {}", to_string(peer.first),
                  detail);
  const Lid old_dlid = std::exchange(state.dlid, Lid{});
  on_change_(peer, old_dlid);
  if (old_dlid != Lid{}) context_.link.release(state.handle);
}

void Paths::collect_stale() {
  to_refresh_ = std::vector<Gid>{};
  for (const auto& [gid, state] : peers_) {
    if (state.has_path() && state.stale && !state.asking) to_refresh_.push_back(gid);
  }
}

void Paths::scan() {
  for (auto& entry : peers_) {
    PeerState& state = entry.second;
    if (state.has_path() && ++state.scans >= kScansPerRefresh) {
      state.scans = 0;
      state.stale = true;
    }
  }
  std::erase_if(urgent_, [&](const auto& entry) {
    return !entry.second.scheduled && entry.second.wanted_until <= context_.ran &&
           !peers_.at(entry.first).asking;
  });
  collect_stale();
}

Instant Paths::poll() {
  while (requests_.size() < kPathWindow) {
    const auto gid = urgent_due_.take_expired(context_.now);
    if (!gid) break;
    urgent_.at(*gid).scheduled = false;
    ask(*peers_.find(*gid));
  }
  const auto may_refresh = [&] {
    return !to_refresh_.empty() && requests_.size() < kRefreshWindow;
  };
  while (may_refresh() && context_.now >= refresh_from_) {
    const auto found = peers_.find(to_refresh_.back());
    to_refresh_.pop_back();
    if (found != peers_.end() && found->second.stale && found->second.has_path()) ask(*found);
  }
  return std::min(requests_.size() < kPathWindow ? urgent_due_.next_deadline() : kNever,
                  may_refresh() ? refresh_from_ : kNever);
}

}  // namespace ibpmd::ipoib
