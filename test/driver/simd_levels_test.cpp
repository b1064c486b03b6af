// The burst functions give the same results on both HCA paths, with each set of vector
// instructions.
#include <fmt/core.h>
#include <gtest/gtest.h>
#include <rte_cpuflags.h>

#include <algorithm>
#include <random>

#include "ibpmd/sim/control.h"
#include "support/neighbours.hpp"

// In DPDK 22.11 this header has C linkage only if another has included it.
extern "C" {
#include <rte_vect.h>
}

namespace ibpmd::test {
namespace {

class SimdLevels : public testing::Test {
 protected:
  ~SimdLevels() override { rte_vect_set_max_simd_bitwidth(usual_bits_); }

 private:
  const std::uint16_t usual_bits_ = rte_vect_get_max_simd_bitwidth();
};

// All that an application can see of a received packet.
struct Seen {
  Frame frame;
  std::array<std::uint64_t, 7> fields;
  bool operator==(const Seen&) const = default;
};

struct Results {
  std::vector<std::vector<Seen>> queues;
  std::map<std::string, std::uint64_t> counters;
};

struct Variant {
  std::string path;
  std::uint16_t simd_bits;
  bool fast_free;
};

// Mostly plain IPv4, so that the vector loops run, with one oddity at a time in any lane.
class SeededBursts {
 public:
  SeededBursts(const Variant& variant, std::uint16_t queues)
      : from_{"id=1,ip=10.0.0.1/24,ip=fd00::1/64,path=" + variant.path, pool_, sending(variant)},
        to_{"id=2,ip=10.0.0.2/24,ip=fd00::2/64,group=239.1.2.3,poller=inline,path=" + variant.path,
            pool_, receiving(variant, queues)},
        other_{"id=3,ip=10.0.0.3/24,path=verbs", pool_, {.rx_descriptors = 256}},
        results_{.queues = std::vector<std::vector<Seen>>(queues), .counters = {}} {}

  Results run() {
    for (const Flow& flow : {named_, by_address_, ipv6_, to_group_, elsewhere_}) resolve(flow);
    for (const Flow& flow : {named_, ipv6_}) EXPECT_TRUE(gets_to_know(to_, flow.from));
    rte_eth_xstats_reset(from_.id());
    results_.queues.assign(results_.queues.size(), {});
    for (unsigned burst = 0; burst < 80; ++burst) send_burst();
    for (const char* name : {"tx_good_packets", "tx_good_bytes", "tx_errors", "tx_ether_type",
                             "tx_bad_length", "tx_malformed", "tx_handed_over", "ib_resets"}) {
      results_.counters[name] = from_.xstat(name);
    }
    const rte_eth_stats stats = to_.stats();
    EXPECT_EQ(stats.ipackets, packets_);
    EXPECT_EQ(stats.ibytes, bytes_);
    // Multicast comes by another QP, so its place among the unicast depends on the bursts' sizes.
    for (auto& queue : results_.queues) {
      std::stable_partition(queue.begin(), queue.end(),
                            [](const Seen& seen) { return seen.frame[0] % 2 == 0; });
    }
    return results_;
  }

 private:
  static PortOptions sending(const Variant& variant) {
    rte_vect_set_max_simd_bitwidth(variant.simd_bits);
    PortOptions options{.rx_descriptors = 256, .tx_descriptors = 256};
    if (variant.fast_free) options.conf.txmode.offloads = RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;
    return options;
  }

  static PortOptions receiving(const Variant& variant, std::uint16_t queues) {
    PortOptions options = sending(variant);
    options.rx_queues = queues;
    if (queues > 1) {
      options.conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
      options.conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_NONFRAG_IPV4_UDP;
    }
    return options;
  }

  void resolve(const Flow& flow) {
    const std::size_t elsewhere = flow.to == elsewhere_.to ? 1 : 0;
    send_and_receive({pool_.mbuf(udp_frame(flow, 0))}, 1 - elsewhere, elsewhere);
  }

  void send_burst() {
    std::vector<rte_mbuf*> mbufs;
    std::size_t here = 0;
    std::size_t elsewhere = 0;
    const std::size_t longest = random_() % 2 == 0 ? 70 : 2058;
    const unsigned rarity = random_() % 2 == 0 ? 400 : 60;
    for (unsigned left = 1 + random_() % 150; left > 0; --left) {
      const unsigned oddity = random_() % rarity;
      const std::array flows{by_address_, ipv6_, to_group_, elsewhere_};
      Flow flow = oddity < flows.size() ? flows[oddity] : named_;
      flow.from_port = 1024 + random_() % 1000;
      Frame frame = udp_frame(flow, sequence_++, longest - random_() % (longest - 45));
      if (oddity == 4) frame[12] = 0x81;
      if (oddity == 5) frame.pop_back();
      if (oddity == 6 && frame.size() < longest) frame.push_back(0);  // Padding.
      rte_mbuf* const mbuf = (oddity == 7 ? second_pool_ : pool_).mbuf(frame);
      if (oddity == 8) ++mbuf->pkt_len;
      if (oddity == 9 && mbuf->nb_segs == 1) move_to_end(mbuf);
      mbufs.push_back(mbuf);
      if (oddity == 10) {
        rte_pktmbuf_refcnt_update(mbuf, 1);
        mbufs.push_back(mbuf);
        ++here;
      }
      if (oddity != 4 && oddity != 5 && oddity != 8) ++(oddity == 3 ? elsewhere : here);
    }
    send_and_receive(mbufs, here, elsewhere);
  }

