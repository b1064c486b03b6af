// Every fault, SM restarts, control calls and pauses, in a seeded order, under traffic.
// IBPMD_SOAK_SEED replays an order, and IBPMD_SOAK_RESETS asks for a longer run.
#include <fmt/core.h>
#include <malloc.h>
#include <unistd.h>

#include <random>

#include "recovery/traffic.hpp"

extern "C" [[gnu::weak]] std::size_t __sanitizer_get_current_allocated_bytes();  // NOLINT

namespace ibpmd::test {
namespace {

std::uint64_t from_environment(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

std::size_t heap_in_use() {
  if (__sanitizer_get_current_allocated_bytes != nullptr) {
    return __sanitizer_get_current_allocated_bytes();
  }
  return mallinfo2().uordblks + mallinfo2().hblkhd;
}

// For longer than any deadline of the port's.
void pause_process() {
  const std::string script = fmt::format("kill -STOP {0}; sleep 0.7; kill -CONT {0}", getpid());
  EXPECT_EQ(std::system(script.c_str()), 0);
}

class Soak : public Rig {
 protected:
  struct Move {
    std::string name;
    unsigned copies;               // In each round.
    std::function<void()> play{};  // Without it, the name is a fault's.
  };

  std::vector<Move> moves(unsigned quick_resets) {
    const std::uint16_t id = port->id();
    const auto spell_of = [this](const char* fault, const char* end) {
      return [=, this] {
        inject(fault);
        linger();
        inject(end);
      };
    };
    return {
        {"fatal keep-link 0", quick_resets},
        {"cq-overrun", quick_resets},
        {"fatal", 1},
        {"fatal twice keep-link 4", 3},
        {"fatal silent keep-link 2", 3},
        {"lid-change", 1},
        {"mad-delay 5", 2},
        {"mad-loss 0.2", 1},
        {"loss 0.2", 2},
        {"remove and add", 1, spell_of("remove", "add")},
        {"link-down and link-up", 1, spell_of("link-down", "link-up")},
        {"a short wedge", 2, spell_of("wedge", "unwedge")},
        {"a long wedge", 1, [this] { until_noticed("wedge"); }},
        {"stall", 1, [this] { until_noticed("stall"); }},
        {"fail-command", 4, [this] { inject(fmt::format("fail-command {}", 1 + random() % 60)); }},
        {"sm restart", 1,
         [] {
           sim({"sm", "restart"});
         }},
        {"a pause of the application", 3,
         [this] {
           const auto no_bursts = traffic->hold();
           std::this_thread::sleep_for(30ms);
         }},
        {"a pause of the process", 1, pause_process},
        {"stop and start", 3, [=, this] { restart_after([=] { return rte_eth_dev_stop(id); }); }},
        {"reset and start", 2, [=, this] { restart_after([=] { return rte_eth_dev_reset(id); }); }},
        {"link down and up", 2,
         [=, this] {
           EXPECT_EQ(rte_eth_dev_set_link_down(id), 0);
           linger();
           EXPECT_EQ(rte_eth_dev_set_link_up(id), 0);
         }},
        {"filters", 3,
         [=, this] {
           EXPECT_EQ(rte_eth_promiscuous_enable(id), 0);
           EXPECT_EQ(rte_pmd_ib_join_group(id, "239.1.2.3"), 0);
           linger();
           EXPECT_EQ(rte_pmd_ib_leave_group(id, "239.1.2.3"), 0);
           EXPECT_EQ(rte_eth_promiscuous_disable(id), 0);
         }},
    };
  }

  void play_round(const std::vector<Move>& kinds) {
    std::vector<const Move*> deck;
    for (const Move& move : kinds) deck.insert(deck.end(), move.copies, &move);
    std::ranges::shuffle(deck, random);
    for (const Move* move : deck) {
      SCOPED_TRACE(move->name);
      move->play ? move->play() : inject(move->name);
      // Every third move lands in the recovery from the one before.
      if (random() % 3 == 0) {
        linger();
        continue;
      }
      ASSERT_TRUE(eventually([&] { return is_well(); })) << info_of(*port).link_down_reason;
      inject("clear");
    }
    inject("clear");
    ASSERT_TRUE(traffic->flows()) << port->describe() << '\n' << peer->describe();
    traffic->expect_all_accounted_for();
  }

  void linger() { std::this_thread::sleep_for(random() % 5000 * 1us); }

  void until_noticed(const std::string& fault) {
    inject("clear");
    ASSERT_TRUE(eventually([&] { return is_well(); }));
    const std::uint64_t resets = port->xstat("ib_resets");
    inject(fault);
    // An earlier move may be replacing the queues that this one stalls.
    (void)eventually([&] { return port->xstat("ib_resets") > resets; }, 3s);
    inject("clear");
  }

  // The start may fail, while the device is away.
  void restart_after(const std::function<int()>& stop) {
    const auto no_bursts = traffic->hold();
    stop();
    EXPECT_EQ(info_of(*port).qpn, 0);
    ASSERT_TRUE(eventually([&] { return rte_eth_dev_start(port->id()) == 0; }));
  }

  void run(const PortOptions& port_options);

  void TearDown() override {
    traffic.reset();
    Rig::TearDown();
  }

  std::mt19937_64 random;
  std::unique_ptr<Traffic> traffic;
};

void Soak::run(const PortOptions& port_options) {
  const std::uint64_t seed = from_environment("IBPMD_SOAK_SEED", 1);
  const std::uint64_t wanted = from_environment("IBPMD_SOAK_RESETS", 20);
  SCOPED_TRACE(fmt::format("replay with IBPMD_SOAK_SEED={} IBPMD_SOAK_RESETS={}", seed, wanted));
  fmt::print("IBPMD_SOAK_SEED={}\n", seed);  // A crash prints no trace.
  random.seed(seed);
  // So small that what tx_burst refuses during a long recovery empties it.
  pool = std::make_unique<Pool>(PoolOptions{.mbufs = 1535, .guarded = true});
  port = std::make_unique<Port>(devargs("reset_limit=0,command_ms=500,watchdog_ms=500"), *pool,
                                port_options);
  start_peer();
  events = std::make_unique<Events>(port->id());
  traffic = std::make_unique<Traffic>(*port, *pool, *peer, *peer_pool);
  ASSERT_TRUE(traffic->flows());

  const std::vector<Move> kinds = moves(std::clamp<std::uint64_t>(wanted / 2, 20, 150));
  std::optional<std::size_t> first_heap;
  for (std::uint64_t resets = 0; resets < wanted && !HasFailure();) {
    play_round(kinds);
    events->clear();
    resets = port->xstat("ib_resets");
    const std::size_t heap = heap_in_use();
    first_heap = first_heap.value_or(heap);
    Holdings held = holdings();
    fmt::print("{} resets, {} packets, heap {} KiB, {} DPDK allocations, {} descriptors\n", resets,
               traffic->arrived(), heap / 1024, held["dpdk_allocations"], held["descriptors"]);
    std::fflush(stdout);
    EXPECT_LT(heap, *first_heap + 512 * std::size_t{1024});
  }
}

TEST_P(Soak, NothingHangsLeaksOrGoesUncountedAndTrafficResumes) { run(options()); }

TEST_P(Soak, NorWithFourQps) {
  PortOptions four = options();
  four.rx_queues = 4;
  four.rx_descriptors = 128;
  four.conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
  four.conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP;
  run(four);
}

IBPMD_IN_EITHER_MODE(Soak);

}  // namespace
}  // namespace ibpmd::test
