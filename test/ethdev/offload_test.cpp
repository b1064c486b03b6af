// RSS and the other offloads, as an application sees them.
#include <map>
#include <set>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

IBPMD_ON_EACH_PATH(Offloads);
IBPMD_ON_EACH_PATH(Spreading);

constexpr std::uint16_t kRetaEntries = 512;
using Reta = std::array<rte_eth_rss_reta_entry64, kRetaEntries / RTE_ETH_RETA_GROUP_SIZE>;

// Sends the flows 0 to 999, told apart by their source ports, a few at a time.
void send_each_flow(Port& from, Flow flow, std::uint32_t sequence, auto after_each_batch) {
  constexpr unsigned kBatch = 50;
  for (flow.from_port = 0; flow.from_port < 1000;) {
    std::vector<Frame> batch;
    for (; batch.size() < kBatch; ++flow.from_port) batch.push_back(udp_frame(flow, sequence));
    from.send(batch);
    after_each_batch(kBatch);
  }
}

TEST_P(Spreading, AThousandFlowsEachStayOnOneQueueInOrder) {
  connect(with_rss(4));
  struct Seen {
    std::uint16_t queue;
    std::uint32_t packets;
  };
  std::map<int, Seen> flows;
  for (std::uint32_t sequence = 0; sequence < 3; ++sequence) {
    send_each_flow(*sender, flow, sequence, [&](unsigned count) {
      while (count-- > 0) {
        std::uint16_t queue = 0;
        const Mbuf mbuf = receive_data(*receiver, &queue);
        const Frame frame = frame_of(mbuf.get());
        Seen& seen = flows.try_emplace(frame[34] << 8 | frame[35], Seen{queue, 0}).first->second;
        ASSERT_EQ(queue, seen.queue);
        ASSERT_EQ(queue, mbuf->hash.rss % kRetaEntries % 4);
        ASSERT_EQ(intact_sequence(frame), seen.packets++);
      }
    });
  }
  std::array<unsigned, 4> share{};
  for (const auto& [port, seen] : flows) ++share[seen.queue];
  for (const unsigned count : share) EXPECT_NEAR(count, 250, 50);
  EXPECT_EQ(flows.size(), 1000);
}

TEST_P(Spreading, MbufsCarryThePublishedHashes) {
  for (const std::uint16_t queues : {1, 4}) {
    connect(with_rss(queues, RTE_ETH_RSS_TCP));
    for (const RssVector& vector : published_rss_vectors()) {
      Frame frame = vector.packet.frame();
      std::ranges::copy(neighbour_mac("10.0.0.2"), frame.begin());
      sender->send(frame);
      const Mbuf mbuf = receive_data(*receiver);
      EXPECT_TRUE(mbuf->ol_flags & RTE_MBUF_F_RX_RSS_HASH);
      EXPECT_EQ(mbuf->hash.rss, vector.with_ports) << vector.packet.from;
    }
    sender->send(Packet{}.frame());
    EXPECT_FALSE(receive_data(*receiver)->ol_flags & RTE_MBUF_F_RX_RSS_HASH);
    TearDown();
  }
}

TEST_P(Spreading, KeyTypesAndTableChangeWhileThePortRuns) {
  PortOptions options = with_rss(16);
  options.rx_descriptors = 64;
  connect(options);
  RssKey key = random_rss_key(5);
  rte_eth_rss_conf conf = rss_conf(key.data(), 40, RTE_ETH_RSS_IP);
  ASSERT_EQ(rte_eth_dev_rss_hash_update(receiver->id(), &conf), 0);
  RssKey read{};
  conf = rss_conf(read.data(), 40, 0);
  ASSERT_EQ(rte_eth_dev_rss_hash_conf_get(receiver->id(), &conf), 0);
  EXPECT_EQ(read, key);
  EXPECT_EQ(conf.rss_hf, RTE_ETH_RSS_IP);

  const std::uint32_t hash = reference_hash(key, {}, false);
  const unsigned entry = hash % kRetaEntries;
  for (std::uint16_t wanted = 0; wanted < 16; ++wanted) {
    Reta reta{};
    reta[entry / 64].mask = 1ULL << entry % 64;
    reta[entry / 64].reta[entry % 64] = wanted;
    ASSERT_EQ(rte_eth_dev_rss_reta_update(receiver->id(), reta.data(), kRetaEntries), 0);
    reta[entry / 64].reta[entry % 64] = 99;
    ASSERT_EQ(rte_eth_dev_rss_reta_query(receiver->id(), reta.data(), kRetaEntries), 0);
    EXPECT_EQ(reta[entry / 64].reta[entry % 64], wanted);

    sender->send(Packet{}.frame());
    std::uint16_t queue = 0;
    EXPECT_EQ(receive_data(*receiver, &queue)->hash.rss, hash);
    EXPECT_EQ(queue, wanted);
  }
}

