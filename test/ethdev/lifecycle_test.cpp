// Nothing is left behind, however often a port is restarted, plugged or forked.
#include <malloc.h>
#include <rte_malloc.h>
#include <rte_service.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "ethdev/fixture.hpp"

static bool is_forked_child = false;

// A child has none of the other threads, so what only their stacks point to would look leaked.
extern "C" int __lsan_is_turned_off() { return is_forked_child ? 1 : 0; }

namespace ibpmd::test {
namespace {

using Lifecycle = PortPair;
using Holdings = std::map<std::string, std::uint64_t>;

Holdings holdings() {
  const auto entries = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator{folder}, {});
  };
  rte_malloc_socket_stats heap{};
  rte_malloc_get_socket_stats(0, &heap);
  Holdings all = {{"descriptors", entries("/proc/self/fd")},
                  {"threads", entries("/proc/self/task")},
                  {"DPDK allocations", heap.alloc_count},
                  {"DPDK services", rte_service_get_count()}};
  const ibpmd_sim_counters counters = adapter_counters();
#define IBPMD_HOLDING(name) all[#name] = counters.name;
  IBPMD_SIM_RESOURCES(IBPMD_HOLDING)
#undef IBPMD_HOLDING
  return all;
}

// Runs `round` a few times to fill what is set up lazily, then `rounds` times more.
void expect_level(unsigned rounds, auto round) {
  for (unsigned i = 0; i < 4; ++i) round(i);
  const Holdings before = holdings();
  const std::size_t heap_before = mallinfo2().uordblks;
  for (unsigned i = 0; i < rounds && !testing::Test::HasFailure(); ++i) round(i);
  const auto no_more_than_before = [&] {
    return std::ranges::all_of(holdings(),
                               [&](const auto& now) { return now.second <= before.at(now.first); });
  };
  EXPECT_TRUE(eventually(no_more_than_before))
      << testing::PrintToString(holdings()) << " from " << testing::PrintToString(before);
  // Meson turns malloc's thread caches off. LeakSanitizer is the judge of smaller losses.
  EXPECT_LT(mallinfo2().uordblks, heap_before + (128 << 10));
}

void send_and_hear(Port& from, Port& to, const Flow& flow, std::uint32_t round) {
  from.send(udp_frames(flow, 4, 1000, round * 4));
  EXPECT_EQ(intact_sequence(to.receive_udp(4).back()), round * 4 + 3);
  from.send(udp_frames(flow, 4, 1000));  // The driver still holds these at the stop.
  to.receive_udp(4);
}

TEST_F(Lifecycle, AThousandRoundsOfConfigureStartTrafficAndStop) {
  const Pool own{{.mbufs = 2047}};
  receiver.emplace("ip=10.0.0.2/24,id=2", pool);
  Port port{"ip=10.0.0.1/24,id=1"};
  const Flow back{.from = flow.to, .to = flow.from};
  expect_level(1000, [&](unsigned round) {
    PortOptions options = with_rss(1 + round % 4, RTE_ETH_RSS_TCP);  // UDP stays on queue 0.
    options.tx_queues = 1 + round % 2;
    options.rx_descriptors = options.tx_descriptors = 64 << round % 2;
    port.configure(own, options);
    port.start();
    port.wait_link();
    send_and_hear(port, *receiver, flow, round);
    // The peer may not have heard of the new QPN yet.
    EXPECT_TRUE(eventually([&] {
      receiver->send(udp_frames(back, 2));
      return std::ranges::any_of(port.poll(), is_udp);
    })) << port.describe();
    receiver->send(udp_frames(back, 2));  // These are unread at the stop.
    port.stop();
    EXPECT_EQ(own.in_use(), 0) << "round " << round;
  });
}

TEST_F(Lifecycle, AHundredRoundsOfAttachAndDetach) {
  const Pool own{{.mbufs = 2047}};
  receiver.emplace("ip=10.0.0.2/24,id=2", pool);
  expect_level(100, [&](unsigned round) {
    Port port{round % 2 == 0 ? "ip=10.0.0.1/24,path=direct" : "ip=10.0.0.1/24,path=verbs", own};
    send_and_hear(port, *receiver, flow, round);
    if (round % 4 < 2) {  // Unplugged as it runs, without a stop or a close.
      EXPECT_EQ(rte_eal_hotplug_remove("vdev", port.name().c_str()), 0);
    }
    port.close();
    EXPECT_EQ(own.in_use(), 0) << "round " << round;
  });
  receiver.reset();
  const ibpmd_sim_counters left = adapter_counters();
#define IBPMD_NONE_LEFT(name) EXPECT_EQ(left.name, 0) << #name;
  IBPMD_SIM_RESOURCES(IBPMD_NONE_LEFT)
#undef IBPMD_NONE_LEFT
}

TEST_F(Lifecycle, ChildProcessesLeaveTheParentAlone) {
  connect();
  const Holdings before = holdings();
  sender->send(udp_frames(flow, 100, 1000));
  EXPECT_EQ(std::system("true"), 0);
  std::fflush(nullptr);
  const pid_t child = fork();
  is_forked_child = child == 0;
  if (is_forked_child) std::exit(0);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);

  EXPECT_EQ(intact_sequence(receiver->receive_udp(100).back()), 99);
  expect_traffic(100);
  for (const char* kind : {"contexts", "qps", "cqs", "mrs", "attachments", "umad_files"}) {
    EXPECT_GE(holdings().at(kind), before.at(kind)) << kind;
  }
  EXPECT_EQ(ib_info(*sender).resets + ib_info(*receiver).resets, 0);
}

}  // namespace
}  // namespace ibpmd::test
