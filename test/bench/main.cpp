// What it costs to receive a packet and send it on. docs/benchmarks.md gives the method.
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string_view>

#include "bench/subject.hpp"
#include "bench/timing.hpp"
#include "bench/traffic.hpp"
#include "support/subnet.hpp"

namespace ibpmd::bench {
namespace {

struct Entrant {
  const char* name;
  SubjectPtr (*make)(const Workload&);
  bool reports_adapter_work = false;
};

constexpr Entrant kDirect{"net_ib_direct", net_ib_direct, true};
constexpr Entrant kVerbs{"net_ib_verbs", net_ib_verbs, true};
constexpr Entrant kRawVerbs{"raw_verbs", raw_verbs, true};
constexpr Entrant kRawRings{"raw_rings", raw_rings, true};
constexpr Entrant kMemif{"net_memif", net_memif};
constexpr Entrant kNull{"net_null", net_null};

constexpr unsigned kFullMtuFrame = 2058;
constexpr unsigned kFullSubnet = 49'151;

// A repetition takes up to this many times as long while another thread shares the core.
constexpr unsigned kPatience = 40;

bool any_failed = false;

template <class Body>
benchmark::internal::Benchmark* add(const std::string& name, Body body) {
  return benchmark::RegisterBenchmark(name.c_str(), [body](benchmark::State& state) {
    try {
      body(state);
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
      any_failed = true;
    }
  });
}

// An iteration is a round, with its untimed parts, so only the counters mean anything.
void add_forwarding(const char* group, const Entrant& entrant, unsigned suffix,
                    const Workload& workload, Cache cache = Cache::warm) {
  add(fmt::format("{}/{}/{}", group, entrant.name, suffix), [=](benchmark::State& state) {
    const SubjectPtr subject = entrant.make(workload);
    RoundTimer timer{*subject, workload, cache};
    for ([[maybe_unused]] auto iteration : state) timer.run_round();
    const Cost cost = timer.finish(kPatience);
    state.counters["ns_per_packet"] = cost.ns_per_packet;
    state.counters["mean_ns"] = cost.mean_ns_per_packet;
    state.counters["discarded"] = cost.discarded_share;
    state.counters["shared"] = cost.shared_share;
    state.SetLabel(subject->label());
    if (!entrant.reports_adapter_work) return;
    const AdapterWork work = timer.count_adapter_work();
    state.counters["doorbells"] = work.doorbells;
    state.counters["fetched_bytes"] = work.fetched_bytes;
    state.counters["send_wqe_bytes"] = work.send_wqe_bytes;
  })->Unit(benchmark::kMicrosecond);
}

void add_spread(const char* senders, unsigned count, Spread (*measure)(unsigned)) {
  add(fmt::format("spread/{}/{}", senders, count),
      [=](benchmark::State& state) {
        for ([[maybe_unused]] auto iteration : state) {
          const Spread spread = measure(count);
          state.counters["busiest"] = spread.busiest;
          state.counters["crossed_percent"] = 100 * spread.crossed;
        }
      })
      ->Iterations(1)
      ->Repetitions(1)
      ->Unit(benchmark::kMillisecond);
}

void add_two_queues() {
  // Half a ring: the buffers of the round before may not all be posted again yet.
  Workload workload{.round = 256, .steers = true};
  for (const char* group : {"one_core", "two_cores"}) {
    add_forwarding(group, {"net_ib_direct", net_ib_two_queues}, 64, workload);
    add_forwarding(group, {"raw_rings", raw_rings_two_queues}, 64, workload);
    workload.two_cores = true;
  }
  workload.steers = false;
  add_forwarding("two_cores_pinned", {"net_ib_direct", net_ib_two_queues}, 64, workload);
  add_forwarding("two_cores_poller", {"net_ib_direct", net_ib_with_poller}, 64, workload);
}

void add_benchmarks() {
  for (const unsigned size : {64U, 512U, 1514U, kFullMtuFrame}) {
    for (const Entrant& entrant : {kDirect, kVerbs, kRawVerbs, kRawRings, kMemif, kNull}) {
      add_forwarding("fwd", entrant, size, {.frame_size = size});
    }
  }
  for (const Entrant& entrant : {kDirect, kVerbs, kRawVerbs}) {
    add_forwarding("burst_of_one", entrant, 64, {.burst = 1});
  }
  for (const Entrant& entrant : {kDirect, kVerbs, kRawVerbs, kRawRings}) {
    add_forwarding("cold", entrant, 64, {.round = 1024, .depth = 4096}, Cache::cold);
    add_forwarding("remote", entrant, 64, {.remote = true});
  }
  add_two_queues();
  add_forwarding("ipv6", kDirect, 64, {.frame_size = 66, .ipv6 = true});
  add_forwarding("checksum", kDirect, 64, {.checksums = true});
  add_forwarding("rules", kDirect, kFlows, {.rules = kFlows});
  add_forwarding("tso", {"net_ib_direct", net_ib_tso}, 65536, {});
  add_forwarding("tso", {"checksum_only", checksum_only}, 65536, {});
  add_spread("steered", kFlows, spread_of_steered_flows);
  add_spread("pinned", 256, spread_of_pinned_peers);
  add_forwarding("no_fast_free", kDirect, 64, {.fast_free = false});
  add_forwarding("sse42", kDirect, 64, {.simd_bits = 128});
  add_forwarding("portable", kDirect, 64, {.simd_bits = 64});
  add_forwarding("neighbours", kDirect, 10'000, {.neighbours = 10'000});
  for (const unsigned neighbours : {1U, 10'000U}) {
    add_forwarding("send", {"net_ib_direct", net_ib_sending}, neighbours,
                   {.neighbours = neighbours});
  }
  add_forwarding("stage", {"poller", poller_stage}, 64, {});
  add_forwarding("stage", {"queues", queue_stage}, 64, {});

  add(fmt::format("memory/neighbours/{}", kFullSubnet),
      [](benchmark::State& state) {
        for ([[maybe_unused]] auto iteration : state) {
          state.counters["mebibytes"] = net_ib_memory(kFullSubnet) / double{1 << 20};
        }
      })
      ->Iterations(1)
      ->Repetitions(1)
      ->Unit(benchmark::kMillisecond);
}

int run_benchmarks(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return EXIT_FAILURE;
  add_benchmarks();
  benchmark::RunSpecifiedBenchmarks();
  return any_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace
}  // namespace ibpmd::bench

int main(int argc, char** argv) {
  ibpmd::test::Setup setup{.up = {"--devices", "2"}, .lcores = 2};
  // As the first argument, --callgrind=FILE profiles the timed part of each round.
  constexpr std::string_view kCallgrind = "--callgrind=";
  const bool profiled = argc > 1 && std::string_view{argv[1]}.starts_with(kCallgrind);
  if (profiled) {
    setup.wrapper = {"valgrind",
                     "--tool=callgrind",
                     "--collect-atstart=no",
                     "--combine-dumps=yes",
                     "--fair-sched=yes",
                     fmt::format("--callgrind-out-file={}", argv[1] + kCallgrind.size())};
  }
  const auto run = [&] { return ibpmd::bench::run_benchmarks(argc - profiled, argv + profiled); };
  const bool runs_nothing = std::ranges::any_of(std::span(argv, argc), [](std::string_view word) {
    return word == "--benchmark_list_tests" || word == "--help";
  });
  if (runs_nothing) return run();
  return ibpmd::test::run_on_subnet(argv, setup, [&]() -> int {
    const int status = run();
    // No rte_eal_cleanup(). After net_memif has been used, DPDK 22.11's interrupt thread can read
    // an interrupt handle in the memory that it unmaps.
    std::fflush(nullptr);
    std::_Exit(status);
  });
}