TEST_P(Spreading, AQueueThatNobodyReadsCostsTheOthersNothing) {
  PortOptions options = with_rss(4);
  options.rx_descriptors = 128;
  connect(options);
  RssKey key{};
  rte_eth_rss_conf conf = rss_conf(key.data(), 40, 0);
  ASSERT_EQ(rte_eth_dev_rss_hash_conf_get(receiver->id(), &conf), 0);

  std::uint16_t port = 0;
  std::uint64_t wanted = 0;
  std::uint64_t arrived = 0;
  const auto all_arrived = [&] {
    for (const std::uint16_t queue : {0, 1, 2}) {
      arrived += std::ranges::count_if(receiver->poll(queue), is_udp);
    }
    return arrived == wanted;
  };
  for (unsigned round = 0; round < 2; ++round) {
    send_each_flow(*sender, flow, round, [&](unsigned count) {
      for (; count > 0; --count, port = (port + 1) % 1000) {
        wanted += reference_hash(key, {.from_port = port}, true) % 4 != 3 ? 1 : 0;
      }
      ASSERT_TRUE(eventually(all_arrived)) << receiver->describe();
    });
  }
  // What the unread queue could not hold is all counted.
  EXPECT_TRUE(eventually([&] {
    return all_arrived() &&
           receiver->stats().imissed + rte_eth_rx_queue_count(receiver->id(), 3) == 2000 - wanted;
  })) << receiver->describe();
  EXPECT_GT(receiver->stats().imissed, 0);
}

PortOptions with_offloads(std::uint64_t receive, std::uint64_t send) {
  PortOptions options;
  options.conf.rxmode.offloads = receive;
  options.conf.txmode.offloads = send;
  return options;
}

constexpr std::uint64_t kSendChecksums =
    RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_CKSUM;
constexpr std::uint64_t kSendTso =
    kSendChecksums | RTE_ETH_TX_OFFLOAD_TCP_TSO | RTE_ETH_TX_OFFLOAD_MULTI_SEGS;

TEST_P(Offloads, ChecksumsAreFinishedOnSendAndJudgedOnReceipt) {
  connect(with_offloads(RTE_ETH_RX_OFFLOAD_CHECKSUM, 0), with_offloads(0, kSendChecksums));
  for (const std::uint8_t protocol : {IPPROTO_TCP, IPPROTO_UDP}) {
    for (const Packet& packet : every_ip_shape(protocol)) {
      const Mbuf shared{pool.mbuf(packet.unfinished_frame())};
      packet.ask_for_offloads(shared.get());
      rte_mbuf* sent = shared.get();
      rte_mbuf_refcnt_update(sent, 1);
      ASSERT_EQ(rte_eth_tx_prepare(sender->id(), 0, &sent, 1), 1);
      sender->send({&sent, 1});
      const Mbuf arrived = receive_data(*receiver);
      EXPECT_EQ(without_macs(frame_of(arrived.get())), without_macs(packet.frame()));
      EXPECT_EQ(arrived->ol_flags,
                RTE_MBUF_F_RX_L4_CKSUM_GOOD | (packet.ipv4() ? RTE_MBUF_F_RX_IP_CKSUM_GOOD : 0));
      EXPECT_EQ(frame_of(shared.get()), packet.unfinished_frame());
    }
  }
  sender->send(Packet{}.unfinished_frame());
  EXPECT_EQ(receive_data(*receiver)->ol_flags,
            RTE_MBUF_F_RX_IP_CKSUM_BAD | RTE_MBUF_F_RX_L4_CKSUM_BAD);
}

