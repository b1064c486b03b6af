// `check fabric` against iblinkinfo and ibqueryerrors, and on a subnet ten times as large: the real
// programs, from start to exit.
#include <benchmark/benchmark.h>
#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>

#include "ibpmd/base/time.hpp"
#include "sim/subnet.hpp"

namespace ibpmd::sim::test {
namespace {

constexpr int kRuns = 5;

struct Cost {
  double milliseconds = 0, kibibytes = 0;
  std::string output;
};

Cost run_on_h1(const std::string& command) {
  const std::string line =
      "PATH=$PATH:/usr/sbin; exec \"$IBPMD_BUILD_DIR/app/sim/ibpmd-sim\" exec h1 -- " + command +
      " >output 2>&1";
  const Instant start = Clock::now();
  const pid_t child = fork();
  if (child == 0) _exit(execl("/bin/sh", "sh", "-c", line.c_str(), nullptr));
  rusage usage{};
  wait4(child, nullptr, 0, &usage);
  const std::chrono::duration<double, std::milli> elapsed = Clock::now() - start;
  std::ostringstream output;
  output << std::ifstream{"output"}.rdbuf();
  return {elapsed.count(), static_cast<double>(usage.ru_maxrss), output.str()};
}

Cost run_shell(const std::string& commands) {
  return run_on_h1("'" IBPMD_SHELL "' --no-pci --no-huge -m 128 --no-shconf -- -c '" + commands +
                   "'");
}

// A subnet with a narrow link, a slow one, one that has flapped and a pulled cable. It is kept from
// one repetition to the next, because OpenSM takes longer than all that is measured.
void use_subnet(const std::string& options) {
  static std::optional<Subnet> subnet;
  static std::string current;
  if (current == options) return;
  subnet.reset();
  subnet.emplace(options + " --sm-option sweep_interval=0");
  current = options;
  must(
      "ibpmd-sim fault h100 degrade 1x && ibpmd-sim fault h200 degrade FDR && ibpmd-sim fault h300 "
      "flap && "
      "ibpmd-sim fault h400 link-down && ibpmd-sim sm reload && ibpmd-sim fault h1 mad-delay 0.1");
}

// A sweep that misses a fault must not pass for a fast one.
bool says_all(benchmark::State& state, const Cost& cost, std::initializer_list<const char*> words) {
  for (const char* word : words) {
    if (cost.output.find(word) != std::string::npos) continue;
    state.SkipWithError(fmt::format("no '{}' in: {:.300}", word, cost.output).c_str());
    return false;
  }
  return true;
}

bool found_all(benchmark::State& state, const Cost& cost) {
  return says_all(state, cost, {"link_narrow", "link_slow", "link_down", "link_downed"});
}

void use_real_topology(benchmark::State& state) {
  const char* const data = std::getenv("IBPMD_TEST_DATA");
  const std::string file =
      fmt::format("{}/topologies/ndr-40sw-582ca.topo", data != nullptr ? data : "");
  const bool real = std::filesystem::exists(file);
  use_subnet(real ? "--topology '" + file + "'" : "--hosts 582");
  state.SetLabel(real ? "real topology, simulated" : "made-up topology, simulated");
}

void check_with_ibpmd(benchmark::State& state) {
  use_real_topology(state);
  for ([[maybe_unused]] auto once : state) {
    const Cost cost = run_shell("check fabric");
    if (found_all(state, cost)) state.counters["milliseconds"] = cost.milliseconds;
  }
}

void check_with_diags(benchmark::State& state) {
  use_real_topology(state);
  for ([[maybe_unused]] auto once : state) {
    const Cost links = run_on_h1("iblinkinfo"), errors = run_on_h1("ibqueryerrors");
    if (says_all(state, links, {"Could be 4X", "Gbps)", "Down"}) &&
        says_all(state, errors, {"LinkDownedCounter"})) {
      state.counters["milliseconds"] = links.milliseconds + errors.milliseconds;
    }
  }
}

// Without the shell's start, which would hide how the rest grows.
void check_at_scale(benchmark::State& state) {
  const auto hosts = static_cast<double>(state.range(0));
  use_subnet(fmt::format("--hosts {}", state.range(0)));
  for ([[maybe_unused]] auto once : state) {
    const Cost idle = run_shell("show counters"), cost = run_shell("check fabric json");
    const std::string key = "\"seconds\": ";
    if (!found_all(state, cost)) return;
    state.counters["us_per_host"] =
        1e6 * std::stod(cost.output.substr(cost.output.find(key) + key.size())) / hosts;
    state.counters["kibibytes_per_host"] = (cost.kibibytes - idle.kibibytes) / hosts;
  }
}

BENCHMARK(check_with_ibpmd)->Name("check_fabric/ibpmd/100")->Iterations(1)->Repetitions(kRuns);
BENCHMARK(check_with_diags)
    ->Name("check_fabric/infiniband_diags/100")
    ->Iterations(1)
    ->Repetitions(kRuns);
BENCHMARK(check_at_scale)
    ->Name("check_fabric/hosts")
    ->Arg(600)
    ->Arg(6000)
    ->Iterations(1)
    ->Repetitions(kRuns);

}  // namespace
}  // namespace ibpmd::sim::test

BENCHMARK_MAIN();
