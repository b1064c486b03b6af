// Only the application's own calls touch its pools, and a queue returns only mbufs of its own.
#include <rte_malloc.h>

#include "recovery/rig.hpp"

namespace ibpmd::test {
namespace {

class Pools : public Rig {
 protected:
  // Queue 0 has `pool`, and queue 1 `second`.
  void bring_up_two_queues(const std::string& more = "", std::uint64_t offloads = 0) {
    PortOptions two = options();
    two.rx_queues = 2;
    two.conf.rxmode.offloads = offloads;
    two.conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    two.conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_UDP;
    port = std::make_unique<Port>(devargs(more));
    port->configure(*pool, two);
    ASSERT_EQ(rte_eth_rx_queue_setup(port->id(), 1, 512, SOCKET_ID_ANY, nullptr, second->get()), 0);
    port->start();
    start_peer();
  }

  // Reads both queues, and returns how many UDP frames each gave.
  std::array<unsigned, 2> read_both() {
    std::array<unsigned, 2> counts{};
    for (const std::uint16_t queue : {0, 1}) {
      std::array<rte_mbuf*, 32> burst{};
      const unsigned count = rte_eth_rx_burst(port->id(), queue, burst.data(), burst.size());
      for (const rte_mbuf* mbuf : std::span{burst}.first(count)) {
        for (const rte_mbuf* segment = mbuf; segment != nullptr; segment = segment->next) {
          EXPECT_EQ(segment->pool, (queue == 0 ? pool : second)->get());
        }
        const Frame frame = frame_of(mbuf);
        EXPECT_TRUE(!is_udp(frame) || intact_sequence(frame));
        counts[queue] += is_udp(frame);
      }
      rte_pktmbuf_free_bulk(burst.data(), count);
    }
    return counts;
  }

  static std::vector<Frame> many_flows(unsigned count) {
    std::vector<Frame> frames;
    for (Flow flow = kInward; frames.size() < count; ++flow.from_port) {
      frames.push_back(udp_frame(flow, frames.size(), 60 + frames.size() * 97 % 1455));
    }
    return frames;
  }

  // More than the QP has buffers, so they must come back.
  void expect_flows_on_both_queues() {
    std::array<unsigned, 2> total{};
    for (unsigned sent = 50; sent <= 1500; sent += 50) {
      peer->send(many_flows(50));
      ASSERT_TRUE(eventually([&] {
        const auto counts = read_both();
        return (total[0] += counts[0]) + (total[1] += counts[1]) == sent;
      })) << port->describe();
    }
    EXPECT_GT(std::min(total[0], total[1]), 300);
  }

  // Points each mbuf at heap memory, as programs with an allocator of their own do.
  void move_buffers() {
    moved.reset(
        rte_malloc(nullptr, std::size_t{pool->get()->size} * RTE_MBUF_DEFAULT_BUF_SIZE, 64));
    ASSERT_NE(moved, nullptr);
    std::vector<rte_mbuf*> mbufs;
    while (rte_mbuf* mbuf = rte_pktmbuf_alloc(pool->get())) {
      mbuf->buf_addr = static_cast<char*>(moved.get()) + mbufs.size() * mbuf->buf_len;
      mbufs.push_back(mbuf);
    }
    rte_pktmbuf_free_bulk(mbufs.data(), mbufs.size());
  }

  void expect_every_buffer_to_carry_a_packet() {
    for (std::uint32_t first = 0; first < 2000; first += 100) {
      peer->send(udp_frames(kInward, 100, kLongFrame, first));
      std::uint32_t next = first;
      for (const Frame& frame : port->receive_udp(100)) ASSERT_EQ(intact_sequence(frame), next++);
    }
    expect_traffic_both_ways();
    EXPECT_EQ(port->xstat("ib_resets"), 0);
  }

  void TearDown() override {
    port.reset();
    second.reset();
    moved.reset();
    Rig::TearDown();
  }

