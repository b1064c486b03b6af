#include "bench/timing.hpp"

#include <rte_cycles.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>

#include "bench/core_probe.hpp"
#include "ibpmd/sim/control.h"

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#else
#define CALLGRIND_TOGGLE_COLLECT
#define CALLGRIND_DUMP_STATS
#define RUNNING_ON_VALGRIND 0
#endif

namespace ibpmd::bench {
namespace {

// A round this many times the median lost its CPU. All rounds do the same work.
constexpr std::uint64_t kPreempted = 5;
constexpr unsigned kMostTries = 20;
// Many laps of each ring, so that they have their share of whatever is done only now and then.
constexpr std::size_t kEnoughRounds = 256;

ibpmd_sim_counters subject_counters() {
  ibpmd_sim_counters counters{};
  if (ibpmd_sim_read_counters((std::string{"h1/"} + kSubjectDevice).c_str(), &counters) != 0) {
    throw std::runtime_error{"cannot read the adapter's counters"};
  }
  return counters;
}

}  // namespace

RoundTimer::RoundTimer(Subject& subject, const Workload& workload, Cache cache)
    : subject_{subject}, workload_{workload}, cache_{cache} {
  const unsigned packets = std::max(4 * workload.depth, workload.neighbours);
  for (unsigned done = 0; done < packets; done += workload.round) {
    subject.load();
    subject.forward(workload.round);
    subject.check();
  }
}

void RoundTimer::evict_caches() {
  constexpr long kAtLeast = 32 << 20;
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kChunk = 1 << 20;
  static std::vector<std::uint8_t> ballast(2 * std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), kAtLeast));
  for (std::size_t at = 0; at < ballast.size(); at += kLine) {
    if (at % kChunk == 0) subject_.stay_awake();
    ++ballast[at];
  }
}

void RoundTimer::run_round() {
  for (unsigned tries = 1; !try_round(); ++tries) {
    if (tries == kMostTries) throw std::runtime_error{"no round runs undisturbed"};
  }
}

bool RoundTimer::is_quiet(const Round& round) { return round.probe <= longest_quiet_probe(); }

void RoundTimer::wait_for_quiet(unsigned times) {
  asked_for_ = timed_.size();
  if (RUNNING_ON_VALGRIND != 0) return;
  const std::size_t most = times * asked_for_;
  for (std::size_t quiet = std::ranges::count_if(timed_, is_quiet);
       quiet < std::min(asked_for_, kEnoughRounds) && timed_.size() < most;
       quiet += is_quiet(timed_.back()) ? 1 : 0) {
    run_round();
  }
}

bool RoundTimer::try_round() {
  subject_.load();
  if (cache_ == Cache::cold) evict_caches();
  const std::uint64_t probe = probe_core();
  const std::uint64_t start = cycles_now();
  CALLGRIND_TOGGLE_COLLECT;
  subject_.forward(workload_.round);
  CALLGRIND_TOGGLE_COLLECT;
  const std::uint64_t end = cycles_now();
  const Round round{end - start, std::max(probe, probe_core())};
  ++rounds_;
  const bool undisturbed = subject_.check();
  if (undisturbed) timed_.push_back(round);
  CALLGRIND_DUMP_STATS;
  return undisturbed;
}

Cost RoundTimer::finish(unsigned patience) {
  wait_for_quiet(patience);
  std::vector<Round> rounds = timed_;
  std::ranges::sort(rounds, {}, &Round::cycles);
  const std::uint64_t most = kPreempted * rounds.at(rounds.size() / 2).cycles;
  const auto is_kept = [most](const Round& round) { return round.cycles <= most; };
  const auto mean_of = [&](std::span<const Round> some) {
    double cycles = 0;
    for (const Round& round : some) cycles += is_kept(round) ? round.cycles : 0;
    return cycles * 1e9 / rte_get_tsc_hz() /
           (std::ranges::count_if(some, is_kept) * workload_.round);
  };

  std::erase_if(rounds, std::not_fn(is_kept));
  std::ranges::sort(rounds, {}, &Round::probe);
  const std::size_t quiet = std::ranges::count_if(rounds, is_quiet);
  const std::size_t counted = std::max(quiet, std::min({asked_for_, kEnoughRounds, rounds.size()}));
  return {mean_of(std::span{rounds}.first(counted)), mean_of(std::span{timed_}.first(asked_for_)),
          1 - static_cast<double>(rounds.size()) / rounds_,
          1 - static_cast<double>(quiet) / counted};
}

AdapterWork RoundTimer::count_adapter_work() {
  const ibpmd_sim_counters before = subject_counters();
  subject_.load();
  for (unsigned done = 0; done < workload_.round; done += workload_.burst) {
    subject_.forward(workload_.burst);
    ibpmd_sim_step();
  }
  subject_.check();
  const ibpmd_sim_counters after = subject_counters();
  const double packets = workload_.round;
  return {
      (after.doorbells - before.doorbells) / packets,
      (after.wqe_bytes + after.payload_bytes - before.wqe_bytes - before.payload_bytes) / packets,
      (after.send_wqe_bytes - before.send_wqe_bytes) / packets};
}

}  // namespace ibpmd::bench
