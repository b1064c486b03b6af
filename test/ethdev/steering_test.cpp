// A receive QP for each queue: senders steer, other peers are pinned, and RSS is exact regardless.
#include <fmt/core.h>

#include <random>

#include "ethdev/fixture.hpp"
#include "ibpmd/base/bytes.hpp"

namespace ibpmd::test {
namespace {

constexpr unsigned kTableSize = 512;

class Steering : public OnEachPath {
 protected:
  void start(std::uint16_t queues, const std::string& more = "") {
    PortOptions options = with_rss(queues);
    options.rx_descriptors = queues > 8 ? 64 : 256;
    options.conf.rx_adv_conf.rss_conf.rss_key = key.data();
    options.conf.rx_adv_conf.rss_conf.rss_key_len = key.size();
    for (unsigned entry = 0; entry < kTableSize; ++entry) table[entry] = entry % queues;
    receiver.reset();
    receiver.emplace("ip=10.0.0.2/24,ip=fd00::2/64,id=2" + more_devargs() + more, pool, options);
    if (!sender) sender.emplace("ip=10.0.0.1/24,ip=fd00::1/64,id=1" + more_devargs(), pool);
    // What is sent before the sender has read the announcement is lost.
    ASSERT_TRUE(eventually([&] { return sender_knows_receiver(); }));
  }

  bool sender_knows_receiver() {
    std::array<rte_pmd_ib_neighbour, 4> known{};
    const int count = rte_pmd_ib_get_neighbours(sender->id(), known.data(), known.size());
    return std::all_of(known.begin(), known.begin() + count, [&](const auto& neighbour) {
      return neighbour.qpn == ib_info(*receiver).qpn;
    });
  }

  void send_flows(unsigned first, unsigned count) {
    std::vector<Frame> frames;
    for (packet.from_port = first; packet.from_port != first + count; ++packet.from_port) {
      frames.push_back(packet.frame());
    }
    sender->send(frames);
  }

  // Each must come on the queue that the key and the table name.
  void expect_flows(unsigned count) {
    for (unsigned arrived = 0; arrived < count; ++arrived) {
      std::uint16_t queue = 0;
      const Mbuf mbuf = receive_data(*receiver, &queue);
      packet.from_port = load_be<std::uint16_t>(&frame_of(mbuf.get())[14 + packet.l3_length()]);
      const std::uint32_t hash = reference_hash(key, packet, true);
      ASSERT_EQ(mbuf->hash.rss, hash);
      ASSERT_EQ(queue, table[hash % kTableSize]);
    }
  }

  // Returns how many of them crossed from another queue's QP.
  std::uint64_t carry(unsigned flows) {
    const std::uint64_t before = receiver->xstat("rx_crossed");
    for (unsigned first = 0; first < flows; first += 50) {
      send_flows(1000 + first, 50);
      expect_flows(50);
    }
    return receiver->xstat("rx_crossed") - before;
  }

  bool comes_to_be_steered() {
    return eventually([&] { return carry(200) == 0; });
  }

  void set_table() {
    std::array<rte_eth_rss_reta_entry64, kTableSize / 64> groups{};
    for (unsigned entry = 0; entry < kTableSize; ++entry) {
      groups[entry / 64].mask = ~std::uint64_t{0};
      groups[entry / 64].reta[entry % 64] = table[entry];
    }
    ASSERT_EQ(rte_eth_dev_rss_reta_update(receiver->id(), groups.data(), kTableSize), 0);
  }

  void set_key() {
    rte_eth_rss_conf conf{};
    conf.rss_key = key.data();
    conf.rss_key_len = key.size();
    conf.rss_hf = RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP;
    ASSERT_EQ(rte_eth_dev_rss_hash_update(receiver->id(), &conf), 0);
  }

