// What programs for Ethernet adapters take for granted: interrupts, loopback, timestamps and so on.
#include <rte_interrupts.h>
#include <rte_mbuf_dyn.h>

#include <functional>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

IBPMD_ON_EACH_PATH(Features);

// As l3fwd-power sleeps.
class Sleeper {
 public:
  Sleeper(const Port& port, std::uint16_t queue) : port_{port.id()}, queue_{queue} {
    EXPECT_EQ(
        rte_eth_dev_rx_intr_ctl_q(port_, queue, RTE_EPOLL_PER_THREAD, RTE_INTR_EVENT_ADD, nullptr),
        0);
  }

  bool is_woken_by(const std::function<void()>& cause, Duration patience = kPatience) const {
    EXPECT_EQ(rte_eth_dev_rx_intr_enable(port_, queue_), 0);
    cause();
    rte_epoll_event event{};
    const int count =
        rte_epoll_wait(RTE_EPOLL_PER_THREAD, &event, 1, patience / std::chrono::milliseconds{1});
    EXPECT_EQ(rte_eth_dev_rx_intr_disable(port_, queue_), 0);
    return count == 1;
  }

 private:
  std::uint16_t port_;
  std::uint16_t queue_;
};

TEST_P(Features, AnInterruptComesForEachPacketWheneverItArrivedAndAfterAReset) {
  PortOptions options = with_rss(2, RTE_ETH_RSS_NONFRAG_IPV4_UDP);
  options.conf.intr_conf.rxq = 1;
  std::uint16_t queue = 0;
  connect(options);
  // Queue 1 gets no ARP, so nothing else wakes it.
  for (; queue != 1; receive_data(*receiver, &queue))
    sender->send(udp_frame((++flow.from_port, flow), 0));
  const Sleeper sleeper{*receiver, 1};
  EXPECT_FALSE(sleeper.is_woken_by([] {}, std::chrono::milliseconds{20}));
  const auto send = [&] { sender->send(udp_frame(flow, 1)); };
  for (unsigned round = 0; round < 200; ++round) {
    if (round % 2 == 0) send();
    ASSERT_TRUE(sleeper.is_woken_by([&] { round % 2 == 0 ? void() : send(); })) << round;
    ASSERT_EQ(receiver->poll(1).size(), 1) << round;
  }
  EXPECT_TRUE(sleeper.is_woken_by([&] {
    ASSERT_EQ(ibpmd_sim_fault("h1/mlx5_0 fatal"), 0);
    ASSERT_TRUE(eventually([&] {
      return receiver->xstat("ib_resets") == 1 && sender->xstat("ib_resets") == 1;
    })) << receiver->describe()
        << sender->describe();
    EXPECT_TRUE(eventually([&] { return send(), rte_eth_rx_queue_count(receiver->id(), 1) > 0; }));
  }));
}

TEST_P(Features, InLoopbackModeAPortReceivesWhatItSendsToAnyAddress) {
  PortOptions options;
  options.conf.lpbk_mode = 1;
  Port port{"id=1" + more_devargs(), pool, options};
  for (const Flow& each : {Flow{"192.0.2.1", "198.51.100.1"}, Flow{"2001:db8::1", "2001:db8::2"}}) {
    port.send(udp_frames(each, 100, 200));
    const std::vector<Frame> frames = port.receive_udp(100);
    for (std::uint32_t number = 0; number < 100; ++number)
      EXPECT_EQ(intact_sequence(frames[number]), number);
  }
}

TEST_P(Features, ATimestampLiesBetweenTwoReadingsOfTheClock) {
  PortOptions options;
  options.conf.rxmode.offloads = RTE_ETH_RX_OFFLOAD_TIMESTAMP | RTE_ETH_RX_OFFLOAD_VLAN_STRIP;
  connect(options);
  int offset = 0;
  std::uint64_t flag = 0;
  ASSERT_EQ(rte_mbuf_dyn_rx_timestamp_register(&offset, &flag), 0);
  std::uint64_t before = 0;
  std::uint64_t after = 0;
  ASSERT_EQ(rte_eth_read_clock(receiver->id(), &before), 0);
  sender->send(udp_frame(flow, 1));
  const Mbuf mbuf = receive_data(*receiver);
  ASSERT_TRUE(eventually(
      [&] { return rte_eth_read_clock(receiver->id(), &after) == 0 && after > before; }));
  EXPECT_EQ(mbuf->ol_flags & (flag | RTE_MBUF_F_RX_VLAN_STRIPPED), flag);
  EXPECT_GE(*RTE_MBUF_DYNFIELD(mbuf.get(), offset, rte_mbuf_timestamp_t*), before);
  EXPECT_LE(*RTE_MBUF_DYNFIELD(mbuf.get(), offset, rte_mbuf_timestamp_t*), after);
  EXPECT_EQ(rte_eth_dev_set_vlan_offload(receiver->id(), 0), 0);
}

