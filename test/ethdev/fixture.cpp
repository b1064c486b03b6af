#include "ethdev/fixture.hpp"

#include <stdexcept>

namespace ibpmd::test {
namespace {

bool is_data(const Frame& frame) {
  if (frame[12] == 0x08 && frame[13] == 0x00) return frame[14 + 9] != IPPROTO_IGMP;
  return frame[12] == 0x86 && frame[14 + 6] != IPPROTO_ICMPV6;
}

}  // namespace

ibpmd_sim_counters adapter_counters() {
  ibpmd_sim_counters counters{};
  EXPECT_EQ(ibpmd_sim_read_counters(nullptr, &counters), 0);
  return counters;
}

rte_pmd_ib_info ib_info(const Port& port) {
  rte_pmd_ib_info info{};
  EXPECT_EQ(rte_pmd_ib_get_info(port.id(), &info), 0);
  return info;
}

PortOptions with_rss(std::uint16_t queues, std::uint64_t types) {
  PortOptions options{.rx_queues = queues};
  options.conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
  options.conf.rxmode.offloads = RTE_ETH_RX_OFFLOAD_RSS_HASH;
  options.conf.rx_adv_conf.rss_conf.rss_hf = types;
  return options;
}

Frame without_macs(const Frame& frame) { return {frame.begin() + 12, frame.end()}; }

Mbuf receive_data(const Port& port, std::uint16_t* queue) {
  rte_eth_dev_info info{};
  EXPECT_EQ(rte_eth_dev_info_get(port.id(), &info), 0);
  Mbuf mbuf;
  const bool arrived = eventually([&] {
    for (std::uint16_t index = 0; index < info.nb_rx_queues; ++index) {
      for (rte_mbuf* one = nullptr; rte_eth_rx_burst(port.id(), index, &one, 1) == 1;) {
        mbuf.reset(one);
        if (queue != nullptr) *queue = index;
        if (is_data(frame_of(one))) return true;
      }
    }
    return false;
  });
  if (!arrived) throw std::runtime_error{"nothing arrived; " + port.describe()};
  return mbuf;
}

void PortPair::connect(const PortOptions& receiving, const PortOptions& sending) {
  sender.emplace("ip=10.0.0.1/24,ip=fd00::1/64,id=1" + more_devargs(), pool, sending);
  receiver.emplace("ip=10.0.0.2/24,ip=fd00::2/64,id=2" + more_devargs(), pool, receiving);
  // At first the MAD service sends for the queues, which is not what these tests are about.
  ASSERT_TRUE(eventually([&] {
    sender->send(udp_frame(flow, 0));
    receive_data(*receiver);
    return sender->xstat("tx_q0_packets") != 0;
  }));
}

void PortPair::expect_traffic(std::uint32_t count, std::size_t size) {
  sender->send(udp_frames(flow, count, size));
  const std::vector<Frame> arrived = receiver->receive_udp(count);
  ASSERT_EQ(arrived.size(), count);
  for (std::uint32_t i = 0; i < count; ++i) EXPECT_EQ(intact_sequence(arrived[i]), i);
}

void PortPair::TearDown() {
  receiver.reset();
  sender.reset();
  EXPECT_EQ(adapter_counters().violations, violations_before);
}

}  // namespace ibpmd::test
