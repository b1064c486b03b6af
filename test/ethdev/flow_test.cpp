// rte_flow on receipt.
#include <arpa/inet.h>
#include <rte_flow.h>

#include <cstring>
#include <random>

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

// Marks tell which rule has won, and bursts arrive whole, so that they are read four at a time.
class MarkingRules : public FlowRules {
 protected:
  struct Fields {
    std::uint8_t protocol, tos, ttl, source, tcp_flags;
    std::uint16_t from_port, to_port;
  };
  struct Rule {
    Fields value, mask;
    std::uint32_t priority, mark;
    rte_flow* handle;

    [[nodiscard]] bool matches(const Fields& packet) const {
      const auto differs = [&](auto field) { return (packet.*field ^ value.*field) & mask.*field; };
      return (differs(&Fields::protocol) | differs(&Fields::tos) | differs(&Fields::ttl) |
              differs(&Fields::source) | differs(&Fields::tcp_flags) | differs(&Fields::from_port) |
              differs(&Fields::to_port)) == 0;
    }
  };
  static constexpr Fields kPorts{0xff, 0, 0, 0, 0, 0xffff, 0xffff};

  void add(const Fields& value, Fields mask, std::uint32_t priority = 0) {
    const bool is_tcp = value.protocol == IPPROTO_TCP;
    if (!is_tcp) mask.tcp_flags = 0;
    const auto ip_of = [&](const Fields& fields) {
      rte_flow_item_ipv4 ip{};
      ip.hdr.type_of_service = fields.tos;
      ip.hdr.time_to_live = fields.ttl;
      ip.hdr.src_addr = htonl(fields.source);
      return keep(ip);
    };
    const auto transport_of = [&](const Fields& fields) -> const void* {
      rte_flow_item_tcp tcp{};
      rte_flow_item_udp udp{};
      tcp.hdr.src_port = udp.hdr.src_port = htons(fields.from_port);
      tcp.hdr.dst_port = udp.hdr.dst_port = htons(fields.to_port);
      tcp.hdr.tcp_flags = fields.tcp_flags;
      return is_tcp ? static_cast<const void*>(keep(tcp)) : keep(udp);
    };
    rte_flow* const handle =
        create({{RTE_FLOW_ITEM_TYPE_IPV4, ip_of(value), nullptr, ip_of(mask)},
                {is_tcp ? RTE_FLOW_ITEM_TYPE_TCP : RTE_FLOW_ITEM_TYPE_UDP, transport_of(value),
                 nullptr, transport_of(mask)}},
               {{RTE_FLOW_ACTION_TYPE_MARK, keep(rte_flow_action_mark{++marks})}}, priority);
    ASSERT_TRUE(handle) << error.message;
    rules.push_back({value, mask, priority, marks, handle});
  }

  void remove(std::size_t index) {
    ASSERT_EQ(rte_flow_destroy(receiver->id(), rules[index].handle, &error), 0);
    rules.erase(rules.begin() + index);
  }

  void expect_marks(const std::vector<Fields>& burst) {
    std::vector<Frame> frames;
    for (const Fields& fields : burst) {
      Frame& frame = frames.emplace_back(Packet{.protocol = fields.protocol,
                                                .from_port = fields.from_port,
                                                .to_port = fields.to_port,
                                                .options = ++packets % 29 == 0,
                                                .tcp_flags = fields.tcp_flags}
                                             .frame());
      frame[RTE_ETHER_HDR_LEN + offsetof(rte_ipv4_hdr, type_of_service)] = fields.tos;
      frame[RTE_ETHER_HDR_LEN + offsetof(rte_ipv4_hdr, time_to_live)] = fields.ttl;
      frame[RTE_ETHER_HDR_LEN + offsetof(rte_ipv4_hdr, src_addr) + 3] = fields.source;
    }
    {
      const PausedAdapter paused;
      sender->send(frames);
      ibpmd_sim_step();
    }
    for (const Fields& fields : burst) {
      const Rule* best = nullptr;
      for (const Rule& rule : rules) {
        if (rule.matches(fields) && (!best || rule.priority < best->priority)) best = &rule;
      }
      last = receive_data(*receiver);
      ASSERT_EQ((last->ol_flags & RTE_MBUF_F_RX_FDIR_ID) != 0 ? last->hash.fdir.hi : 0,
                best != nullptr ? best->mark : 0);
    }
  }

  std::vector<Rule> rules;  // The oldest first.
  std::uint32_t marks = 0;
  unsigned packets = 0;
};

TEST_F(MarkingRules, TheBestThatMatchesWinsAsRulesComeAndGo) {
  std::mt19937 random{5};
  const auto random_fields = [&]() -> Fields {
    const auto few = [&] { return static_cast<std::uint8_t>(1 + random() % 3); };
    const std::uint8_t protocol = random() % 2 == 0 ? IPPROTO_TCP : IPPROTO_UDP;
    return {protocol, few(), few(), few(), few(), few(), static_cast<std::uint16_t>(random() % 40)};
  };
  const std::array masks{kPorts, Fields{0xff, 0, 0, 0xff, 0, 0, 0xffff},
                         Fields{0xff, 0xff, 0, 0, 0xff, 0, 0xffff},
                         Fields{0xff, 0, 0xff, 0, 0, 0xffff, 0xfffc}};
  for (unsigned round = 0; round < 60; ++round) {
    for (unsigned change = 0; change < 15; ++change) {
      if (!rules.empty() && random() % 10 < (round < 30 ? 2U : 8U)) {
        remove(random() % rules.size());
      } else {
        add(random_fields(), masks[random() % masks.size()], random() % 4);
      }
    }
    std::vector<Fields> burst(1 + random() % 60);
    std::ranges::generate(burst, random_fields);
    ASSERT_NO_FATAL_FAILURE(expect_marks(burst)) << "round " << round;
  }
}

TEST_F(MarkingRules, TwoValuesWithOneSignatureAreToldApart) {
  // Found by a search through the ports, with flow/table.cpp's signature_of().
  const Fields one{IPPROTO_UDP, 0, 9, 1, 0, 20086, 1000};
  const Fields other{IPPROTO_UDP, 0, 9, 1, 0, 27855, 1001};
  add(one, kPorts);
  expect_marks({one, other});
  add(other, kPorts);
  expect_marks({one, other});
  remove(0);
  expect_marks({one, other});
}

TEST_F(MarkingRules, APortTakes65536AndThenOneForEachThatGoes) {
  receiver->stop();
  const auto to = [](std::uint16_t port) { return Fields{IPPROTO_UDP, 0, 9, 1, 0, 9, port}; };
  for (unsigned port = 0; port <= UINT16_MAX; ++port)
    ASSERT_NO_FATAL_FAILURE(add(to(port), kPorts));
  EXPECT_EQ(refusal({udp_to(1)}, {to_queue(0)}), "a port takes 65536 rules at most");
  remove(5000);
  add(to(6000), kPorts, 1);
  remove(5999);
  receiver->start();
  receiver->wait_link();
  establish(*sender, *receiver, flow);
  expect_marks({to(0), to(5000), to(6000), to(40000), to(65535)});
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
