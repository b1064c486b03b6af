// What tx_burst takes for a live destination arrives, in order, and what is lost is counted.
#include <fmt/core.h>

#include <numeric>

#include "recovery/rig.hpp"

namespace ibpmd::test {
namespace {

using Numbers = std::vector<std::uint32_t>;

Numbers numbers_below(std::uint32_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Flow to_host(const std::string& address) { return {.from = kOutward.from, .to = address}; }

class Delivery : public Rig {
 protected:
  // Offers the frames once, and returns how many were taken.
  std::size_t offer(std::span<const Frame> frames) {
    std::vector<rte_mbuf*> mbufs;
    for (const Frame& frame : frames) mbufs.push_back(pool->mbuf(frame));
    const std::uint16_t taken = rte_eth_tx_burst(port->id(), 0, mbufs.data(), mbufs.size());
    rte_pktmbuf_free_bulk(mbufs.data() + taken, mbufs.size() - taken);
    return taken;
  }

  void listen() {
    for (auto frames = peer->poll(); !frames.empty(); frames = peer->poll()) {
      for (const Frame& frame : frames) {
        if (const auto number = intact_sequence(frame)) arrived.push_back(*number);
      }
    }
  }

  // As fast as the queue takes them, but no more at once than the peer's ring holds.
  void stream(std::span<const Frame> frames) {
    const std::size_t end = arrived.size() + frames.size();
    ASSERT_TRUE(eventually([&] {
      listen();
      const std::size_t under_way = end - frames.size() - arrived.size();
      const std::size_t room = kPeerDescriptors / 2 - std::min(under_way, kPeerDescriptors / 2);
      frames = frames.subspan(offer(frames.first(std::min({frames.size(), room, kLargestBurst}))));
      return arrived.size() >= end;
    })) << port->describe()
        << '\n'
        << peer->describe();
  }

  void bring_up_with_roomy_peer(const std::string& more = "") {
    port = std::make_unique<Port>(devargs(more), *pool, options());
    peer = std::make_unique<Port>(peer_devargs() + ",group=239.1.1.1", *peer_pool,
                                  PortOptions{.rx_descriptors = kPeerDescriptors});
    events = std::make_unique<Events>(port->id());
  }

  [[nodiscard]] std::uint64_t output_errors() const { return port->stats().oerrors; }

  static constexpr std::size_t kPeerDescriptors = 2048;
  static constexpr std::size_t kLargestBurst = 512;
  Numbers arrived;
};

TEST_P(Delivery, AFirstBurstThatIsLargerThanTheWaitingRoomArrivesInOrder) {
  bring_up_with_roomy_peer();
  stream(udp_frames(kOutward, 1000, 1514));
  EXPECT_EQ(arrived, numbers_below(1000));
  EXPECT_EQ(output_errors(), 0);
  EXPECT_EQ(port->stats().opackets, 1000);
}

TEST_P(Delivery, AFirstBurstToAGroupArrivesInOrder) {
  bring_up_with_roomy_peer();
  ASSERT_TRUE(eventually([&] {
    std::array<rte_pmd_ib_group, 8> groups{};
    const int count = rte_pmd_ib_get_groups(peer->id(), groups.data(), groups.size());
    return std::ranges::count(groups, 1, &rte_pmd_ib_group::joined) == count;
  }));
  stream(udp_frames(to_host("239.1.1.1"), 1000, 1514));
  EXPECT_EQ(arrived, numbers_below(1000));
}

TEST_P(Delivery, TheServiceSendsWhatWaitsInAQueueThatMakesNoMoreCalls) {
  bring_up_with_roomy_peer();
  EXPECT_EQ(offer(udp_frames(kOutward, 300, 1514)), 300);
  EXPECT_TRUE(eventually([&] { return listen(), arrived.size() == 300; })) << port->describe();
  EXPECT_EQ(arrived, numbers_below(300));
}

TEST_P(Delivery, TheServiceMakesRoomInARingThatIsFullOfSentMbufs) {
  bring_up_with_roomy_peer();
  stream(udp_frames(kOutward, 2));
  std::vector<Frame> frames = udp_frames(kOutward, 500, kLongFrame, 2);
  for (const Frame& frame : udp_frames(to_host("10.0.0.3"), 100, 64, 502)) frames.push_back(frame);
  ASSERT_TRUE(eventually([&] {
    return rte_eth_tx_done_cleanup(port->id(), 0, 0),
           rte_eth_tx_descriptor_status(port->id(), 0, 511) == RTE_ETH_TX_DESC_DONE;
  }));
  EXPECT_EQ(offer(frames), 600);
  // Only now, so that the last hundred have had to wait.
  ASSERT_EQ(rte_pmd_ib_add_address(peer->id(), "10.0.0.3/24"), 0);
  EXPECT_TRUE(eventually([&] { return listen(), arrived.size() == 602; })) << port->describe();
  EXPECT_EQ(arrived, numbers_below(602));
}

TEST_P(Delivery, DeadHostsTakeNoRoomFromALiveOne) {
  bring_up_with_roomy_peer();
  for (const char* dead : {"10.0.0.8", "10.0.0.9"}) {
    const std::vector<Frame> flood = udp_frames(to_host(dead), 32, 1514);
    const std::uint64_t before = output_errors();
    ASSERT_TRUE(eventually([&] { return offer(flood), output_errors() > before; }));
  }
  stream(udp_frames(kOutward, 200, 1514));
  EXPECT_EQ(arrived, numbers_below(200));
}

TEST_P(Delivery, NothingIsTakenUntilThePortHasJoinedAgainAndThenAllArrives) {
  bring_up_with_roomy_peer();
  stream(udp_frames(kOutward, 1));
  inject("mad-delay 20");
  inject("fatal keep-link 0");
  ASSERT_TRUE(events->await("recovering"));
  rte_eth_stats_reset(port->id());
  stream(udp_frames(kOutward, 999, 1514, 1));
  EXPECT_EQ(arrived, numbers_below(1000));
  EXPECT_EQ(port->xstat("tx_link_down"), 0);
}

TEST_P(Delivery, WaitingPacketsSurviveAReset) {
  bring_up_with_roomy_peer();
  inject("mad-delay 30000");
  EXPECT_EQ(offer(udp_frames(kOutward, 100)), 100);
  inject("cq-overrun");
  ASSERT_TRUE(events->await("recovering"));
  inject("clear");
  EXPECT_TRUE(eventually([&] { return listen(), arrived.size() == 100; })) << port->describe();
  EXPECT_EQ(arrived, numbers_below(100));
}

TEST_P(Delivery, AStopLetsPostedAndWaitingPacketsFinish) {
  bring_up_with_roomy_peer();
  for (const std::uint32_t first : {0, 300}) {
    if (first != 0) stream(udp_frames(kOutward, 1, 64, first - 1));
    EXPECT_EQ(offer(udp_frames(kOutward, 299, kLongFrame, first)), 299);
    port->stop();
    EXPECT_TRUE(eventually([&] { return listen(), arrived.size() == first + 299; }));
    port->start();
  }
  EXPECT_EQ(arrived, numbers_below(599));
  EXPECT_EQ(output_errors(), 0);
}

TEST_P(Delivery, WhatAResetOrAStopLosesIsCountedAsLostAndNotAsSent) {
  bring_up_with_roomy_peer();
  for (const bool by_reset : {true, false}) {
    stream(udp_frames(kOutward, 1));
    ASSERT_TRUE(eventually(
        [&] { return rte_eth_tx_descriptor_status(port->id(), 0, 511) == RTE_ETH_TX_DESC_DONE; }));
    rte_eth_stats_reset(port->id());
    ibpmd_sim_pause();
    EXPECT_EQ(offer(udp_frames(kOutward, 77, kLongFrame)), 77);
    if (by_reset) {
      inject("fatal keep-link 0");
      ASSERT_TRUE(
          eventually([&] { return port->xstat("tx_flushed") >= 77 && port->stats().obytes == 0; }));
    } else {
      port->stop();
    }
    ibpmd_sim_resume();
    const rte_eth_stats stats = port->stats();
    EXPECT_EQ(std::tuple(stats.opackets, stats.obytes, stats.oerrors), std::tuple(0, 0, 77));
  }
}

TEST_P(Delivery, PacketsThatHadArrivedAreDeliveredAfterAReset) {
  bring_up();
  peer->send(udp_frames(kInward, 100));
  ASSERT_TRUE(eventually([&] { return rte_eth_rx_queue_count(port->id(), 0) >= 100; }));
  inject("fatal keep-link 0");
  ASSERT_TRUE(events->await("recovered"));
  EXPECT_EQ(intact_sequence(port->receive_udp(100).back()), 99);
}

TEST_P(Delivery, ARecoveryNeedsNoMbufFromThePool) {
  bring_up();
  inject("remove");
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_REOPENING));
  std::vector<rte_mbuf*> hoard;
  while (rte_mbuf* mbuf = rte_pktmbuf_alloc(pool->get())) hoard.push_back(mbuf);
  inject("add");
  EXPECT_TRUE(eventually([&] { return is_well(); }));
  rte_pktmbuf_free_bulk(hoard.data(), hoard.size());
  expect_traffic_both_ways();
}

TEST_P(Delivery, APortThatReadsABacklogSlowlyStillHearsArp) {
  bring_up();
  peer->send(udp_frames(kInward, 400));
  ASSERT_TRUE(eventually([&] { return rte_eth_rx_queue_count(port->id(), 0) >= 400; }));
  const std::uint64_t known = port->xstat("ib_neighbours");
  // A burst without room takes nothing, so the backlog stays.
  const auto read_nothing = [&] { rte_eth_rx_burst(port->id(), 0, nullptr, 0); };
  read_nothing();
  ASSERT_EQ(rte_pmd_ib_add_address(peer->id(), "10.0.0.3/24"), 0);
  EXPECT_TRUE(eventually([&] { return read_nothing(), port->xstat("ib_neighbours") > known; }));
}

IBPMD_IN_EITHER_MODE(Delivery);

class LinkDown : public Delivery {};

TEST_P(LinkDown, SendsAreRefusedAtFirstAndLaterTakenAndCounted) {
  bring_up();
  const Instant pulled = Clock::now();
  inject("link-down");
  // Its link has no QP at all.
  ASSERT_EQ(rte_eth_dev_set_link_down(peer->id()), 0);
  port->wait_link(false);
  ASSERT_TRUE(eventually([&] { return offer(udp_frames(kOutward, 5)) == 5; }));
  EXPECT_GE(Clock::now() - pulled, 10s);
  EXPECT_EQ(port->xstat("tx_link_down"), 5);
  peer->send(udp_frames(kInward, 3));
  EXPECT_EQ(peer->xstat("tx_link_down"), 3);

  inject("link-up");
  ASSERT_EQ(rte_eth_dev_set_link_up(peer->id()), 0);
  expect_traffic_both_ways();
}

IBPMD_IN_ONE_MODE(LinkDown);

}  // namespace
}  // namespace ibpmd::test
