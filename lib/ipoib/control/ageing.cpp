// The neighbour table's timed work: asking, asking again, and forgetting.
#include "ibpmd/ipoib/control/neighbours.hpp"

namespace ibpmd::ipoib {
namespace {

// The wait after each solicitation. The first is short, because the first multicast after a join is
// often lost. A neighbour that has answered before gets more of them than a new one.
constexpr std::array<Duration, 8> kProbeWaits{250ms, 750ms, 1s, 1s, 1s, 1s, 1s, 1s};
constexpr unsigned kProbesOfNew = 4;
constexpr unsigned kUnicastProbes = 2;

constexpr unsigned kSweepsUntilRefresh = 6;
constexpr unsigned kSweepsUntilForgotten = 60;

}  // namespace

void Neighbours::start_probing(Neighbour& neighbour) {
  if (!context_.is_up() || neighbour.address.is_unspecified()) return;
  if (probes_sent_.emplace(neighbour.mac, 0).second) probes_due_.set(neighbour.mac, context_.now);
}

void Neighbours::stop_probing(const Neighbour& neighbour) {
  if (probes_sent_.erase(neighbour.mac) != 0) probes_due_.cancel(neighbour.mac);
}

void Neighbours::probe(Neighbour& neighbour) {
  const unsigned attempt = probes_sent_.at(neighbour.mac)++;
  if (attempt < (neighbour.peer ? kProbeWaits.size() : kProbesOfNew)) {
    probes_due_.set(neighbour.mac, context_.now + kProbeWaits[attempt]);
    const bool direct = neighbour.has_path() && attempt < kUnicastProbes;
    neighbour.introduced = true;
    solicit_(neighbour.address, direct ? std::optional{route_of(neighbour)} : std::nullopt,
             attempt);
  } else if (neighbour.peer && context_.sa_away) {
    // It may need the SA to find its way back to us, so its silence proves nothing.
    stop_probing(neighbour);
  } else {
    context_.notice(Topic::unresolved, Severity::info, "{} does not answer",
                    to_string(neighbour.address));
    remove(neighbour, Drop::unresolved);
  }
}

void Neighbours::sweep(Neighbour& neighbour) {
  if (!neighbour.peer) return;
  if (neighbour.sweeps_unheard < UINT8_MAX) ++neighbour.sweeps_unheard;
  if (neighbour.sweeps_unused < kSweepsUntilForgotten) ++neighbour.sweeps_unused;
  if (context_.fast->take_used(neighbour.mac)) neighbour.used = neighbour.wanted = true;
  if (neighbour.used) {
    neighbour.used = false;
    neighbour.sweeps_unused = 0;
    if (neighbour.sweeps_unheard >= kSweepsUntilRefresh) start_probing(neighbour);
  } else if (neighbour.sweeps_unheard >= kSweepsUntilForgotten &&
             neighbour.sweeps_unused >= kSweepsUntilForgotten && !context_.sa_away) {
    remove(neighbour, Drop::unresolved);
  }
}

void Neighbours::tick() {
  for (auto at = backlogs_.begin(); at != backlogs_.end();) {
    const bool routed = table_.at(at->first).has_path();
    at->second.drop(context_, routed ? Drop::backlog_full : Drop::no_path, context_.now);
    at = at->second.empty() ? backlogs_.erase(at) : std::next(at);
  }

  const std::size_t slice = ticks_++ % kTicksPerSweep;
  const std::size_t buckets = table_.bucket_count();
  for (std::size_t bucket = buckets * slice / kTicksPerSweep;
       bucket < buckets * (slice + 1) / kTicksPerSweep; ++bucket) {
    for (auto at = table_.begin(bucket); at != table_.end(bucket);) sweep((at++)->second);
  }

  if (slice % 4 == 0) {
    Neighbour* const suspect = find(context_.fast->take_suspect());
    if (suspect) start_probing(*suspect);
    if (suspect && suspect->has_path()) paths_.recheck(*suspect->peer, Lid{});
  }
  if (slice == 0) {
    paths_.scan();
    std::erase_if(rivalries_,
                  [&](const auto& entry) { return entry.second.expires < context_.now; });
  }
}

Instant Neighbours::poll() {
  unsigned left = Context::kPollBudget;
  for (; left > 0 && !context_.congested && !blocked_.empty(); --left) {
    advance(table_.at(blocked_.extract(blocked_.begin()).value()));
  }
  for (; left > 0 && !context_.congested; --left) {
    const auto mac = probes_due_.take_expired(context_.now);
    if (!mac) break;
    probe(table_.at(*mac));
  }
  for (; left > 0 && !context_.congested; --left) {
    const auto mac = acknowledgements_due_.take_expired(context_.now);
    if (!mac) break;
    stop_waiting_for(table_.at(*mac));
  }
  Instant next = std::min(probes_due_.next_deadline(), acknowledgements_due_.next_deadline());
  if (!blocked_.empty()) next = context_.now;
  if (context_.congested) next = std::max(next, context_.now + Context::kCongestionPause);
  return std::min(next, paths_.poll());
}

}  // namespace ibpmd::ipoib
