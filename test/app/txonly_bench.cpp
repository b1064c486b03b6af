// ibpmd-perf's generator against testpmd's txonly: the real programs, 64-byte frames into net_null.
#include <benchmark/benchmark.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <string>

namespace {

constexpr const char* kEal = " --no-pci --no-huge -m 128 --no-shconf --vdev net_null0 -- ";

// The first positive number that `format` finds in the program's output, which then is ended.
double first_figure(const std::string& command, const char* format) {
  std::FILE* const output = popen(("echo $$; exec " + command + " 2>&1").c_str(), "r");
  if (output == nullptr) return 0;
  int pid = 0;
  double figure = 0;
  std::array<char, 512> line{};
  while (std::fgets(line.data(), line.size(), output) != nullptr) {
    if (pid == 0) {
      pid = std::stoi(line.data());
    } else if (figure == 0 && std::sscanf(line.data(), format, &figure) == 1 && figure > 0) {
      kill(pid, SIGINT);
    }
  }
  pclose(output);
  return figure;
}

void measure(benchmark::State& state, const std::string& command, const char* format,
             double packets_per_unit) {
  for ([[maybe_unused]] auto round : state) {
    const double figure = first_figure(command, format);
    if (figure == 0) return state.SkipWithError(("no rate from " + command).c_str());
    state.counters["ns_per_packet"] = 1e9 / (figure * packets_per_unit);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string perf =
      std::string{"'" IBPMD_PERF "'"} + kEal + "send --no-peer --time 1 --json -";
  const std::string testpmd = std::string{"stdbuf -oL dpdk-testpmd"} + kEal +
                              "--forward-mode=txonly --stats-period 1 --total-num-mbufs 4096";
  benchmark::RegisterBenchmark("txonly/ibpmd_perf/64", measure, perf, " \"mpps\": %lf", 1e6)
      ->Iterations(1);
  benchmark::RegisterBenchmark("txonly/testpmd/64", measure, testpmd, " Tx-pps: %lf", 1.0)
      ->Iterations(1);
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