  std::unique_ptr<Pool> second;
  std::unique_ptr<void, void (*)(void*)> moved{nullptr, rte_free};
};

constexpr PoolOptions kGuarded{.mbufs = 2047, .guarded = true};

TEST_P(Pools, EachQueueReturnsMbufsOfItsOwnPoolAndNoOtherThreadTouchesEither) {
  pool = std::make_unique<Pool>(kGuarded);
  second = std::make_unique<Pool>(kGuarded);
  bring_up_two_queues();
  expect_flows_on_both_queues();
  inject("fatal keep-link 0");
  ASSERT_TRUE(eventually([&] { return port->xstat("ib_resets") == 1 && is_well(); }));
  ASSERT_TRUE(eventually([&] {
    peer->send(udp_frame(kInward, 0));
    return read_both() != std::array{0U, 0U};
  }));
}

TEST_P(Pools, LentChainsAreCopiedIntoBuffersOfAnotherSize) {
  pool = std::make_unique<Pool>(PoolOptions{.buffer_size = 1024 + RTE_PKTMBUF_HEADROOM});
  second = std::make_unique<Pool>(PoolOptions{.mbufs = 255, .buffer_size = 1400});
  bring_up_two_queues("rx_qps=1", RTE_ETH_RX_OFFLOAD_SCATTER);
  expect_flows_on_both_queues();
}

TEST_P(Pools, AQueueThatNobodyReadsBorrowsAQuarterOfTheBuffersAtMost) {
  second = std::make_unique<Pool>(kGuarded);
  bring_up_two_queues("rx_qps=1");
  unsigned received = 0;
  ASSERT_TRUE(eventually([&] {
    peer->send(many_flows(20));
    received += port->poll(0).size();
    return received > 1000 && port->xstat("rx_ring_full") != 0;
  }));
  EXPECT_EQ(rte_eth_rx_queue_count(port->id(), 1), 512 / 4);
  EXPECT_EQ(second->in_use(), 0);
}

TEST_P(Pools, APortThatNobodyReadsKeepsARingOfPacketsAndStillAnswersArp) {
  pool = std::make_unique<Pool>(kGuarded);
  bring_up();
  ASSERT_TRUE(eventually([&] {
    peer->send(udp_frames(kInward, 16));
    return port->xstat("rx_ring_full") > 1000;
  }));
  EXPECT_EQ(rte_eth_rx_queue_count(port->id(), 0), 512);
  peer.reset();
  peer = std::make_unique<Port>(peer_devargs(), *peer_pool);
  peer->send(udp_frame(kInward, 0));
  EXPECT_TRUE(eventually([&] { return peer->stats().opackets == 1; })) << peer->describe();
}

TEST_P(Pools, ASingleProducerSingleConsumerPoolWorks) {
  pool = std::make_unique<Pool>(PoolOptions{.single_threaded = true});
  bring_up();
  expect_every_buffer_to_carry_a_packet();
}

TEST_P(Pools, BuffersThatTheProgramMovedBeforeTheStartWork) {
  pool = std::make_unique<Pool>(PoolOptions{.mbufs = 1023});
  move_buffers();
  bring_up();
  expect_every_buffer_to_carry_a_packet();
}

TEST_P(Pools, BuffersThatTheProgramMovesLaterWork) {
  for (const std::uint64_t offloads : {std::uint64_t{0}, RTE_ETH_RX_OFFLOAD_SCATTER}) {
    events.reset();
    port.reset();
    peer.reset();
    pool = std::make_unique<Pool>(PoolOptions{.mbufs = 1535});
    PortOptions scattering = options();
    scattering.conf.rxmode.offloads = offloads;
    bring_up("", scattering);
    move_buffers();
    expect_every_buffer_to_carry_a_packet();
  }
}

TEST_P(Pools, TheQuarantineOfAStoppedPortIsFreedByItsNextCall) {
  pool = std::make_unique<Pool>(kGuarded);
  bring_up("command_ms=300");
  inject("wedge");
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_WEDGED));
  port->stop();
  EXPECT_EQ(port->xstat("ib_mbufs_quarantined"), pool->in_use());
  inject("unwedge");
  ASSERT_TRUE(eventually([&] { return rte_eth_dev_start(port->id()) == 0; }));
  EXPECT_EQ(port->xstat("ib_mbufs_quarantined"), 0);
}

TEST_P(Pools, AfterCloseTheQuarantineLeavesSuchAPoolAlone) {
  pool = std::make_unique<Pool>(kGuarded);
  pool->allow_missing_mbufs();
  bring_up("command_ms=300");
  inject("wedge");
  ASSERT_TRUE(reaches(RTE_PMD_IB_STATE_WEDGED));
  port->close();
  const unsigned quarantined = pool->in_use();
  EXPECT_GE(quarantined, 512);
  inject("unwedge");
  ASSERT_TRUE(eventually([&] { return counters_of().contexts == 0; }));
  EXPECT_EQ(pool->in_use(), quarantined);
}

IBPMD_IN_EITHER_MODE(Pools);

}  // namespace
}  // namespace ibpmd::test
