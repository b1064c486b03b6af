// rte_flow on receipt.
#include <arpa/inet.h>
#include <rte_flow.h>

#include <cstring>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

using Items = std::vector<rte_flow_item>;
using Actions = std::vector<rte_flow_action>;

constexpr std::uint16_t kDropped = 99;

class FlowRules : public PortPair {
 protected:
  void SetUp() override { connect({.rx_queues = 4, .rx_descriptors = 256}); }

  // The fixture keeps what rules point to.
  template <class T>
  const T* keep(const T& value) {
    return static_cast<const T*>(kept.emplace_back(std::make_shared<T>(value)).get());
  }

  rte_flow_item ipv4_from(const char* address, std::uint32_t mask) {
    rte_flow_item_ipv4 spec{}, bits{};
    inet_pton(AF_INET, address, &spec.hdr.src_addr);
    bits.hdr.src_addr = htonl(mask);
    return {RTE_FLOW_ITEM_TYPE_IPV4, keep(spec), nullptr, keep(bits)};
  }

  rte_flow_item udp_to(std::uint16_t port, std::uint16_t mask = 0xffff) {
    rte_flow_item_udp spec{}, bits{};
    spec.hdr.dst_port = htons(port);
    bits.hdr.dst_port = htons(mask);
    return {RTE_FLOW_ITEM_TYPE_UDP, keep(spec), nullptr, keep(bits)};
  }

  static rte_flow_item any(rte_flow_item_type type) { return {type, nullptr, nullptr, nullptr}; }
  rte_flow_action to_queue(std::uint16_t index) {
    return {RTE_FLOW_ACTION_TYPE_QUEUE, keep(rte_flow_action_queue{index})};
  }

  rte_flow* create(Items items, Actions actions, std::uint32_t priority = 0) {
    attributes.priority = priority;
    items.push_back(any(RTE_FLOW_ITEM_TYPE_END));
    actions.push_back({RTE_FLOW_ACTION_TYPE_END, nullptr});
    const int verdict =
        rte_flow_validate(receiver->id(), &attributes, items.data(), actions.data(), &error);
    rte_flow* const rule =
        rte_flow_create(receiver->id(), &attributes, items.data(), actions.data(), &error);
    EXPECT_EQ(verdict == 0, rule != nullptr);
    return rule;
  }

  std::string refusal(Items items, Actions actions) {
    return create(std::move(items), std::move(actions)) == nullptr ? error.message : "it was taken";
  }

  // It leaves the packet in `last`.
  std::uint16_t queue_of(const Packet& packet) {
    std::uint16_t queue = 0;
    sender->send(packet.frame());
    last = receive_data(*receiver, &queue);
    EXPECT_EQ(without_macs(frame_of(last.get())), without_macs(packet.frame()));
    return queue;
  }

  rte_flow_attr attributes = [] {
    rte_flow_attr ingress{};
    ingress.ingress = 1;
    return ingress;
  }();
  rte_flow_error error{};
  std::vector<std::shared_ptr<void>> kept;
  Mbuf last;
};

TEST_F(FlowRules, MasksAndPrioritiesPickTheQueue) {
  ASSERT_TRUE(
      create({any(RTE_FLOW_ITEM_TYPE_ETH), ipv4_from("10.0.0.0", 0xffffff00)}, {to_queue(1)}, 5));
  rte_flow* const ports =
      create({any(RTE_FLOW_ITEM_TYPE_IPV4), udp_to(0x100, 0xff00)}, {to_queue(2)}, 3);
  rte_flow* const same =
      create({any(RTE_FLOW_ITEM_TYPE_IPV4), udp_to(0x1ff, 0xff00)}, {to_queue(3)}, 1);
  EXPECT_EQ(queue_of({.from = "10.0.1.1"}), 0);
  EXPECT_EQ(queue_of({}), 1);
  EXPECT_EQ(queue_of({.protocol = IPPROTO_TCP, .to_port = 0x123}), 1);
  EXPECT_EQ(queue_of({.to_port = 0x123, .options = true}), 3);
  ASSERT_EQ(rte_flow_destroy(receiver->id(), same, &error), 0);
  EXPECT_EQ(queue_of({.to_port = 0x123}), 2);
  ASSERT_EQ(rte_flow_destroy(receiver->id(), ports, &error), 0);
  EXPECT_EQ(queue_of({.to_port = 0x123}), 1);
  EXPECT_EQ(rte_flow_destroy(receiver->id(), ports, &error), -ENOENT);
  ASSERT_EQ(rte_flow_flush(receiver->id(), &error), 0);
  EXPECT_EQ(queue_of({}), 0);
}

