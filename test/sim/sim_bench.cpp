// How fast the simulator itself is, and how its memory grows.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include "ibpmd/base/time.hpp"
#include "sim/subnet.hpp"
#include "sim/ud_port.hpp"
#include "support/wait.hpp"

namespace ibpmd::sim::test {
namespace {

// Wall time for each datagram that arrives, with the sender, the receiver and both adapters
// running.
void two_processes(benchmark::State& state) {
  constexpr unsigned kDepth = 4096, kDatagrams = 1'000'000;
  const UdOptions options{.depth = kDepth, .slot = static_cast<uint32_t>(state.range(0)) + 64};
  const Subnet subnet("");
  std::atomic<uint32_t>&qpn = shared_number(), &arrived = shared_number();
  std::atomic<uint32_t>& microseconds = shared_number();
  const HostProcess receiver("h2", [&] {
    UdPort port(options);
    port.post_receives(kDepth);
    for (qpn = port.qp->qp_num;;) {
      const size_t count = UdPort::poll(port.receive_cq).size();
      port.post_receives(count);
      arrived += count;
      if (count == 0) usleep(20);
    }
    return false;
  });
  const auto send = [&] {
    UdPort port(options);
    port.aim({2, qpn});
    const Instant start = Clock::now();
    port.stream(kDatagrams, state.range(0));
    microseconds = (Clock::now() - start) / std::chrono::microseconds(1);
    return true;
  };
  for ([[maybe_unused]] auto once : state)
    if (!ibpmd::test::eventually([&] { return qpn != 0; }) || !HostProcess("h1", send).join())
      state.SkipWithError("a process failed");
  state.counters["ns_per_packet"] = 1000.0 * microseconds / arrived;
  state.counters["dropped_share"] = 1.0 * counters("h2").dropped_no_buffer / kDatagrams;
}
BENCHMARK(two_processes)->Name("sim/two_processes")->Arg(64)->Arg(2044)->Iterations(1);

// The daemon's own memory, beyond that for two hosts.
void daemon_memory(benchmark::State& state) {
  const auto kibibytes = [](int64_t hosts) {
    const Subnet subnet("--hosts " + std::to_string(hosts));
    return std::stod(
        must("pid=$(ibpmd-sim status --json | sed -n 's/^ \"pid\": \\(.*\\),/\\1/p'); "
             "awk '/RssAnon|RssShmem/ { sum += $2 } END { print sum }' /proc/$pid/status"));
  };
  for ([[maybe_unused]] auto once : state)
    state.counters["kibibytes_per_host"] =
        (kibibytes(state.range(0)) - kibibytes(2)) / state.range(0);
}
BENCHMARK(daemon_memory)
    ->Name("sim/memory")
    ->Arg(291)
    ->Arg(582)
    ->Arg(1164)
    ->Iterations(1)
    ->Repetitions(1);

}  // namespace
}  // namespace ibpmd::sim::test

BENCHMARK_MAIN();