TEST_P(Features, QueuesAreSetUpWhileThePortRunsAndOthersLoseNothing) {
  const Pool other;
  connect();
  Port port{"ip=10.0.0.3/24,id=3" + more_devargs()};
  const PortOptions options = with_rss(2);
  ASSERT_EQ(rte_eth_dev_configure(port.id(), 2, 2, &options.conf), 0);
  ASSERT_EQ(rte_eth_rx_queue_setup(port.id(), 0, 256, SOCKET_ID_ANY, nullptr, pool.get()), 0);
  ASSERT_EQ(rte_eth_tx_queue_setup(port.id(), 0, 256, SOCKET_ID_ANY, nullptr), 0);
  port.start();
  port.wait_link();
  const std::uint32_t qpn = ib_info(port).qpn;
  EXPECT_EQ(rte_eth_dev_rx_queue_start(port.id(), 1), -EINVAL);
  for (const Pool* each : {&other, static_cast<const Pool*>(&pool)}) {
    ASSERT_EQ(rte_eth_rx_queue_setup(port.id(), 1, 256, SOCKET_ID_ANY, nullptr, each->get()), 0);
    ASSERT_EQ(rte_eth_tx_queue_setup(port.id(), 1, 256, SOCKET_ID_ANY, nullptr), 0);
    ASSERT_EQ(rte_eth_dev_rx_queue_start(port.id(), 1), 0);
    ASSERT_EQ(rte_eth_dev_tx_queue_start(port.id(), 1), 0);
    unsigned on_second = 0;
    for (Flow inward{"10.0.0.1", "10.0.0.3"}; inward.from_port < 40; ++inward.from_port) {
      std::uint16_t queue = 0;
      sender->send(udp_frame(inward, 5, 700));
      const Mbuf mbuf = receive_data(port, &queue);
      EXPECT_EQ(intact_sequence(frame_of(mbuf.get())), 5);
      EXPECT_EQ(mbuf->pool, queue == 1 ? each->get() : pool.get());
      on_second += queue;
    }
    EXPECT_GT(on_second, 0);
    rte_mbuf* outward = pool.mbuf(udp_frame({"10.0.0.3", "10.0.0.2"}, 6));
    port.send({&outward, 1}, 1);
    EXPECT_EQ(intact_sequence(receiver->receive_udp(1).front()), 6);
    ASSERT_EQ(rte_eth_dev_rx_queue_stop(port.id(), 1), 0);
    ASSERT_EQ(rte_eth_dev_tx_queue_stop(port.id(), 1), 0);
  }
  EXPECT_EQ(ib_info(port).qpn, qpn);
}

using Habits = PortPair;

std::uint16_t max_mtu_of(const Port& port) {
  rte_eth_dev_info info{};
  EXPECT_EQ(rte_eth_dev_info_get(port.id(), &info), 0);
  return info.max_mtu;
}

TEST_F(Habits, AProgramMayTakeMaxMtuAsItsMtuOrInsistOnJumboFrames) {
  receiver.emplace("ip=10.0.0.2/24,id=2", pool);
  for (const auto& [more, mtu] : {std::pair{"", 2044}, std::pair{",mtu=9000", 9000}}) {
    sender.emplace(std::string{"ip=10.0.0.1/24,id=1"} + more);
    ASSERT_EQ(max_mtu_of(*sender), mtu);
    PortOptions options;
    options.conf.rxmode.mtu = mtu;
    sender->configure(pool, options);
    sender->start();
    expect_traffic(4, 2058);
    sender->send(udp_frame(flow, 9, 2059));
    expect_traffic(1);
    EXPECT_EQ(sender->xstat("tx_over_path_mtu"), 1);
    EXPECT_EQ(max_mtu_of(*sender), mtu);
  }
}

TEST_F(Habits, ADeviceIsNamedWithItsPortOrByItsPciAddress) {
  for (const char* name : {"mlx5_1:1", "0000:3c:00.0", "3C:00.0"}) {
    EXPECT_STREQ(ib_info(Port{std::string{"dev="} + name}).device, "mlx5_1") << name;
  }
  for (const char* name : {"mlx5_1:2", "mlx5_1:x", "mlx5_1:1,port=2", "0000:3c:00.1"}) {
    EXPECT_THROW(Port{std::string{"dev="} + name}, std::runtime_error) << name;
  }
}

TEST_F(Habits, FramesAreAddressedToAnAddedMacThatClaimedTheirAddress) {
  connect();
  rte_ether_addr second{{0x02, 0, 0, 0, 0, 0x77}};
  ASSERT_EQ(rte_eth_dev_mac_addr_add(receiver->id(), &second, 0), 0);
  // A gratuitous ARP request for 10.0.0.77.
  Frame claim{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 2, 0, 0, 0, 0,  0x77, 8, 6,
              0,    1,    8,    0,    6,    4,    0, 1, 2, 0, 0,  0,    0, 0x77,
              10,   0,    0,    77,   0,    0,    0, 0, 0, 0, 10, 0,    0, 77};
  receiver->send(claim);
  const auto destination = [&] {
    sender->send(udp_frame({"10.0.0.1", "10.0.0.77"}, 0));
    return frame_of(receive_data(*receiver).get())[5];
  };
  ASSERT_TRUE(
      eventually([&] { return rte_pmd_ib_get_addresses(receiver->id(), nullptr, 0) == 3; }));
  EXPECT_EQ(destination(), 0x77);
  ASSERT_EQ(rte_eth_dev_mac_addr_remove(receiver->id(), &second), 0);
  EXPECT_EQ(destination(), receiver->mac()[5]);
}

}  // namespace
}  // namespace ibpmd::test