  static void move_to_end(rte_mbuf* mbuf) {
    const auto* data = rte_pktmbuf_mtod(mbuf, const void*);
    mbuf->data_off = mbuf->buf_len - mbuf->data_len;
    std::memmove(rte_pktmbuf_mtod(mbuf, void*), data, mbuf->data_len);
  }

  // The adapter stands still between steps, so that whole bursts wait to be received.
  void send_and_receive(std::vector<rte_mbuf*> mbufs, std::size_t here, std::size_t elsewhere) {
    ibpmd_sim_pause();
    std::span<rte_mbuf*> unsent = mbufs;
    const bool arrived = eventually([&] {
      unsent = unsent.subspan(rte_eth_tx_burst(from_.id(), 0, unsent.data(), unsent.size()));
      ibpmd_sim_step();
      for (std::size_t queue = 0; queue < results_.queues.size(); ++queue) here -= take(queue);
      elsewhere -= std::ranges::count_if(
          other_.poll(), [](const Frame& frame) { return is_udp(frame) && frame[0] % 2 == 0; });
      from_.poll();
      return unsent.empty() && here == 0 && elsewhere == 0;
    });
    ibpmd_sim_resume();
    if (!arrived) throw std::runtime_error{from_.describe() + "; " + to_.describe()};
  }

  // Returns how many UDP packets it took.
  std::size_t take(std::uint16_t queue) {
    std::array<rte_mbuf*, 100> mbufs{};
    const std::uint16_t count = rte_eth_rx_burst(to_.id(), queue, mbufs.data(), 1 + rooms_() % 100);
    const std::size_t before = results_.queues[queue].size();
    for (const rte_mbuf* mbuf : std::span{mbufs}.first(count)) {
      ++packets_;
      bytes_ += mbuf->pkt_len;
      Frame frame = frame_of(mbuf);
      if (!is_udp(frame)) continue;
      EXPECT_TRUE(intact_sequence(frame));
      EXPECT_EQ(mbuf->port, to_.id());
      results_.queues[queue].push_back({frame,
                                        {mbuf->pkt_len, mbuf->data_off, mbuf->nb_segs, mbuf->refcnt,
                                         mbuf->packet_type, mbuf->ol_flags, mbuf->hash.rss}});
    }
    rte_pktmbuf_free_bulk(mbufs.data(), count);
    return results_.queues[queue].size() - before;
  }

  const Flow named_{.from = "10.0.0.1", .to = "10.0.0.2", .to_mac = neighbour_mac("10.0.0.2")};
  const Flow by_address_{.from = "10.0.0.1", .to = "10.0.0.2"};
  const Flow ipv6_{.from = "fd00::1", .to = "fd00::2"};
  const Flow to_group_{.from = "10.0.0.1", .to = "239.1.2.3", .to_mac = {1, 0, 0x5e, 1, 2, 3}};
  const Flow elsewhere_{.from = "10.0.0.1", .to = "10.0.0.3", .to_mac = neighbour_mac("10.0.0.3")};

  Pool pool_{{.cache = 64}};
  Pool second_pool_{{.mbufs = 511}};
  Port from_;
  Port to_;
  Port other_;
  std::mt19937 random_{7};
  std::mt19937 rooms_{8};
  std::uint32_t sequence_ = 1;
  std::uint64_t packets_ = 0;
  std::uint64_t bytes_ = 0;
  Results results_;
};

TEST_F(SimdLevels, SendAndReceiveAlike) {
  for (const std::uint16_t queues : {1, 3}) {
    const Results portable = SeededBursts{{"direct", 64, false}, queues}.run();
    for (const auto& queue : portable.queues) EXPECT_GT(queue.size(), 1000U);
    EXPECT_GT(portable.counters.at("tx_errors"), 50U);
    for (const Variant& variant : {Variant{"direct", 128, false}, Variant{"direct", 256, true},
                                   Variant{"verbs", 256, false}}) {
      SCOPED_TRACE(fmt::format("{}, {} bits, {} queues", variant.path, variant.simd_bits, queues));
      const Results results = SeededBursts{variant, queues}.run();
      EXPECT_TRUE(results.queues == portable.queues);
      EXPECT_EQ(results.counters, portable.counters);
    }
  }
  ibpmd_sim_counters adapter{};
  ASSERT_EQ(ibpmd_sim_read_counters(nullptr, &adapter), 0);
  EXPECT_EQ(adapter.violations, 0U);
}

TEST_F(SimdLevels, FollowTheLimitThatEalHas) {
  std::map<std::uint16_t, std::string> names{
      {64, "portable"}, {128, "portable"}, {512, "portable"}};
#ifdef __x86_64__
  names[128] = "SSE4.2";
  names[512] = rte_cpu_get_flag_enabled(RTE_CPUFLAG_AVX2) == 1 ? "AVX2" : "SSE4.2";
#elif defined(__aarch64__)
  names[128] = names[512] = "NEON";
#endif
  const Pool pool;
  Port port{"path=direct,poller=inline", pool};
  for (const auto& [bits, name] : names) {
    port.stop();
    ASSERT_EQ(rte_vect_set_max_simd_bitwidth(bits), 0);
    port.start();
    rte_eth_burst_mode mode{};
    ASSERT_EQ(rte_eth_rx_burst_mode_get(port.id(), 0, &mode), 0);
    EXPECT_EQ(mode.info, "direct, inline poller, " + name);
    ASSERT_EQ(rte_eth_tx_burst_mode_get(port.id(), 0, &mode), 0);
    EXPECT_EQ(mode.info, "direct, " + name);
  }
}

}  // namespace
}  // namespace ibpmd::test
