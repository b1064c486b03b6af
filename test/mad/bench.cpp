// A sweep of NodeInfo and PortInfo over every node: ours, libibmad's, and ours beside a slow node.
#include <benchmark/benchmark.h>
#include <fmt/core.h>
#include <infiniband/mad.h>

#include <filesystem>

#include "ibpmd/mad/client.hpp"
#include "ibpmd/mad/sa.hpp"
#include "ibpmd/mad/smp.hpp"
#include "support/subnet.hpp"

namespace ibpmd::mad::test {
namespace {

using ibpmd::test::sim;

constexpr const char* kSlowHost = "h2";
constexpr double kSeconds = 0.25;  // Several sweeps to a sample: one alone is mostly noise.

struct Fabric {
  Client client;
  std::vector<NodeRecord> nodes;
  Lid slow{};
  std::string label;
};

// A wrong or missing answer must not pass for a fast one.
template <class Sweep>
void time_sweeps(benchmark::State& state, const Fabric& fabric, std::size_t queries, Sweep sweep) {
  sim({"fault", "h1", "mad-delay", fmt::format("{}", state.range(0) / 1000.0)});
  const Instant start = Clock::now();
  for ([[maybe_unused]] auto round : state) {
    if (sweep() == queries) continue;
    state.SkipWithError("a query failed, or was answered wrongly");
    return;
  }
  const std::chrono::duration<double, std::micro> elapsed = Clock::now() - start;
  state.counters["us_per_query"] = elapsed.count() / double(state.iterations() * queries);
  state.SetLabel(fabric.label);
}

// Returns the number of right answers.
std::size_t sweep_with_ibpmd(Fabric& fabric, Lid except = Lid{0}) {
  std::size_t left = 0;
  std::size_t right = 0;
  Engine& engine = fabric.client.engine();
  for (const NodeRecord& node : fabric.nodes) {
    if (node.lid == except) continue;
    left += 2;
    engine.submit(smp::get<NodeInfo>(node.lid), [&](const Reply<NodeInfo>& info) {
      --left;
      right += info && info->node_guid == node.info.node_guid;
    });
    engine.submit(smp::get<PortInfo>(node.lid), [&](const Reply<PortInfo>& info) {
      --left;
      right += info && info->lid == node.lid;
    });
  }
  while (left > 0) fabric.client.poll(Duration::max());
  return right;
}

void ibpmd_sweep(benchmark::State& state, Fabric* fabric) {
  time_sweeps(state, *fabric, 2 * fabric->nodes.size(), [&] { return sweep_with_ibpmd(*fabric); });
}

// Its port is opened once, outside the timing, and it decodes one field where we decode all.
void libibmad_sweep(benchmark::State& state, Fabric* fabric) {
  std::array<int, 2> classes{IB_SMI_CLASS, IB_SMI_DIRECT_CLASS};
  const std::unique_ptr<ibmad_port, decltype(&mad_rpc_close_port)> port{
      mad_rpc_open_port(nullptr, 0, classes.data(), classes.size()), mad_rpc_close_port};
  if (!port) return state.SkipWithError("libibmad cannot open the port");
  time_sweeps(state, *fabric, 2 * fabric->nodes.size(), [&] {
    std::size_t right = 0;
    std::array<std::uint8_t, IB_SMP_DATA_SIZE> data{};
    for (const NodeRecord& node : fabric->nodes) {
      ib_portid_t id{};
      id.lid = raw(node.lid);
      right += smp_query_via(data.data(), &id, IB_ATTR_NODE_INFO, 0, 0, port.get()) != nullptr &&
               mad_get_field64(data.data(), 0, IB_NODE_GUID_F) == raw(node.info.node_guid);
      right += smp_query_via(data.data(), &id, IB_ATTR_PORT_INFO, 0, 0, port.get()) != nullptr &&
               mad_get_field(data.data(), 0, IB_PORT_LID_F) == raw(node.lid);
    }
    return right;
  });
}

// Both sweep all nodes but one. When that one is slow, 256 queries for it are ahead of the sweep.
void healthy_sweep(benchmark::State& state, Fabric* fabric, bool one_is_slow) {
  Engine& engine = fabric->client.engine();
  sim({"fault", kSlowHost, "mad-delay", one_is_slow ? "10000" : "0"});
  for (int i = 0; one_is_slow && i < 256; ++i) engine.submit(smp::get<PKeyTable>(fabric->slow), {});
  time_sweeps(state, *fabric, 2 * (fabric->nodes.size() - 1),
              [&] { return sweep_with_ibpmd(*fabric, fabric->slow); });
  engine.cancel_all();
  sim({"fault", kSlowHost, "mad-delay", "0"});
}

int run(int argc, char** argv, const std::string& subnet) {
  Result<Client> client = Client::open({.smps = true});
  if (!client) throw std::runtime_error{client.error().message};
  const auto nodes = client->call(sa::table<NodeRecord>());
  if (!nodes) throw std::runtime_error{nodes.error().message};
  const std::string lid =
      sim({"exec", kSlowHost, "--", "cat", "/sys/class/infiniband/mlx5_0/ports/1/lid"});
  Fabric fabric{std::move(*client), *nodes,
                Lid{static_cast<std::uint16_t>(std::stoi(lid, nullptr, 0))},
                fmt::format("{} nodes, {}, simulated", nodes->size(), subnet)};

  // The argument is the round trip that the simulator adds, in microseconds.
  for (auto* each : {
           benchmark::RegisterBenchmark("mad_sweep/ibpmd", ibpmd_sweep, &fabric),
           benchmark::RegisterBenchmark("mad_sweep/libibmad", libibmad_sweep, &fabric),
       }) {
    each->Arg(100)->Arg(0)->MinTime(kSeconds)->UseRealTime()->Unit(benchmark::kMillisecond);
  }
  for (auto* each : {
           benchmark::RegisterBenchmark("mad_healthy/alone", healthy_sweep, &fabric, false),
           benchmark::RegisterBenchmark("mad_healthy/with_slow_node", healthy_sweep, &fabric, true),
       }) {
    each->Arg(100)->MinTime(kSeconds)->UseRealTime()->Unit(benchmark::kMillisecond);
  }
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}

}  // namespace
}  // namespace ibpmd::mad::test

int main(int argc, char** argv) {
  namespace fs = std::filesystem;
  const char* const data = std::getenv("IBPMD_TEST_DATA");
  const fs::path topology =
      fs::path{data != nullptr ? data : ""} / "topologies/ndr-40sw-582ca.topo";
  const bool real = data != nullptr && fs::exists(topology);
  // With no periodic sweep, OpenSM stays out of the measurement.
  const ibpmd::test::Setup setup{.up = {real ? "--topology" : "--hosts",
                                        real ? topology.string() : "582", "--sm-option",
                                        "sweep_interval=0"}};
  return ibpmd::test::run_on_subnet(argv, setup, [&] {
    return ibpmd::mad::test::run(argc, argv, real ? "real topology" : "made-up topology");
  });
}
