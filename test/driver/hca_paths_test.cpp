// The direct path and the verbs path are chosen as documented, and give the same results.
#include <fmt/core.h>
#include <gtest/gtest.h>
#include <rte_malloc.h>
#include <rte_pmd_ib.h>

#include <random>

#include "ibpmd/sim/control.h"
#include "support/neighbours.hpp"
#include "support/subnet.hpp"

namespace ibpmd::test {
namespace {

rte_pmd_ib_info info_of(const Port& port) {
  rte_pmd_ib_info info{};
  EXPECT_EQ(rte_pmd_ib_get_info(port.id(), &info), 0);
  return info;
}

ibpmd_sim_counters adapter_counters() {
  ibpmd_sim_counters counters{};
  EXPECT_EQ(ibpmd_sim_read_counters(nullptr, &counters), 0);
  return counters;
}

// The frame in up to five segments, cut anywhere.
rte_mbuf* chain_of(const Pool& pool, const Frame& frame, std::mt19937& random) {
  rte_mbuf* head = nullptr;
  std::span<const std::uint8_t> rest{frame};
  for (unsigned cuts = random() % 2 == 0 ? 0 : random() % 5; !rest.empty(); --cuts) {
    const std::size_t length = cuts == 0 ? rest.size() : 1 + random() % rest.size();
    rte_mbuf* segment = pool.mbuf(rest.first(length));
    rest = rest.subspan(length);
    if (head == nullptr) {
      head = segment;
    } else {
      rte_pktmbuf_chain(head, segment);
    }
  }
  return head;
}

struct Outcome {
  std::vector<Frame> sent;
  std::vector<Frame> received;
  std::map<std::string, std::uint64_t> counters;
};

// Unicast and multicast over IPv4 and IPv6, of every size and shape, among frames that must be
// dropped, in bursts of any length, round small rings many times.
Outcome run_seeded_traffic(const std::string& path, unsigned seed) {
  const Pool pool{{.cache = 64}};
  const PortOptions small{.rx_descriptors = 256, .tx_descriptors = 64};
  Port from{"id=1,ip=10.0.0.1/24,ip=fd00::1/64,path=" + path, pool, small};
  Port to{"id=2,ip=10.0.0.2/24,ip=fd00::2/64,group=239.1.2.3,path=" + path, pool, small};
  const std::array flows{
      Flow{.from = "10.0.0.1", .to = "10.0.0.2", .to_mac = neighbour_mac("10.0.0.2")},
      Flow{.from = "10.0.0.1", .to = "10.0.0.2"}, Flow{.from = "fd00::1", .to = "fd00::2"},
      Flow{.from = "10.0.0.1", .to = "239.1.2.3", .to_mac = {1, 0, 0x5e, 1, 2, 3}}};
  // Packets that wait for a route can be overtaken by those of other flows.
  for (const Flow& flow : flows) establish(from, to, flow);
  for (const Flow& flow : flows) EXPECT_TRUE(gets_to_know(to, flow.from));
  rte_eth_xstats_reset(from.id());

  Outcome outcome;
  std::mt19937 random{seed};
  for (unsigned burst = 0; burst < 60; ++burst) {
    std::vector<rte_mbuf*> mbufs;
    for (unsigned left = 1 + random() % 100; left > 0; --left) {
      const std::size_t size = random() % 2 == 0 ? 46 + random() % 40 : 46 + random() % 2013;
      Frame frame = udp_frame(flows[random() % flows.size()], outcome.sent.size(), size);
      const unsigned defect = random() % 30;
      if (defect == 0) frame[12] = 0x81;
      if (defect == 1) frame.resize(1 + random() % 30);
      if (defect > 1) outcome.sent.push_back(frame);
      mbufs.push_back(chain_of(pool, frame, random));
    }
    from.send(mbufs);
    for (Frame& frame : to.receive_udp(outcome.sent.size() - outcome.received.size())) {
      outcome.received.push_back(std::move(frame));
    }
  }
  for (const char* name : {"tx_good_packets", "tx_good_bytes", "tx_errors", "tx_ether_type",
                           "tx_too_short", "tx_malformed", "tx_copied", "ib_resets"}) {
    outcome.counters[name] = from.xstat(name);
  }
  return outcome;
}

TEST(HcaPaths, DeliverTheSameFramesAndCountTheSameDrops) {
  for (const unsigned seed : {1, 2}) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const Outcome direct = run_seeded_traffic("direct", seed);
    const Outcome verbs = run_seeded_traffic("verbs", seed);
    ASSERT_EQ(direct.received.size(), verbs.received.size());
    for (std::size_t index = 0; index < direct.received.size(); ++index) {
      ASSERT_EQ(direct.received[index], verbs.received[index]) << "frame " << index;
    }
    EXPECT_EQ(direct.counters, verbs.counters);

    ASSERT_EQ(direct.received.size(), direct.sent.size());
    for (std::size_t index = 0; index < direct.sent.size(); ++index) {
      const Frame& sent = direct.sent[index];
      const Frame& received = direct.received[index];
      ASSERT_TRUE(std::equal(sent.begin() + 12, sent.end(), received.begin() + 12, received.end()))
          << "frame " << index;
      ASSERT_EQ(received[6], sent[12] == 0x86 ? 0x0a : 0x06) << "the source MAC of frame " << index;
    }
    EXPECT_GT(direct.counters.at("tx_copied"), 0U);
    EXPECT_GT(direct.counters.at("tx_errors"), 0U);
  }
  EXPECT_EQ(adapter_counters().violations, 0U);
}

TEST(HcaPaths, SendCountersWrapAtSixteenBits) {
  const Pool pool;
  Port from{"id=1,ip=10.0.0.1/24,path=direct", pool};
  Port to{"id=2,ip=10.0.0.2/24,path=direct", pool};
  const Flow flow{.from = "10.0.0.1", .to = "10.0.0.2", .to_mac = neighbour_mac("10.0.0.2")};
  establish(from, to, flow);
  const std::vector<Frame> frames = udp_frames(flow, 251);
  for (unsigned sent = 0; sent < 70'000; sent += frames.size()) {
    from.send(frames);
    ASSERT_EQ(to.receive_udp(frames.size()).size(), frames.size());
  }
  EXPECT_EQ(from.xstat("ib_resets") + to.xstat("ib_resets"), 0U);
}

TEST(HcaPaths, AutoTakesTheDirectPathOnMlx5) {
  const Pool pool;
  EXPECT_EQ(info_of(Port{"", pool}).path, RTE_PMD_IB_PATH_DIRECT);
}

TEST(HcaPaths, AFailedSelfCheckMeansVerbsOrNoStart) {
  const Pool pool;
  sim({"fault", "h1", "stall", "always"});
  EXPECT_EQ(info_of(Port{"watchdog_ms=0", pool}).path, RTE_PMD_IB_PATH_VERBS);
  Port insistent{"path=direct"};
  insistent.configure(pool);
  EXPECT_EQ(rte_eth_dev_start(insistent.id()), -ENOTSUP);
  sim({"fault", "h1", "clear"});
  EXPECT_EQ(rte_eth_dev_start(insistent.id()), 0);
}

TEST(HcaPaths, SingleQpSendsEverythingFromTheReceiveQp) {
  for (const std::string path : {"direct", "verbs"}) {
    const Pool pool;
    Port single{"id=1,ip=10.0.0.1/24,single_qp=1,path=" + path, pool};
    EXPECT_EQ(adapter_counters().qps, 1U);
    rte_eth_dev_info info{};
    ASSERT_EQ(rte_eth_dev_info_get(single.id(), &info), 0);
    EXPECT_EQ(info.max_tx_queues, 1);

    Port other{"id=2,ip=10.0.0.2/24", pool};
    single.send(udp_frames({.from = "10.0.0.1", .to = "10.0.0.2"}, 40));
    EXPECT_EQ(intact_sequence(other.receive_udp(40).back()), 39U);
    other.send(udp_frame({.from = "10.0.0.2", .to = "10.0.0.1"}, 7));
    EXPECT_EQ(intact_sequence(single.receive_udp(1).front()), 7U);
  }
}

TEST(HcaPaths, AnUnsignalledTailOnTheSingleQpIsNoStall) {
  const Pool pool;
  Port single{"id=1,ip=10.0.0.1/24,single_qp=1,path=direct,watchdog_ms=1500", pool};
  Port other{"id=2,ip=10.0.0.2/24", pool};
  const Flow out{.from = "10.0.0.1", .to = "10.0.0.2"};
  const Flow in{.from = "10.0.0.2", .to = "10.0.0.1"};
  establish(other, single, in);
  establish(single, other, out);
  EXPECT_TRUE(throughout(std::chrono::milliseconds{2500}, [&] {
    other.send(udp_frame(in, 0));
    single.poll();
    return single.xstat("ib_resets") == 0;
  }));
}

TEST(HcaPaths, AFrameInAPinnedBufferStaysMarkedAsExternal) {
  constexpr unsigned kMbufs = 255;
  const std::unique_ptr<void, void (*)(void*)> memory{
      rte_malloc(nullptr, kMbufs * RTE_MBUF_DEFAULT_BUF_SIZE, 0), rte_free};
  const rte_pktmbuf_extmem buffers{memory.get(), RTE_BAD_IOVA, kMbufs * RTE_MBUF_DEFAULT_BUF_SIZE,
                                   RTE_MBUF_DEFAULT_BUF_SIZE};
  const std::unique_ptr<rte_mempool, void (*)(rte_mempool*)> pinned{
      rte_pktmbuf_pool_create_extbuf("pinned", kMbufs, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE,
                                     SOCKET_ID_ANY, &buffers, 1),
      rte_mempool_free};
  const Pool pool;
  Port from{"id=1,ip=10.0.0.1/24", pool};
  Port to{"id=2,ip=10.0.0.2/24"};
  to.configure(pool);
  ASSERT_EQ(rte_eth_rx_queue_setup(to.id(), 0, 64, SOCKET_ID_ANY, nullptr, pinned.get()), 0);
  to.start();
  to.wait_link();
  from.send(udp_frame({.from = "10.0.0.1", .to = "10.0.0.2"}, 0));
  rte_mbuf* frame = nullptr;
  ASSERT_TRUE(eventually([&] { return rte_eth_rx_burst(to.id(), 0, &frame, 1) == 1; }));
  EXPECT_TRUE(RTE_MBUF_HAS_EXTBUF(frame));
  rte_pktmbuf_free(frame);

  from.send(udp_frames({.from = "10.0.0.1", .to = "10.0.0.2"}, 40));
  std::uint32_t sequence = 0;
  for (const Frame& each : to.receive_udp(40)) {
    // The frame above may have been ARP.
    if (intact_sequence(each) == 0) continue;
    EXPECT_EQ(intact_sequence(each), ++sequence);
  }
  EXPECT_GE(sequence, 38U);
}

TEST(HcaPaths, ADatagramLongerThanTheMbufIsCountedAndTheQueueLives) {
  for (const std::string path : {"direct", "verbs"}) {
    const Pool pool;
    const Pool short_buffers{{.buffer_size = RTE_PKTMBUF_HEADROOM + 1600}};
    Port from{"id=1,ip=10.0.0.1/24", pool};
    Port to{"id=2,ip=10.0.0.2/24,path=" + path, short_buffers};
    const Flow flow{.from = "10.0.0.1", .to = "10.0.0.2"};
    establish(from, to, flow);
    constexpr std::size_t kLongestThatFits = RTE_PKTMBUF_HEADROOM + 1600 - 118;
    from.send(udp_frame(flow, 1, kLongestThatFits + 1));
    from.send(udp_frame(flow, 2, kLongestThatFits));
    EXPECT_EQ(intact_sequence(to.receive_udp(1).front()), 2U);
    EXPECT_TRUE(eventually([&] { return to.poll(), to.xstat("rx_too_long") == 1; }));
    EXPECT_EQ(to.xstat("ib_resets"), 0U);
  }
}

}  // namespace
}  // namespace ibpmd::test

int main(int argc, char** argv) {
  ibpmd::test::Setup setup;
  if (argc > 1 && std::string_view{argv[1]} == "--grh-required") {
    setup.up = {"--set", "h1:grh-required"};
  }
  return ibpmd::test::run_tests(argc, argv, setup);
}
