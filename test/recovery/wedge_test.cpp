// An adapter that answers no command, but goes on writing to the buffers that it was given.
#include "recovery/traffic.hpp"

namespace ibpmd::test {
namespace {

constexpr std::uint8_t kPoison = 0x5a;

// Takes every mbuf that a pool will give, as the application might, and sees if they stay its own.
class Hoard {
 public:
  explicit Hoard(const Pool& pool) {
    while (rte_mbuf* mbuf = rte_pktmbuf_alloc(pool.get())) {
      std::memset(mbuf->buf_addr, kPoison, mbuf->buf_len);
      mbufs_.push_back(mbuf);
    }
  }
  ~Hoard() { rte_pktmbuf_free_bulk(mbufs_.data(), mbufs_.size()); }

  [[nodiscard]] std::size_t size() const { return mbufs_.size(); }
  [[nodiscard]] std::size_t overwritten() const {
    static const Frame untouched(UINT16_MAX, kPoison);
    return std::ranges::count_if(mbufs_, [](const rte_mbuf* mbuf) {
      return std::memcmp(mbuf->buf_addr, untouched.data(), mbuf->buf_len) != 0;
    });
  }

 private:
  std::vector<rte_mbuf*> mbufs_;
};

class Wedge : public Rig {
 protected:
  static constexpr std::uint64_t kPosted = PortOptions{}.rx_descriptors;

  void have_the_adapter_write() {
    constexpr unsigned kDatagrams = 100;
    const std::uint64_t before = counters_of().received;
    peer->send(udp_frames(kInward, kDatagrams, kLongFrame));
    ASSERT_TRUE(eventually([&] { return counters_of().received >= before + kDatagrams; }));
  }
};

TEST_P(Wedge, UnderLoadItIsReportedAndThePortRecoversByItself) {
  bring_up("command_ms=500");
  Traffic traffic{*port, *pool, *peer, *peer_pool};
  ASSERT_TRUE(traffic.flows());
  inject("wedge");
  ASSERT_TRUE(eventually([&] { return port->xstat("ib_mbufs_quarantined") >= kPosted; }));
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_WEDGED));  // It waits for the step that set that gauge.
  EXPECT_EQ(port->xstat("ib_wedged"), 1);
  EXPECT_EQ(port->xstat("ib_mbufs_held"), 0);
  EXPECT_FALSE(port->link_up());
  EXPECT_STREQ(info_of(*port).link_down_reason,
               "the adapter is wedged: querying the port has not returned");
  EXPECT_EQ(rte_eth_promiscuous_enable(port->id()), 0);

  inject("unwedge");
  ASSERT_TRUE(events->await("recovered"));
  EXPECT_TRUE(traffic.flows());
  EXPECT_EQ(port->xstat("ib_mbufs_quarantined"), 0);
  EXPECT_EQ(port->xstat("ib_wedged"), 0);
  EXPECT_EQ(events->story(), (Words{"recovering", "recovered"}));
}

TEST_P(Wedge, WhatArrivesBetweenTheLastPollAndTheEndOfTheQpIsCounted) {
  bring_up("command_ms=500");
  inject("wedge");
  port->stop();
  const std::uint64_t before = port->xstat("rx_flushed");
  have_the_adapter_write();
  inject("unwedge");
  EXPECT_TRUE(eventually([&] { return port->xstat("rx_flushed") >= before + 100; }))
      << port->describe();
  port->start();
}

TEST_P(Wedge, StopAndCloseReturnAndNoFreeMbufIsWritten) {
  bring_up("command_ms=500");
  inject("wedge");
  EXPECT_LT(time_of([&] { port->stop(); }), kStatedDeadline);
  const std::uint64_t quarantined = port->xstat("ib_mbufs_quarantined");
  EXPECT_GE(quarantined, kPosted);
  EXPECT_EQ(rte_eth_dev_start(port->id()), -ETIMEDOUT);
  EXPECT_EQ(rte_eth_dev_reset(port->id()), -ETIMEDOUT);
  EXPECT_LT(time_of([&] { port->close(); }), kStatedDeadline);
  EXPECT_TRUE(Log::has("mbufs stay in quarantine"));
  {
    const Hoard hoard{*pool};
    EXPECT_EQ(hoard.size(), pool->get()->size - quarantined);
    have_the_adapter_write();
    EXPECT_EQ(hoard.overwritten(), 0);
  }
  inject("unwedge");
  EXPECT_TRUE(eventually([&] { return pool->in_use() == 0; }));
}

TEST_P(Wedge, ThePoolMayBeFreedBeforeTheAdapterAnswers) {
  bring_up("command_ms=500");
  inject("wedge");
  port->close();
  pool->allow_missing_mbufs();
  pool.reset();
  // Without the quarantine, this one would lie exactly where that one did.
  pool = std::make_unique<Pool>();
  const Hoard hoard{*pool};
  have_the_adapter_write();
  inject("unwedge");
  ASSERT_TRUE(eventually([&] { return counters_of().umad_files == 0; }));
  EXPECT_EQ(hoard.overwritten(), 0);
  EXPECT_EQ(pool->in_use(), pool->get()->size);
}

TEST_P(Wedge, AStoppedPortStartsAgainOnceTheAdapterAnswers) {
  bring_up("command_ms=500");
  inject("wedge");
  port->stop();
  inject("unwedge");
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_STOPPED));
  port->start();
  expect_traffic_both_ways();
}

IBPMD_IN_EITHER_MODE(Wedge);

using WedgeOnce = Rig;

TEST_P(WedgeOnce, ProbeAndStartGiveUpAndNameTheStep) {
  inject("wedge");
  EXPECT_THROW(Port{devargs("command_ms=100")}, std::runtime_error);
  EXPECT_TRUE(Log::has("the adapter is wedged: opening the device has not returned"));
  inject("unwedge");

  port = std::make_unique<Port>(devargs("command_ms=500"));
  port->configure(*pool);
  inject("wedge");
  int error = 0;
  EXPECT_LT(time_of([&] { error = rte_eth_dev_start(port->id()); }), kStatedDeadline);
  EXPECT_EQ(error, -ETIMEDOUT);
  EXPECT_TRUE(Log::has("the adapter is wedged: making the queues has not returned"));
  EXPECT_TRUE(pool->all_home());
}

TEST_P(WedgeOnce, AnotherAdapterCarriesOnAndEvenRecovers) {
  bring_up("command_ms=500");
  Port third{"ip=10.0.0.3/24,id=3,dev=" + peer_device(), *peer_pool};
  const Flow flow{.from = "10.0.0.3", .to = "10.0.0.2"};
  inject("wedge");
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_WEDGED));
  establish(third, *peer, flow);
  inject("cq-overrun", peer_device());
  ASSERT_TRUE(eventually([&] { return peer->xstat("ib_resets") != 0; }));
  third.wait_link();
  establish(third, *peer, flow);
  EXPECT_EQ(info_of(*port).state, RTE_PMD_IB_STATE_WEDGED);
}

TEST_P(WedgeOnce, TheKernelsResetEndsIt) {
  bring_up("command_ms=500");
  inject("wedge");
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_WEDGED));
  inject("fatal");
  ASSERT_TRUE(events->await("recovered"));
  expect_traffic_both_ways();
}

IBPMD_IN_ONE_MODE(WedgeOnce);

}  // namespace
}  // namespace ibpmd::test