// The first IPv6 packet also has to wait for its neighbour.
TEST_P(Offloads, LargeBurstsThatFillTheCopyBufferBeforeTheRingAreAllTaken) {
  PortOptions sending = with_offloads(0, kSendChecksums);
  sending.tx_descriptors = 1024;
  connect({}, sending);
  const Packet packet{.payload = Frame(2016)};
  const PausedAdapter paused;
  for (unsigned burst = 0; burst < 12; ++burst) {
    std::array<rte_mbuf*, 32> mbufs{};
    for (rte_mbuf*& mbuf : mbufs) packet.ask_for_offloads(mbuf = pool.mbuf(packet.frame()));
    const std::uint16_t taken = rte_eth_tx_burst(sender->id(), 0, mbufs.data(), mbufs.size());
    rte_pktmbuf_free_bulk(mbufs.data() + taken, mbufs.size() - taken);
    EXPECT_EQ(taken, mbufs.size()) << "burst " << burst;
    ibpmd_sim_step();
  }
}

TEST_P(Offloads, TcpIsSegmented) {
  connect({}, with_offloads(0, kSendTso));
  for (Packet packet : every_ip_shape(IPPROTO_TCP)) {
    packet.payload = random_bytes(packet.options || packet.ipv4() ? 64000 : 5000, 4);
    rte_mbuf* sent = pool.mbuf(packet.unfinished_frame());
    packet.ask_for_offloads(sent, 1400);
    sender->send({&sent, 1});
    for (const Frame& segment : packet.segments(1400)) {
      ASSERT_EQ(without_macs(frame_of(receive_data(*receiver).get())), without_macs(segment));
    }
  }
}

TEST_P(Offloads, WhatPrepareRefusesIsDroppedAndCounted) {
  connect({}, with_offloads(0, kSendTso));
  const Packet packet{.protocol = IPPROTO_TCP, .payload = random_bytes(60000, 4)};
  rte_mbuf* wrong_length = pool.mbuf(Packet{}.frame());
  Packet{}.ask_for_offloads(wrong_length);
  wrong_length->l3_len = 24;
  EXPECT_EQ(rte_eth_tx_prepare(sender->id(), 0, &wrong_length, 1), 0);
  EXPECT_EQ(rte_errno, EINVAL);

  std::array mbufs = {wrong_length, pool.mbuf(packet.frame()), pool.mbuf(packet.frame())};
  packet.ask_for_offloads(mbufs[1], 9000);  // Over the MTU.
  packet.ask_for_offloads(mbufs[2], 1);     // More segments than any ring holds.
  sender->send(mbufs);
  expect_traffic();
  EXPECT_EQ(sender->stats().oerrors, 3) << sender->describe();
}

TEST_P(Offloads, PacketTypesAreAmongThoseAdvertised) {
  for (const std::uint64_t offloads : {std::uint64_t{0}, RTE_ETH_RX_OFFLOAD_CHECKSUM}) {
    connect(with_offloads(offloads, 0));
    std::set<std::uint32_t> advertised = {0};
    std::array<std::uint32_t, 32> types{};
    ASSERT_GT(rte_eth_dev_get_supported_ptypes(receiver->id(), RTE_PTYPE_ALL_MASK, types.data(),
                                               types.size()),
              0);
    advertised.insert(types.begin(), types.end());
    for (const Packet& packet : every_ip_shape(IPPROTO_UDP)) {
      sender->send(packet.frame());
      const Mbuf arrived = receive_data(*receiver);
      const std::uint32_t type = arrived->packet_type;
      EXPECT_EQ(RTE_ETH_IS_IPV4_HDR(type) != 0, packet.ipv4());
      EXPECT_EQ(RTE_ETH_IS_IPV6_HDR(type) != 0, !packet.ipv4());
      EXPECT_EQ(type & RTE_PTYPE_L4_MASK, offloads != 0 ? RTE_PTYPE_L4_UDP : 0);
      EXPECT_EQ(arrived->ol_flags != 0, offloads != 0);
      EXPECT_EQ(arrived->port, receiver->id());
      for (const std::uint32_t layer : {RTE_PTYPE_L2_MASK, RTE_PTYPE_L3_MASK, RTE_PTYPE_L4_MASK}) {
        EXPECT_TRUE(advertised.contains(type & layer)) << std::hex << type;
      }
    }
    TearDown();
  }
}

