// The neighbour table's timed work: asking, asking again, and forgetting.
#include "ibpmd/ipoib/control/neighbours.hpp"

namespace ibpmd::ipoib {
namespace {

// The wait after each solicitation. The first multicast after a join is often lost.
constexpr std::array<Duration, 4> kResolvingWaits{250ms, 750ms, 1s, 1s};
// After these it is probed, and its packets go.
constexpr std::array<Duration, 3> kConfirmingWaits{50ms, 75ms, 125ms};
constexpr std::array<Duration, 8> kProbingWaits{250ms, 250ms, 500ms, 1s, 1s, 1s, 1s, 1s};
constexpr unsigned kUnicastSolicitations = 2;

// How long a neighbour has not been heard from before it is probed, has failed, and is forgotten.
constexpr Duration kProbeAfter = 5s;
constexpr Duration kFailAfter = 30s;
constexpr Duration kForgetAfter = 5min;
// An overloaded port loses arrivals all the time.
constexpr Duration kCheckInterval = 1s;

// A sweep looks at every neighbour in about a second, unless the table is huge or probes run out.
constexpr Duration kSweepStep = 50ms;
constexpr std::size_t kStepsPerSweep = 20;
constexpr std::size_t kMostBucketsInStep = 1024;
constexpr int kProbesInStep = 50;

constexpr unsigned kTicksPerSuspect = 4;
constexpr unsigned kTicksPerScan = 20;

std::span<const Duration> waits_in(Neighbour::State state) {
  if (state == Neighbour::State::resolving) return kResolvingWaits;
  if (state == Neighbour::State::confirming) return kConfirmingWaits;
  return kProbingWaits;
}

}  // namespace

void Neighbours::enter(Neighbour& neighbour, Neighbour::State state) {
  urgent_due_.cancel(neighbour.mac);
  probes_due_.cancel(neighbour.mac);
  neighbour.state = state;
  neighbour.solicitations = 0;
}

void Neighbours::start_probing(Neighbour& neighbour) {
  using State = Neighbour::State;
  const bool is_asked = neighbour.state != State::known && neighbour.state != State::reachable;
  if (is_asked || !context_.is_up() || neighbour.address.is_unspecified()) return;
  enter(neighbour, State::probing);
  probes_due_.set(neighbour.mac, context_.now);
}

// Sends the next solicitation, or ends the state that has run out of them.
void Neighbours::solicit(Neighbour& neighbour) {
  using State = Neighbour::State;
  const unsigned attempt = neighbour.solicitations++;
  if (neighbour.state == State::confirming && attempt == kConfirmingWaits.size()) {
    neighbour.state = State::probing;
    neighbour.outdated = false;
    blocked_.insert(neighbour.mac);
  }
  const std::span<const Duration> waits = waits_in(neighbour.state);
  if (attempt < waits.size()) {
    Timers<Mac>& due = neighbour.state == State::probing ? probes_due_ : urgent_due_;
    due.set(neighbour.mac, context_.now + waits[attempt]);
    const bool direct = neighbour.has_path() && attempt < kUnicastSolicitations;
    neighbour.introduced = true;
    solicit_({neighbour.address, direct ? std::optional{route_of(neighbour)} : std::nullopt,
              attempt, direct && neighbour.state == State::confirming});
  } else if (has_failed(neighbour)) {
    context_.notice(Topic::unresolved, Severity::info, "{} does not answer",
                    to_string(neighbour.address));
    remove(neighbour, Drop::unresolved);
  } else {
    enter(neighbour, neighbour.has_route() ? State::reachable : State::known);
  }
}

// Silence proves nothing if it needs the SA to find its way back to us, or if we lose arrivals.
bool Neighbours::has_failed(const Neighbour& neighbour) const {
  return !neighbour.peer || (!context_.sa_away && context_.now - neighbour.heard >= kFailAfter &&
                             context_.now - arrivals_lost_ >= kProbeAfter);
}

void Neighbours::check_all() {
  doubted_ = context_.now;
  buckets_to_hurry_ = table_.bucket_count();
}

void Neighbours::on_arrivals_lost() { arrivals_lost_ = context_.now; }

void Neighbours::sweep(Neighbour& neighbour) {
  if (!neighbour.peer) return;
  const Instant now = context_.now;
  const bool in_bursts = context_.fast->take_used(neighbour.mac);
  if (in_bursts) {
    neighbour.used = now;
    neighbour.wanted = true;
  }
  const Duration unheard = now - neighbour.heard;
  const Duration unused = now - neighbour.used;
  const bool is_due = (neighbour.heard < doubted_ && neighbour.wanted && unused < kProbeAfter) ||
                      (unheard >= kProbeAfter && unused <= kStepsPerSweep * kSweepStep);
  if (is_due && neighbour.state == Neighbour::State::reachable &&
      !neighbour.address.is_unspecified()) {
    enter(neighbour, Neighbour::State::probing);
    --probes_left_;
    solicit(neighbour);
  } else if (std::min(unheard, unused) >= kForgetAfter && !context_.sa_away) {
    remove(neighbour, Drop::unresolved);
  }
}

void Neighbours::sweep_some() {
  const std::size_t buckets = table_.bucket_count();
  std::size_t left =
      std::min(std::max(buckets / kStepsPerSweep + 1, buckets_to_hurry_), kMostBucketsInStep);
  for (; left > 0 && probes_left_ > 0 && !context_.congested; --left) {
    const std::size_t bucket = sweep_bucket_++ % buckets;
    for (auto at = table_.begin(bucket); at != table_.end(bucket);) sweep((at++)->second);
    if (buckets_to_hurry_ > 0) --buckets_to_hurry_;
  }
}

void Neighbours::tick() {
  for (auto at = backlogs_.begin(); at != backlogs_.end();) {
    const bool routed = table_.at(at->first).has_path();
    at->second.drop(context_, routed ? Drop::backlog_full : Drop::no_path, context_.ran);
    at = at->second.empty() ? backlogs_.erase(at) : std::next(at);
  }
  const unsigned tick = ticks_++;
  if (tick % kTicksPerSuspect == 0) {
    Neighbour* const suspect = find(context_.fast->take_suspect());
    if (suspect) start_probing(*suspect);
    if (suspect && suspect->has_path()) paths_.recheck(*suspect->peer, Lid{});
  }
  if (tick % kTicksPerScan == 0) {
    paths_.scan();
    std::erase_if(rivalries_,
                  [&](const auto& entry) { return entry.second.expires < context_.now; });
  }
}

Instant Neighbours::poll() {
  const Instant now = context_.now;
  unsigned left = Context::kPollBudget;
  for (; left > 0 && !context_.congested && !blocked_.empty(); --left) {
    advance(table_.at(blocked_.extract(blocked_.begin()).value()));
  }
  for (; left > 0 && !context_.congested; --left) {
    const auto mac = urgent_due_.take_expired(now);
    if (!mac) break;
    solicit(table_.at(*mac));
  }

  const bool sweeps = now >= next_sweep_step_;
  if (sweeps) {
    next_sweep_step_ = now + kSweepStep;
    probes_left_ = std::min(probes_left_, 0) + kProbesInStep;
    if (arrivals_lost_ > doubted_ && now - doubted_ >= kCheckInterval) check_all();
    if (!without_room_.empty() && make_room_to_resolve()) without_room_.flush(context_, Route{}, 0);
  }
  // Those that have missed an answer come before those whose turn it is.
  for (; probes_left_ > 0 && !context_.congested; --probes_left_) {
    const auto mac = probes_due_.take_expired(now);
    if (!mac) break;
    solicit(table_.at(*mac));
  }
  if (sweeps) sweep_some();

  Instant next = std::min({urgent_due_.next_deadline(), next_sweep_step_,
                           probes_left_ > 0 ? probes_due_.next_deadline() : kNever});
  if (!blocked_.empty()) next = now;
  if (context_.congested) next = std::max(next, now + Context::kCongestionPause);
  return std::min(next, paths_.poll());
}

}  // namespace ibpmd::ipoib
