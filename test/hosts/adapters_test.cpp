// The driver under udev, beside other users of libibverbs, and on adapters that lack a feature.
#include <fmt/core.h>
#include <infiniband/verbs.h>
#include <malloc.h>

#include "hosts/devices.hpp"
#include "recovery/rig.hpp"

namespace ibpmd::test {
namespace {

using VerbsContext = std::unique_ptr<ibv_context, int (*)(ibv_context*)>;

VerbsContext open_verbs(const std::string& name) {
  const std::unique_ptr<ibv_device* [], void (*)(ibv_device**)> list {
    ibv_get_device_list(nullptr), ibv_free_device_list
  };
  for (std::size_t index = 0; list[index] != nullptr; ++index) {
    if (name == list[index]->name) return {ibv_open_device(list[index]), ibv_close_device};
  }
  throw std::runtime_error{"there is no " + name};
}

class Adapters : public testing::Test {
 protected:
  static std::string on(const std::string& device, const std::string& more = "") {
    return fmt::format("ip=10.0.0.1/24,dev={},{}", device, more);
  }

  void expect_traffic(Port& port) {
    EXPECT_TRUE(eventually([&] { return port.link_up(); }));
    establish(port, peer, kOutward);
    port.send(udp_frame(kOutward, 7, kLongFrame));
    EXPECT_EQ(intact_sequence(peer.receive_udp(1).back()), 7U);
    establish(peer, port, kInward);
    peer.send(udp_frame(kInward, 8, kLongFrame));
    EXPECT_EQ(intact_sequence(port.receive_udp(1).back()), 8U);
  }

