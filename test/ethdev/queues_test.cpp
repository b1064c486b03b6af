// Starting, stopping, describing and counting queues.
#include <cstring>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

IBPMD_ON_EACH_PATH(Queues);

TEST_P(Queues, StatisticsCountEachQueueAndStartAgainAfterAReset) {
  connect(with_rss(2, 0), {.tx_queues = 16});
  ASSERT_EQ(rte_eth_stats_reset(sender->id()), 0);
  ASSERT_EQ(rte_eth_xstats_reset(receiver->id()), 0);
  for (std::uint16_t queue = 0; queue < 16; ++queue) {
    sender->send(udp_frames(flow, queue + 1, 100), queue);
    receiver->receive_udp(queue + 1);
  }
  const rte_eth_stats sent = sender->stats();
  EXPECT_EQ(sent.opackets, 136);
  EXPECT_EQ(sent.obytes, 13600);
  for (unsigned queue = 0; queue < 16; ++queue) {
    EXPECT_EQ(sender->xstat("tx_q" + std::to_string(queue) + "_packets"), queue + 1);
  }
  EXPECT_EQ(sender->xstat("tx_q3_bytes"), 400);

  // The sender's announcements arrive as well.
  const rte_eth_stats received = receiver->stats();
  EXPECT_GE(received.ipackets, 136);
  EXPECT_GE(received.ibytes, 13600);
  EXPECT_EQ(receiver->xstat("rx_q0_packets"), received.ipackets);
  ASSERT_EQ(rte_eth_stats_reset(receiver->id()), 0);
  EXPECT_EQ(receiver->stats().ibytes, 0);
}

TEST_P(Queues, EachReasonToDropHasItsOwnCounter) {
  connect();
  const auto expect_counted = [&](const Port& port, const std::string& xstat, rte_mbuf* mbuf) {
    const std::uint64_t before = port.xstat(xstat);
    sender->send({&mbuf, 1});
    EXPECT_TRUE(eventually([&] {
      receiver->poll();
      return port.xstat(xstat) == before + 1;
    })) << xstat
        << "; " << port.describe();
  };
  const auto changed = [&](std::size_t offset, std::uint8_t value) {
    Frame frame = udp_frame(flow, 0);
    frame[offset] = value;
    return pool.mbuf(frame);
  };
  rte_mbuf* wrong_length = pool.mbuf(udp_frame(flow, 0));
  ++wrong_length->pkt_len;
  expect_counted(*sender, "tx_bad_length", wrong_length);
  expect_counted(*sender, "tx_too_short", pool.mbuf(Frame(13)));
  expect_counted(*sender, "tx_ether_type", changed(12, 0x81));
  expect_counted(*sender, "tx_malformed", changed(14, 0x55));
  expect_counted(*sender, "tx_over_path_mtu", pool.mbuf(udp_frame(flow, 0, 3000)));
  expect_counted(*sender, "tx_reflected", pool.mbuf(udp_frame({flow.to, flow.from}, 0)));
  EXPECT_EQ(sender->stats().oerrors, 6);

  std::vector<Mbuf> hoard;
  const Mbuf kept{pool.mbuf(udp_frame(flow, 0, 1000))};
  EXPECT_TRUE(eventually([&] {
    while (rte_mbuf* mbuf = rte_pktmbuf_alloc(pool.get())) hoard.emplace_back(mbuf);
    rte_mbuf* again = kept.get();
    rte_mbuf_refcnt_update(again, 1);
    sender->send({&again, 1});
    receiver->poll();
    return receiver->xstat("rx_no_mbuf") > 0;
  }));
  EXPECT_TRUE(
      eventually([&] { return receiver->stats().rx_nombuf == receiver->xstat("rx_no_mbuf"); }));
  hoard.clear();
  establish(*sender, *receiver, flow);
}

TEST_P(Queues, WithAnEmptyPoolABurstDropsOneBatchAndReturns) {
  connect();
  const PausedAdapter paused;
  // More than once only if this thread is so late that the service polls in its place.
  EXPECT_TRUE(eventually([&] {
    sender->send(udp_frames(flow, 400));
    std::vector<Mbuf> hoard;
    while (rte_mbuf* mbuf = rte_pktmbuf_alloc(pool.get())) hoard.emplace_back(mbuf);
    std::array<rte_mbuf*, 64> burst{};
    rte_eth_rx_burst(receiver->id(), 0, burst.data(), 0);
    ibpmd_sim_step();
    const std::uint64_t before = receiver->stats().rx_nombuf;
    rte_pktmbuf_free_bulk(burst.data(), rte_eth_rx_burst(receiver->id(), 0, burst.data(), 64));
    const std::uint64_t dropped = receiver->stats().rx_nombuf - before;
    hoard.clear();
    while (!receiver->poll().empty()) {
    }
    return dropped == 64;
  })) << receiver->describe();
}

