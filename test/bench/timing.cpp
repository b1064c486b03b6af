#include "bench/timing.hpp"

#include <rte_cycles.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ibpmd/sim/control.h"

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#else
#define CALLGRIND_TOGGLE_COLLECT
#define CALLGRIND_DUMP_STATS
#endif

namespace ibpmd::bench {
namespace {

// A round this many times the median lost its CPU. All rounds do the same work.
constexpr std::uint64_t kPreempted = 5;
constexpr unsigned kMostTries = 20;

// Everything before it has finished, and nothing after it has begun.
std::uint64_t cycles_now() {
  rte_mb();
  const std::uint64_t cycles = rte_rdtsc();
  rte_rmb();
  return cycles;
}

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

bool RoundTimer::try_round() {
  subject_.load();
  if (cache_ == Cache::cold) evict_caches();
  const std::uint64_t start = cycles_now();
  CALLGRIND_TOGGLE_COLLECT;
  subject_.forward(workload_.round);
  CALLGRIND_TOGGLE_COLLECT;
  const std::uint64_t end = cycles_now();
  ++rounds_;
  const bool undisturbed = subject_.check();
  if (undisturbed) cycles_.push_back(end - start);
  CALLGRIND_DUMP_STATS;
  return undisturbed;
}

Cost RoundTimer::result() const {
  std::vector<std::uint64_t> kept = cycles_;
  std::ranges::sort(kept);
  kept.erase(std::ranges::upper_bound(kept, kPreempted * kept.at(kept.size() / 2)), kept.end());
  double cycles = 0;
  for (const std::uint64_t round : kept) cycles += round;
  return {cycles * 1e9 / rte_get_tsc_hz() / (kept.size() * workload_.round),
          1 - static_cast<double>(kept.size()) / rounds_};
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
      (after.wqe_bytes + after.payload_bytes - before.wqe_bytes - before.payload_bytes) / packets};
}

}  // namespace ibpmd::bench