TEST_P(Offloads, ChainsOfAnyShapeAreSent) {
  connect({}, with_offloads(0, RTE_ETH_TX_OFFLOAD_MULTI_SEGS));
  const Frame frame = udp_frame(flow, 7, 1400);
  for (const std::size_t piece : {5, 14, 20, 350, 700}) {
    rte_mbuf* head = pool.mbuf(std::span{frame}.first(piece));
    rte_pktmbuf_chain(head, pool.mbuf({}));
    for (std::size_t start = piece; start < frame.size(); start += piece) {
      rte_pktmbuf_chain(head, pool.mbuf(std::span{frame}.subspan(start, piece)));
    }
    sender->send({&head, 1});
    EXPECT_EQ(intact_sequence(receiver->receive_udp(1).at(0)), 7) << piece;
  }
}

TEST_P(Offloads, ScatteredReceiveChainsSmallBuffers) {
  const Pool small{{.buffer_size = RTE_PKTMBUF_HEADROOM + 1024}};
  connect();
  receiver->stop();
  PortOptions options = with_offloads(RTE_ETH_RX_OFFLOAD_SCATTER | RTE_ETH_RX_OFFLOAD_CHECKSUM, 0);
  options.rx_descriptors = 128;
  receiver->configure(small, options);
  receiver->start();
  receiver->wait_link();
  establish(*sender, *receiver, flow);
  for (std::size_t size = 64; size <= 1514; size += 5) {
    sender->send(udp_frame(flow, size, size));
    const Mbuf arrived = receive_data(*receiver);
    const char* reason = nullptr;
    ASSERT_EQ(rte_mbuf_check(arrived.get(), 1, &reason), 0) << reason;
    ASSERT_EQ(intact_sequence(frame_of(arrived.get())), size);
    ASSERT_EQ(arrived->ol_flags, RTE_MBUF_F_RX_IP_CKSUM_GOOD | RTE_MBUF_F_RX_L4_CKSUM_GOOD);
    ASSERT_GE(arrived->nb_segs, 1 + size / 1152);
  }
  receiver.reset();
}

TEST_P(Offloads, FastFreeReturnsEveryMbufFitForReuse) {
  PortOptions options =
      with_offloads(0, RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE | RTE_ETH_TX_OFFLOAD_MULTI_SEGS);
  options.tx_descriptors = 64;
  connect({}, options);
  for (unsigned round = 0; round < 8; ++round) {
    expect_traffic(40);
    const Frame frame = udp_frame(flow, round, 1000);
    rte_mbuf* chain = pool.mbuf(std::span{frame}.first(500));
    rte_pktmbuf_chain(chain, pool.mbuf(std::span{frame}.subspan(500)));
    sender->send({&chain, 1});
    EXPECT_EQ(intact_sequence(receiver->receive_udp(1).at(0)), round);
  }
  TearDown();
  rte_mempool_obj_iter(
      pool.get(),
      [](rte_mempool*, void*, void* object, unsigned) {
        const auto* mbuf = static_cast<const rte_mbuf*>(object);
        EXPECT_TRUE(mbuf->next == nullptr && mbuf->nb_segs == 1 && rte_mbuf_refcnt_read(mbuf) == 1);
      },
      nullptr);
}

}  // namespace
}  // namespace ibpmd::test