  Log log;
  const Pool pool, peer_pool;
  Port peer{"ip=10.0.0.2/24,dev=" + kOrdinary, peer_pool};
};

// Gives the spare device another name while it lives.
struct Renamed {
  explicit Renamed(std::string new_name) : name{std::move(new_name)} {
    inject("rename " + name, kSpare);
  }
  Renamed(const Renamed&) = delete;
  ~Renamed() { EXPECT_NO_THROW(inject("rename " + kSpare, name)); }
  std::string name;
};

TEST_F(Adapters, OneThatUdevRenamesAfterWeHaveListedItIsRecoveredAgain) {
  Port port{on(kSpare), pool};
  const Events events{port.id()};
  inject("fatal", kSpare);
  ASSERT_TRUE(events.await("recovered"));
  const Renamed renamed{"ibp9s0"};
  EXPECT_NE(open_verbs(kSpare), nullptr) << "libibverbs should still have the old name";

  inject("cq-overrun", renamed.name);
  ASSERT_TRUE(events.await("recovered", 2));
  EXPECT_EQ(info_of(port).device, renamed.name);
  expect_traffic(port);
}

TEST_F(Adapters, ARunningPortFollowsARenameWithoutAReset) {
  Port port{on(kSpare), pool};
  const Renamed renamed{"ibp9s0"};
  EXPECT_TRUE(eventually([&] { return info_of(port).device == renamed.name; }));
  inject("link-down", renamed.name);  // The P_Key table is read again.
  port.wait_link(false);
  inject("link-up", renamed.name);
  expect_traffic(port);
  EXPECT_EQ(port.xstat("ib_resets"), 0U);

  EXPECT_EQ(info_of(Port{"id=1,dev=" + renamed.name}).port_guid, info_of(port).port_guid);
  EXPECT_THROW(Port{"id=1,dev=" + kSpare}, std::runtime_error);
}

TEST_F(Adapters, WithoutThreadDomainsTheDirectPathWorksAndNoCableIsNoObstacle) {
  ibv_td_init_attr attributes{};
  ASSERT_EQ(ibv_alloc_td(open_verbs(kNoWriteCombining).get(), &attributes), nullptr);

  inject("link-down", kNoWriteCombining);
  Port port{on(kNoWriteCombining)};
  port.configure(pool, {.tx_queues = 4});
  port.start();
  EXPECT_FALSE(port.link_up());
  inject("link-up", kNoWriteCombining);
  expect_traffic(port);
  EXPECT_EQ(info_of(port).path, RTE_PMD_IB_PATH_DIRECT);
  for (std::uint16_t queue = 0; queue < 4; ++queue) {
    port.send(udp_frames(kOutward, 100), queue);
    EXPECT_EQ(intact_sequence(peer.receive_udp(100).back()), 99U);
  }
}

TEST_F(Adapters, OneThatRequiresRelaxedOrderingGetsItForAllMemory) {
  for (const char* arguments : {"", "path=verbs", "relaxed_ordering=1"}) {
    SCOPED_TRACE(arguments);
    Port port{on(kRelaxedRequired, arguments), pool};
    expect_traffic(port);
    // A pool that the port meets only when it sends is registered then.
    const Pool other;
    EXPECT_TRUE(eventually([&] {
      const std::uint64_t copied = port.xstat("tx_copied");
      rte_mbuf* mbuf = other.mbuf(udp_frame(kOutward, 1, kLongFrame));
      port.send(std::span{&mbuf, 1});
      peer.receive_udp(1);
      return port.xstat("tx_copied") == copied;
    }));
    port.close();
  }
  EXPECT_FALSE(Log::has("without relaxed ordering"));
}

TEST_F(Adapters, OneThatRequiresRelaxedOrderingStartsBeforeTheSelfCheckCanRun) {
  inject("link-down", kRelaxedRequired);
  Port port{on(kRelaxedRequired)};
  port.configure(pool);
  EXPECT_EQ(rte_eth_dev_start(port.id()), 0);
  inject("link-up", kRelaxedRequired);
  expect_traffic(port);
}

TEST_F(Adapters, RelaxedOrderingThatIsRefusedOrDoesNotWorkIsGivenUpAndTheLogSaysSo) {
  for (const std::string& device : {kRelaxedRefused, kRelaxedBroken}) {
    for (const auto& [arguments, path] :
         {std::pair{"", RTE_PMD_IB_PATH_DIRECT}, {"path=verbs", RTE_PMD_IB_PATH_VERBS}}) {
      SCOPED_TRACE(device + arguments);
      Log::clear();
      Port port{on(device, arguments), pool};
      EXPECT_TRUE(Log::has("without relaxed ordering"));
      EXPECT_EQ(info_of(port).path, path);

      const Events events{port.id()};
      inject("cq-overrun", device);  // The choice outlives the device's context.
      ASSERT_TRUE(events.await("recovered"));
      expect_traffic(port);
    }
  }
}

TEST_F(Adapters, AnOrderingThatTheUserInsistsOnIsUsedOrFailsTheStartWithTheFix) {
  for (const auto& [device, value] : {std::pair{kRelaxedRequired, 0}, {kRelaxedRefused, 1}}) {
    Log::clear();
    Port port{on(device, fmt::format("relaxed_ordering={}", value))};
    port.configure(pool);
    EXPECT_EQ(rte_eth_dev_start(port.id()), -EINVAL);
    EXPECT_TRUE(Log::has("relaxed_ordering=auto")) << device;
  }
  Port strict{on(kRelaxedBroken, "relaxed_ordering=0"), pool};
  expect_traffic(strict);
}

TEST_F(Adapters, XdrShowsItsWholeSpeed) {
  ibv_port_attr attributes{};
  ASSERT_EQ(ibv_query_port(open_verbs(kOrdinary).get(), 1, &attributes), 0);
  EXPECT_EQ(attributes.active_speed, 128) << "verbs should say NDR, as Linux does";
  rte_eth_link link{};
  ASSERT_EQ(rte_eth_link_get_nowait(peer.id(), &link), 0);
  EXPECT_EQ(link.link_speed, 800'000U);
  EXPECT_EQ(info_of(peer).lane_mbps, 200'000U);
}

// main() lists the devices before the driver is loaded.
TEST_F(Adapters, AResetLeaksNothingThoughAnotherListedTheDevicesFirst) {
  const VerbsContext context = open_verbs(kSpare);
  ibv_pd* const domain = ibv_alloc_pd(context.get());
  Port port{on(kSpare, "reset_limit=0"), pool, {.rx_descriptors = 1024, .tx_descriptors = 4096}};
  const Events events{port.id()};
  auto heap_after_reset = [&, resets = 0U]() mutable {
    inject("fatal silent keep-link", kSpare);
    EXPECT_TRUE(events.await("recovered", ++resets));
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
  };
  const std::size_t first = heap_after_reset();
  heap_after_reset();
  EXPECT_LT(heap_after_reset(), first + 512 * 1024) << "one send ring is that large";
  EXPECT_EQ(ibv_dealloc_pd(domain), 0);
}

}  // namespace
}  // namespace ibpmd::test

int main(int argc, char** argv) {
  using namespace ibpmd::test;
  if (getenv("IBPMD_SIM_HOST") != nullptr) {
    // libibverbs reads the variable only now, as if net_mlx5 or the application had come first.
    unsetenv("RDMAV_ALLOW_DISASSOC_DESTROY");
    ibv_free_device_list(ibv_get_device_list(nullptr));
  }
  Setup setup{.up = {"--rate", "XDR", "--set", "h1:devices=7"}, .fork_protection = false};
  for (const auto& [device, property] : {std::pair{kNoWriteCombining, "no-write-combining"},
                                         {kRelaxedRequired, "relaxed-ordering=required"},
                                         {kRelaxedRefused, "relaxed-ordering=refused"},
                                         {kRelaxedBroken, "relaxed-ordering=broken"},
                                         {kMultiPlane, "multi-plane"}}) {
    setup.up.insert(setup.up.end(), {"--set", fmt::format("h1/{}:{}", device, property)});
  }
  return run_tests(argc, argv, setup);
}
