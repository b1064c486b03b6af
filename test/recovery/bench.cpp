// How long a recovery takes, against a cold start in the same run.
#include <benchmark/benchmark.h>

#include "recovery/rig.hpp"

namespace ibpmd::test {
namespace {

double percentile_ms(std::vector<Duration> samples, std::size_t percent) {
  std::ranges::sort(samples);
  return std::chrono::duration<double, std::milli>{samples[(samples.size() - 1) * percent / 100]}
      .count();
}

// From before the fatal error, so it includes the simulator's removing and adding of the device.
// The link stays up, as it is for the cold start: neither waits for the subnet manager.
Duration time_recovery(Port& port, Port& peer) {
  return time_of([&] {
    inject("fatal keep-link 0");
    constexpr std::uint32_t kAfterTheFault = 1;
    const auto is_new = [&](const Frame& frame) {
      return intact_sequence(frame) == kAfterTheFault;
    };
    const bool arrived = eventually([&] {
      peer.send(udp_frame(kInward, kAfterTheFault));
      peer.poll();
      return std::ranges::any_of(port.poll(), is_new);
    });
    if (!arrived) throw std::runtime_error{"traffic did not resume"};
  });
}

void fatal_to_first_packet(benchmark::State& state) {
  const Log quiet;
  const Pool pool, peer_pool;
  Port peer{peer_devargs(), peer_pool};
  std::vector<Duration> cold, recovery;
  for ([[maybe_unused]] auto iteration : state) {
    std::optional<Port> port;
    cold.push_back(time_of([&] { port.emplace("ip=10.0.0.1/24,dev=" + subject_device(), pool); }));
    establish(peer, *port, kInward);
    recovery.push_back(time_recovery(*port, peer));
  }
  for (const auto& [name, percent] : {std::pair{"median", 50}, {"p99", 99}}) {
    const std::string suffix = name;
    state.counters["cold_ms_" + suffix] = percentile_ms(cold, percent);
    state.counters["recovery_ms_" + suffix] = percentile_ms(recovery, percent);
    state.counters["ratio_" + suffix] =
        percentile_ms(recovery, percent) / percentile_ms(cold, percent);
  }
}

}  // namespace
}  // namespace ibpmd::test

int main(int argc, char** argv) {
  using namespace ibpmd::test;
  benchmark::RegisterBenchmark("recovery/fatal_to_first_packet", fatal_to_first_packet)
      ->Iterations(200)
      ->Repetitions(1)
      ->Unit(benchmark::kMillisecond);
  const auto run = [&] {
    benchmark::Initialize(&argc, argv);
    benchmark::RunSpecifiedBenchmarks();
    return EXIT_SUCCESS;
  };
  const bool only_lists =
      std::ranges::count(std::span(argv, argc), std::string_view{"--benchmark_list_tests"}) != 0;
  return only_lists ? run() : run_on_subnet(argv, rig_setup("mlx5"), run);
}