TEST_P(Queues, StopAndStartOneByOne) {
  connect();
  ASSERT_EQ(rte_eth_dev_tx_queue_stop(sender->id(), 0), 0);
  const Mbuf refused{pool.mbuf(udp_frame(flow, 99))};
  rte_mbuf* offered = refused.get();
  EXPECT_EQ(rte_eth_tx_burst(sender->id(), 0, &offered, 1), 0);
  ASSERT_EQ(rte_eth_dev_tx_queue_start(sender->id(), 0), 0);
  expect_traffic();

  ASSERT_EQ(rte_eth_dev_rx_queue_stop(receiver->id(), 0), 0);
  rte_eth_rxq_info info{};
  ASSERT_EQ(rte_eth_rx_queue_info_get(receiver->id(), 0, &info), 0);
  EXPECT_EQ(info.queue_state, RTE_ETH_QUEUE_STATE_STOPPED);
  sender->send(udp_frames(flow, 5, 64, 100));
  EXPECT_TRUE(eventually([&] {
    EXPECT_TRUE(receiver->poll().empty());
    return receiver->stats().imissed >= 5;
  })) << receiver->describe();
  ASSERT_EQ(rte_eth_dev_rx_queue_start(receiver->id(), 0), 0);
  expect_traffic();
}

TEST_P(Queues, ADeferredQueueWaitsToBeStartedAndDescribesItself) {
  connect();
  for (Port* port : {&*sender, &*receiver}) port->stop();
  rte_eth_rxconf receiving{};
  rte_eth_txconf sending{};
  receiving.rx_deferred_start = sending.tx_deferred_start = 1;
  ASSERT_EQ(rte_eth_rx_queue_setup(receiver->id(), 0, 256, 0, &receiving, pool.get()), 0);
  ASSERT_EQ(rte_eth_tx_queue_setup(sender->id(), 0, 128, 0, &sending), 0);
  for (Port* port : {&*sender, &*receiver}) {
    port->start();
    port->wait_link();
  }

  rte_eth_rxq_info rx{};
  rte_eth_txq_info tx{};
  ASSERT_EQ(rte_eth_rx_queue_info_get(receiver->id(), 0, &rx), 0);
  ASSERT_EQ(rte_eth_tx_queue_info_get(sender->id(), 0, &tx), 0);
  EXPECT_EQ(std::tuple(rx.mp, rx.nb_desc, rx.conf.rx_deferred_start, rx.queue_state),
            std::tuple(pool.get(), 256, 1, RTE_ETH_QUEUE_STATE_STOPPED));
  EXPECT_EQ(std::tuple(tx.nb_desc, tx.conf.tx_deferred_start, tx.queue_state),
            std::tuple(128, 1, RTE_ETH_QUEUE_STATE_STOPPED));
  ASSERT_EQ(rte_eth_dev_rx_queue_start(receiver->id(), 0), 0);
  ASSERT_EQ(rte_eth_dev_tx_queue_start(sender->id(), 0), 0);
  establish(*sender, *receiver, flow);

  for (const auto get : {rte_eth_rx_burst_mode_get, rte_eth_tx_burst_mode_get}) {
    rte_eth_burst_mode mode{};
    ASSERT_EQ(get(sender->id(), 0, &mode), 0);
    EXPECT_NE(std::strstr(mode.info, GetParam()), nullptr) << mode.info;
  }
}

TEST_P(Queues, DescriptorStatusFollowsThePackets) {
  connect(with_rss(2, 0), {.tx_descriptors = 64});
  const auto count_sends = [&](int status) {
    int count = 0;
    for (std::uint16_t offset = 0; offset < 64; ++offset) {
      count += rte_eth_tx_descriptor_status(sender->id(), 0, offset) == status ? 1 : 0;
    }
    return count;
  };
  const auto all_sent = [&] {
    rte_eth_tx_done_cleanup(sender->id(), 0, 0);
    return count_sends(RTE_ETH_TX_DESC_DONE) == 64;
  };
  ASSERT_TRUE(eventually(all_sent));
  {
    const PausedAdapter paused;
    sender->send(udp_frames(flow, 10, 1000));
    EXPECT_GE(count_sends(RTE_ETH_TX_DESC_FULL), 10);
    EXPECT_EQ(rte_eth_tx_descriptor_status(sender->id(), 0, 0), RTE_ETH_TX_DESC_DONE);
    EXPECT_EQ(rte_eth_tx_descriptor_status(sender->id(), 0, 63), RTE_ETH_TX_DESC_FULL);
  }
  EXPECT_TRUE(eventually(all_sent));
  EXPECT_EQ(rte_eth_tx_descriptor_status(sender->id(), 0, 64), -EINVAL);

  EXPECT_TRUE(eventually([&] { return rte_eth_rx_queue_count(receiver->id(), 0) >= 10; }));
  EXPECT_EQ(rte_eth_rx_descriptor_status(receiver->id(), 0, 9), RTE_ETH_RX_DESC_DONE);
  EXPECT_EQ(rte_eth_rx_descriptor_status(receiver->id(), 0, 100), RTE_ETH_RX_DESC_AVAIL);
  EXPECT_EQ(rte_eth_rx_descriptor_status(receiver->id(), 1, 0), RTE_ETH_RX_DESC_AVAIL);
  EXPECT_EQ(rte_eth_rx_descriptor_status(receiver->id(), 0, 512), -EINVAL);
}

}  // namespace
}  // namespace ibpmd::test