TEST_F(FlowRules, Ipv6TcpAndEthernetFieldsMatch) {
  rte_flow_item_ipv6 six{};
  inet_pton(AF_INET6, "fd00::1", &six.hdr.src_addr);
  inet_pton(AF_INET6, "fd00::2", &six.hdr.dst_addr);
  rte_flow_item_tcp syn{};
  syn.hdr.tcp_flags = RTE_TCP_SYN_FLAG;
  ASSERT_TRUE(create({{RTE_FLOW_ITEM_TYPE_IPV6, &six, nullptr, nullptr},
                      {RTE_FLOW_ITEM_TYPE_TCP, &syn, nullptr, &syn}},
                     {to_queue(1)}));
  const Packet opening{.from = "fd00::1",
                       .to = "fd00::2",
                       .protocol = IPPROTO_TCP,
                       .options = true,
                       .tcp_flags = 0x12};
  EXPECT_EQ(queue_of(opening), 1);
  EXPECT_EQ(queue_of({.from = "fd00::1", .to = "fd00::2", .protocol = IPPROTO_TCP}), 0);
  EXPECT_EQ(queue_of({.protocol = IPPROTO_TCP, .tcp_flags = 0x12}), 0);

  rte_flow_item_eth macs{};
  std::memcpy(&macs, frame_of(last.get()).data(), 12);
  ASSERT_TRUE(create({{RTE_FLOW_ITEM_TYPE_ETH, &macs, nullptr, nullptr}}, {to_queue(2)}, 2));
  macs.hdr.dst_addr.addr_bytes[5] ^= 1;
  ASSERT_TRUE(create({{RTE_FLOW_ITEM_TYPE_ETH, &macs, nullptr, nullptr}}, {to_queue(3)}, 1));
  EXPECT_EQ(queue_of({}), 2);
}

TEST_F(FlowRules, TheyMarkCountAndDrop) {
  const rte_flow_action count{RTE_FLOW_ACTION_TYPE_COUNT, nullptr};
  ASSERT_TRUE(
      create({udp_to(7)}, {{RTE_FLOW_ACTION_TYPE_MARK, keep(rte_flow_action_mark{0xfedcba98})}}));
  rte_flow* const drop = create({udp_to(kDropped)}, {count, {RTE_FLOW_ACTION_TYPE_DROP, nullptr}});
  constexpr std::uint64_t kFlags = RTE_MBUF_F_RX_FDIR | RTE_MBUF_F_RX_FDIR_ID;
  std::vector<Frame> burst;
  for (std::uint16_t round = 0; round < 8; ++round) {
    for (const std::uint16_t port : {std::uint16_t{7}, kDropped, std::uint16_t{8}})
      burst.push_back(Packet{.to_port = port}.frame());
  }
  sender->send(burst);
  ASSERT_TRUE(eventually([&] { return rte_eth_rx_queue_count(receiver->id(), 0) >= 16; }));
  std::array<rte_mbuf*, 64> mbufs{};
  unsigned marked = 0;
  for (rte_mbuf* mbuf :
       std::span{mbufs}.first(rte_eth_rx_burst(receiver->id(), 0, mbufs.data(), 64))) {
    last.reset(mbuf);
    const bool wanted = is_udp(frame_of(mbuf)) && frame_of(mbuf)[37] == 7;
    EXPECT_EQ(mbuf->ol_flags & kFlags, wanted ? kFlags : 0);
    marked += wanted && mbuf->hash.fdir.hi == 0xfedcba98;
  }
  EXPECT_EQ(marked, 8);
  EXPECT_EQ(receiver->xstat("rx_flow_dropped"), 8);
  rte_flow_query_count counted{};
  counted.reset = 1;
  ASSERT_EQ(rte_flow_query(receiver->id(), drop, &count, &counted, &error), 0);
  EXPECT_EQ(std::pair(counted.hits, counted.bytes), std::pair(8UL, 8 * burst[0].size()));
  ASSERT_EQ(rte_flow_query(receiver->id(), drop, &count, &counted, &error), 0);
  EXPECT_EQ(counted.hits, 0);
}

