// What a close gives back, and what it waits for.
#include <rte_service.h>

#include <future>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

using Closing = PortPair;

bool has_service(const std::string& name) {
  std::uint32_t id = 0;
  return rte_service_get_by_name(name.c_str(), &id) == 0;
}

TEST_F(Closing, GivesTheServicesBackWhileAnLcoreRunsThem) {
  constexpr unsigned kLcore = 1;
  ASSERT_EQ(rte_service_lcore_add(kLcore), 0);
  ASSERT_EQ(rte_service_lcore_start(kLcore), 0);
  EXPECT_TRUE(eventually([] { return rte_service_lcore_may_be_active(kLcore) == 1; }));
  for (int round = 0; round < 3; ++round) {
    Port port{"ip=10.0.0.1/24", pool};
    EXPECT_TRUE(eventually([&] { return ib_info(port).mad_on_service != 0; }));
    port.close();
    // An lcore that is kept from its CPU leaves it to the next close.
    EXPECT_TRUE(eventually([] {
      if (rte_service_get_count() != 0) Port{""}.close();
      return rte_service_get_count() == 0;
    }));
  }
  EXPECT_EQ(rte_service_lcore_stop(kLcore), 0);
  rte_eal_wait_lcore(kLcore);
  EXPECT_EQ(rte_service_lcore_del(kLcore), 0);
}

TEST_F(Closing, ServicesOfAPortThatIsUnpluggedUnclosedGoAtTheNextClose) {
  Port closed{"id=1"};
  Port unplugged{"id=2"};
  ASSERT_TRUE(has_service(closed.name() + "_mad") && has_service(unplugged.name() + "_poller"));
  ASSERT_EQ(rte_eal_hotplug_remove("vdev", unplugged.name().c_str()), 0);
  closed.close();
  EXPECT_EQ(rte_service_get_count(), 0);
}

TEST_F(Closing, DoesNotWaitForEverForAnEventCallback) {
  struct Callback {
    std::promise<void> entered, released;
  } state;
  const auto block = [](std::uint16_t, rte_eth_event_type, void* argument, void*) {
    auto& callback = *static_cast<Callback*>(argument);
    callback.entered.set_value();
    callback.released.get_future().wait();
    return 0;
  };
  Port port{"ip=10.0.0.1/24", pool};
  const std::uint16_t id = port.id();
  ASSERT_EQ(rte_eth_dev_callback_register(id, RTE_ETH_EVENT_ERR_RECOVERING, block, &state), 0);
  const std::future<void> entered = state.entered.get_future();
  ASSERT_EQ(ibpmd_sim_fault((std::string{"h1/"} + ib_info(port).device + " cq-overrun").c_str()),
            0);
  entered.wait();
  EXPECT_EQ(rte_eth_dev_stop(id), 0);
  port.close();
  state.released.set_value();
  // DPDK takes only the id of a valid port.
  const Port next{""};
  ASSERT_EQ(next.id(), id);
  EXPECT_TRUE(eventually([&] {
    return rte_eth_dev_callback_unregister(id, RTE_ETH_EVENT_ERR_RECOVERING, block, &state) == 0;
  }));
}

}  // namespace
}  // namespace ibpmd::test
