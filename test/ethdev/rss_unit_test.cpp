#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <thread>

#include "ethdev/packets.hpp"
#include "rx/rss.hpp"

namespace ibpmd::test {
namespace {

using driver::Rss;
using driver::Toeplitz;

Frame datagram_of(const Packet& packet) {
  Frame datagram = packet.frame();
  datagram.erase(datagram.begin(), datagram.begin() + 12);
  datagram.insert(datagram.begin() + 2, 2, 0);
  return datagram;
}

class RssUnit : public testing::TestWithParam<Toeplitz::Method> {
 protected:
  void SetUp() override {
    if (GetParam() > Toeplitz::best_method()) GTEST_SKIP() << "no carry-less multiplication";
  }

  void choose(std::uint64_t types) {
    ASSERT_TRUE(rss.configure(rss_conf(key.data(), 40, types), 4));
  }

  std::optional<std::uint32_t> hash(const Frame& datagram) const {
    const Rss::Hash result = rss.hash(datagram.data(), datagram.size());
    return result.valid ? std::optional{result.value} : std::nullopt;
  }
  std::optional<std::uint32_t> hash(const Packet& packet) const {
    return hash(datagram_of(packet));
  }

  Rss rss{GetParam()};
  RssKey key = random_rss_key(1);
  std::array<rte_eth_rss_reta_entry64, Rss::kRetaSize / 64> reta{};
};

INSTANTIATE_TEST_SUITE_P(, RssUnit,
                         testing::Values(Toeplitz::Method::tables, Toeplitz::Method::carryless),
                         [](const auto& method) {
                           return method.index == 0 ? "tables" : "carryless";
                         });

TEST_P(RssUnit, IsOffUntilConfigured) {
  EXPECT_FALSE(rss.enabled());
  EXPECT_EQ(hash(Packet{}), std::nullopt);
  choose(Rss::kHashTypes);
  EXPECT_TRUE(rss.enabled());
  EXPECT_EQ(rss.queue_of({.value = 3, .valid = false}), 0);
}

TEST_P(RssUnit, MatchesThePublishedVectors) {
  choose(0);
  for (const RssVector& vector : published_rss_vectors()) {
    ASSERT_TRUE(rss.configure(rss_conf(nullptr, 0, RTE_ETH_RSS_IP), 4));
    EXPECT_EQ(hash(vector.packet), vector.of_addresses);
    ASSERT_TRUE(rss.update(rss_conf(nullptr, 0, RTE_ETH_RSS_TCP)));
    EXPECT_EQ(hash(vector.packet), vector.with_ports);
  }
}

TEST_P(RssUnit, MatchesTheDefinitionForAnyKeyAndHeaderShape) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    key = random_rss_key(seed);
    choose(Rss::kHashTypes);
    for (const std::uint8_t protocol : {IPPROTO_TCP, IPPROTO_UDP, IPPROTO_SCTP, IPPROTO_GRE}) {
      for (Packet packet : every_ip_shape(protocol)) {
        packet.from_port = seed * 40503;
        packet.to_port = ~(seed * 911);
        EXPECT_EQ(hash(packet), reference_hash(key, packet, protocol != IPPROTO_GRE));
      }
    }
  }
}

TEST_P(RssUnit, HashesOnlyTheChosenTypes) {
  const Packet udp;
  const Packet tcp{.protocol = IPPROTO_TCP};
  const Packet udp6{.from = "fd00::1", .to = "fd00::2"};
  choose(RTE_ETH_RSS_NONFRAG_IPV4_UDP);
  EXPECT_EQ(hash(udp), reference_hash(key, udp, true));
  EXPECT_EQ(hash(tcp), std::nullopt);
  EXPECT_EQ(hash(udp6), std::nullopt);
  choose(RTE_ETH_RSS_NONFRAG_IPV4_UDP | RTE_ETH_RSS_IPV4);
  EXPECT_EQ(hash(tcp), reference_hash(key, tcp, false));
}

TEST_P(RssUnit, FragmentsHashByTheirAddresses) {
  choose(Rss::kHashTypes);
  for (const std::uint16_t flags_and_offset : {0x2000, 0x0001, 0x1000}) {
    Frame datagram = datagram_of({});
    store_be<std::uint16_t>(&datagram[4 + 6], flags_and_offset);
    EXPECT_EQ(hash(datagram), reference_hash(key, {}, false));
  }
  const Packet ipv6{.from = "fd00::1", .to = "fd00::2", .options = true};
  Frame datagram = datagram_of(ipv6);
  datagram[4 + 6] = IPPROTO_FRAGMENT;
  EXPECT_EQ(hash(datagram), reference_hash(key, ipv6, false));
}

TEST_P(RssUnit, ASymmetricKeyGivesBothDirectionsOneHash) {
  for (std::size_t i = 0; i < key.size(); ++i) key[i] = i % 2 == 0 ? 0x6d : 0x5a;
  choose(Rss::kHashTypes);
  for (auto [packet, of_addresses, with_ports] : published_rss_vectors()) {
    const std::uint32_t forward = hash(packet).value();
    std::swap(packet.from, packet.to);
    std::swap(packet.from_port, packet.to_port);
    EXPECT_EQ(hash(packet), forward);
  }
}