TEST_F(FlowRules, AnRssActionSpreadsOverItsOwnQueuesWithItsOwnKey) {
  const RssKey key = random_rss_key(3);
  const std::array<std::uint16_t, 2> queues{3, 1};
  rte_flow_action_rss rss{};
  rss.types = RTE_ETH_RSS_UDP;
  rss.key = key.data();
  rss.key_len = key.size();
  rss.queue = queues.data();
  rss.queue_num = queues.size();
  ASSERT_TRUE(create({any(RTE_FLOW_ITEM_TYPE_UDP)}, {{RTE_FLOW_ACTION_TYPE_RSS, &rss}}))
      << error.message;
  for (Packet packet; packet.from_port < 40; ++packet.from_port) {
    const std::uint32_t hash = reference_hash(key, packet, true);
    EXPECT_EQ(queue_of(packet), queues[hash % 2]);
    EXPECT_EQ(last->hash.rss, hash);
  }
}

TEST_F(FlowRules, AnIsolatedPortGetsOnlyWhatRulesMatchAndStillResolves) {
  ASSERT_EQ(rte_flow_isolate(receiver->id(), 1, &error), 0);
  ASSERT_TRUE(create({udp_to(7)}, {to_queue(2)}));
  sender->send(Packet{.to_port = 8}.frame());
  EXPECT_EQ(queue_of({.to_port = 7}), 2);
  EXPECT_EQ(queue_of({.from = "fd00::1", .to = "fd00::2", .to_port = 7}), 2);
  ASSERT_EQ(rte_flow_isolate(receiver->id(), 0, &error), 0);
  EXPECT_EQ(queue_of({.to_port = 8}), 0);
}

TEST_F(FlowRules, ThousandsOfRulesLastThroughARestart) {
  for (std::uint16_t port = 1000; port < 4000; ++port)
    ASSERT_TRUE(create({udp_to(port)}, {to_queue(port % 4)}));
  receiver->stop();
  const rte_eth_conf plain{};
  EXPECT_EQ(rte_eth_dev_configure(receiver->id(), 2, 1, &plain), -EINVAL);
  receiver->configure(pool, {.rx_queues = 4, .rx_descriptors = 256});
  receiver->start();
  establish(*sender, *receiver, flow);
  for (std::uint16_t port = 1000; port < 4000; port += 37)
    EXPECT_EQ(queue_of({.to_port = port}), port % 4);
}

TEST_F(FlowRules, WhatIsNotSupportedIsRefusedWithAMessage) {
  const auto says = [](const std::string& message, const char* words) {
    return message.find(words) != message.npos;
  };
  EXPECT_PRED2(says, refusal({any(RTE_FLOW_ITEM_TYPE_VXLAN)}, {to_queue(0)}),
               "eth, ipv4, ipv6, udp and tcp");
  EXPECT_PRED2(says, refusal({udp_to(1), any(RTE_FLOW_ITEM_TYPE_IPV4)}, {to_queue(0)}),
               "no tunnels");
  EXPECT_PRED2(says, refusal({}, {{RTE_FLOW_ACTION_TYPE_DEC_TTL, nullptr}}),
               "queue, rss, drop, mark and count");
  EXPECT_PRED2(says, refusal({}, {to_queue(4)}), "there is no queue 4");
  EXPECT_PRED2(says, refusal({}, {to_queue(1), to_queue(2)}), "one of queue, rss and drop");
  rte_flow_item range = udp_to(1);
  range.last = udp_to(9).spec;
  EXPECT_PRED2(says, refusal({range}, {to_queue(0)}), "ranges");
  rte_flow_item_ipv4 identified{};
  identified.hdr.packet_id = 0xffff;
  EXPECT_PRED2(
      says, refusal({{RTE_FLOW_ITEM_TYPE_IPV4, &identified, nullptr, &identified}}, {to_queue(0)}),
      "IPv4: the addresses");
  for (std::uint16_t mask = 1; mask <= 64; ++mask)
    ASSERT_TRUE(create({udp_to(0, mask)}, {to_queue(0)}));
  EXPECT_PRED2(says, refusal({udp_to(0, 65)}, {to_queue(0)}), "64 different masks");
  attributes.egress = 1;
  EXPECT_PRED2(says, refusal({}, {to_queue(0)}), "only ingress");
}

}  // namespace
}  // namespace ibpmd::test