  Packet packet;
  RssKey key = random_rss_key(1);
  std::array<std::uint16_t, kTableSize> table{};
};
INSTANTIATE_TEST_SUITE_P(, Steering, testing::Values("direct", "verbs"),
                         [](const auto& path) { return path.param; });

TEST_P(Steering, EachFlowArrivesOnTheQpOfItsQueue) {
  start(8);
  EXPECT_EQ(receiver->xstat("ib_rx_qps"), 8);
  for (const Packet& shape : {Packet{}, Packet{.from = "fd00::1", .to = "fd00::2"}}) {
    packet = shape;
    ASSERT_TRUE(comes_to_be_steered()) << receiver->describe();
    rte_eth_xstats_reset(receiver->id());
    carry(1000);
    for (unsigned qp = 0; qp < 8; ++qp) {
      EXPECT_NEAR(receiver->xstat(fmt::format("rx_qp{}_packets", qp)), 125, 50) << qp;
    }
  }
}

TEST_P(Steering, SixtyFourQueuesAndFewerQpsThanQueuesWorkAlike) {
  start(64);
  EXPECT_EQ(ib_info(*receiver).rx_qps, 64);
  EXPECT_TRUE(comes_to_be_steered());
  start(6, ",rx_qps=4");
  EXPECT_EQ(ib_info(*receiver).rx_qps, 4);
  EXPECT_TRUE(comes_to_be_steered());
}

TEST_P(Steering, ANewKeyOrTableHoldsAtOnceLosesNothingAndReachesTheSender) {
  start(4);
  ASSERT_TRUE(comes_to_be_steered());
  std::mt19937 random{7};
  for (unsigned round = 0; round < 4; ++round) {
    // These leave by the old rules, and are sorted by the new.
    const PausedAdapter paused;
    send_flows(1000, 100);
    if (round % 2 == 0) {
      key = random_rss_key(round + 2);
      set_key();
    } else {
      for (std::uint16_t& queue : table) queue = random() % 4;
      set_table();
    }
    ibpmd_sim_resume();
    expect_flows(100);
    EXPECT_TRUE(comes_to_be_steered()) << round;
  }
  EXPECT_EQ(receiver->stats().imissed, 0);
}

TEST_P(Steering, NothingGoesOnToTheOldQpsOfAPeerThatRestartsWithOtherQueues) {
  for (const std::uint16_t queues : {8, 3, 1, 4}) {
    start(queues);
    const std::uint64_t lost = adapter_counters().dropped_no_qp;
    EXPECT_TRUE(comes_to_be_steered()) << queues;
    EXPECT_EQ(adapter_counters().dropped_no_qp, lost) << queues;
  }
}

TEST_P(Steering, ItResumesAfterAReset) {
  start(4);
  ASSERT_TRUE(comes_to_be_steered());
  const std::uint32_t old_qpn = ib_info(*receiver).qpn;
  ASSERT_EQ(ibpmd_sim_fault("h1/mlx5_0 fatal"), 0);
  ASSERT_TRUE(eventually([&] {
    return ib_info(*receiver).qpn != old_qpn && receiver->link_up() && sender->link_up() &&
           sender->xstat("ib_resets") != 0 && ib_info(*sender).state == RTE_PMD_IB_STATE_RUNNING &&
           sender_knows_receiver();
  }));
  EXPECT_TRUE(comes_to_be_steered());
}

TEST_P(Steering, AQueueGetsItsPacketsFromTheQpsOfQueuesThatNobodyReads) {
  start(4);
  ASSERT_TRUE(comes_to_be_steered());
  const PausedAdapter paused;
  sender->send(udp_frames(flow, 1));
  for (unsigned port = 0; port < 99; ++port) {
    flow.from_port = port;
    sender->send(udp_frame(flow, port));
  }
  table.fill(2);
  set_table();
  ibpmd_sim_resume();
  EXPECT_EQ(receiver->receive_udp(100, 2).size(), 100);
  EXPECT_GT(receiver->xstat("rx_crossed"), 50);
}

class AdapterChoices : public PortPair {
 protected:
  std::string more_devargs() const override { return devargs; }

  // For each packet of 512 bytes.
  std::uint64_t wqe_bytes() {
    const std::uint64_t before = adapter_counters().send_wqe_bytes;
    expect_traffic(320, 512);
    return (adapter_counters().send_wqe_bytes - before) / 320 / 16 * 16;
  }

  std::string devargs;
};

TEST_F(AdapterChoices, ASendTakesOneBlockWhereTheAdapterAllowsIt) {
  connect();
  EXPECT_EQ(ib_info(*sender).compact_av, 1);
  EXPECT_EQ(wqe_bytes(), 64);
  for (const char* other : {",compact_av=0", ",dev=mlx5_1"}) {
    receiver.reset();
    devargs = other;
    connect();
    EXPECT_EQ(ib_info(*sender).compact_av, 0) << other;
    EXPECT_EQ(ib_info(*sender).path, RTE_PMD_IB_PATH_DIRECT) << other;
    EXPECT_EQ(wqe_bytes(), 128) << other;
  }
}

TEST_F(AdapterChoices, AReceiveHasOnePointerWhereNoDatagramCanStopTheQp) {
  const Pool small{{.buffer_size = 1600 + RTE_PKTMBUF_HEADROOM}};
  const Pool large{{.buffer_size = 4096 + RTE_PKTMBUF_HEADROOM}};
  const struct {
    const char* devargs;
    const Pool& pool;
    bool one_pointer;
  } cases[] = {{"", small, false},
               {"", large, true},
               {",dev=mlx5_2", small, true},
               {",dev=mlx5_2,one_pointer=0", small, false}};
  sender.emplace("ip=10.0.0.1/24,id=1", pool);
  for (const auto& each : cases) {
    Port port{std::string{"ip=10.0.0.2/24,id=2"} + each.devargs, each.pool};
    EXPECT_EQ(ib_info(port).one_pointer, each.one_pointer) << each.devargs;
    establish(*sender, port, flow);
    sender->send(std::vector{udp_frame(flow, 1, 2000), udp_frame(flow, 2), udp_frame(flow, 3, 2000),
                             udp_frame(flow, 4)});
    const bool fits = &each.pool == &large;
    EXPECT_EQ(intact_sequence(port.receive_udp(fits ? 4 : 2).back()), 4);
    EXPECT_EQ(port.xstat("rx_too_long"), fits ? 0 : 2);
    EXPECT_EQ(port.xstat("ib_resets"), 0);
  }
}

}  // namespace
}  // namespace ibpmd::test