TEST_P(RssUnit, ReadsNoFurtherThanTheDatagram) {
  choose(Rss::kHashTypes);
  for (const Packet& packet : every_ip_shape(IPPROTO_UDP)) {
    const Frame whole = datagram_of(packet);
    for (std::size_t length = 0; length <= whole.size(); ++length) {
      std::optional<std::uint32_t> expected;
      if (length >= (packet.ipv4() ? 24 : 44)) {
        expected = reference_hash(key, packet, length >= 4 + packet.l3_length() + 4);
      }
      EXPECT_EQ(hash(Frame(whole.begin(), whole.begin() + length)), expected) << length;
    }
  }
  Frame arp = datagram_of({});
  arp[1] = 0x06;
  EXPECT_EQ(hash(arp), std::nullopt);
}

TEST_P(RssUnit, FourAtOnceHashAsTheyDoOneByOneOrAreDeclined) {
#ifdef IBPMD_X86_VECTORS
  std::mt19937 random{3};
  unsigned taken = 0;
  for (unsigned round = 0; round < 2000; ++round) {
    const std::uint64_t types[] = {Rss::kHashTypes, RTE_ETH_RSS_UDP, RTE_ETH_RSS_TCP,
                                   RTE_ETH_RSS_IP};
    if (round % 50 == 0) {
      key = random_rss_key(round);
      choose(types[round / 50 % 4]);
    }
    Four<Frame> four;
    for (Frame& datagram : four) {
      datagram = datagram_of({.protocol = random() % (round % 3 + 1) == round % 2
                                              ? std::uint8_t{IPPROTO_TCP}
                                              : std::uint8_t{IPPROTO_UDP}});
      std::generate_n(&datagram[16], 12, std::ref(random));
      if (random() % 4 == 0) datagram[random() % 16] ^= 1 << random() % 8;
    }
    const auto starts = four_of([&](int lane) -> const std::uint8_t* { return four[lane].data(); });
    const Rss::FourAtOnce hasher{rss};
    if (!hasher.takes(starts)) continue;
    ++taken;
    const U32x4 hashes = hasher.hash<driver::Simd::kSse42>(starts);
    for (int lane = 0; lane < 4; ++lane) ASSERT_EQ(hashes[lane], hash(four[lane]));
  }
  EXPECT_EQ(taken > 400, GetParam() == Toeplitz::Method::carryless) << taken;
#else
  GTEST_SKIP() << "only x86 hashes four at once";
#endif
}

TEST_P(RssUnit, TheTableChangesWhereItIsMaskedAndConfiguringResetsIt) {
  choose(Rss::kHashTypes);
  reta[1].mask = 1 << 2;
  reta[1].reta[2] = 1;
  ASSERT_TRUE(rss.update_reta(reta.data(), Rss::kRetaSize));
  for (auto& group : reta) group.mask = UINT64_MAX;
  ASSERT_TRUE(rss.query_reta(reta.data(), Rss::kRetaSize));
  for (unsigned index = 0; index < Rss::kRetaSize; ++index) {
    EXPECT_EQ(reta[index / 64].reta[index % 64], index == 66 ? 1 : index % 4);
    EXPECT_EQ(rss.queue_of({0xabc000 + index, true}), index == 66 ? 1 : index % 4);
  }
  choose(Rss::kHashTypes);
  EXPECT_EQ(rss.queue_of({66, true}), 2);
}

TEST_P(RssUnit, ARefusedChangeChangesNothing) {
  choose(RTE_ETH_RSS_UDP);
  RssKey other = random_rss_key(2);
  EXPECT_EQ(rss.update(rss_conf(other.data(), 39, RTE_ETH_RSS_IP)).error().code, EINVAL);
  EXPECT_EQ(rss.configure(rss_conf(other.data(), 40, RTE_ETH_RSS_VXLAN), 2).error().code, EINVAL);
  reta[0] = {.mask = 3, .reta = {3, 4}};
  EXPECT_EQ(rss.update_reta(reta.data(), Rss::kRetaSize).error().code, EINVAL);
  EXPECT_EQ(rss.query_reta(reta.data(), 64).error().code, EINVAL);

  rte_eth_rss_conf now = rss_conf(other.data(), 40, 0);
  rss.query(now);
  EXPECT_EQ(other, key);
  EXPECT_EQ(now.rss_hf, RTE_ETH_RSS_UDP);
  EXPECT_EQ(rss.queue_of({0, true}), 0);
  EXPECT_EQ(rss.queue_of({3, true}), 3);
}

TEST_P(RssUnit, APollerStaysWithinTheQueuesWhileSettingsChange) {
  choose(Rss::kHashTypes);
  const Frame datagram = datagram_of({});
  std::atomic<bool> done = false;
  std::thread poller{[&] {
    do {
      ASSERT_LT(rss.queue_of(rss.hash(datagram.data(), datagram.size())), 4);
    } while (!done);
  }};
  for (unsigned seed = 0; seed < 20; ++seed) {
    key = random_rss_key(seed);
    choose(seed % 2 == 0 ? 0 : Rss::kHashTypes);
  }
  done = true;
  poller.join();
  EXPECT_EQ(hash(datagram), reference_hash(key, {}, true));
}

}  // namespace
}  // namespace ibpmd::test
