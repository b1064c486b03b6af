// A secondary process may be killed at any instruction of a burst. Here one is played by this
// thread, which is single-stepped and abandoned after each number of instructions in turn.
#include <gtest/gtest.h>

#include <csetjmp>
#include <csignal>
#include <random>
#include <set>

#include "ibpmd/sim/control.h"
#include "port.hpp"
#include "support/port.hpp"
#include "support/subnet.hpp"

namespace ibpmd::test {
namespace {

// The primary knows no such process, and so takes it for dead.
constexpr driver::Process kVictim{1000};

sigjmp_buf death;
volatile int steps_left = 0;
volatile bool in_pool = false;

void set_trap_flag(bool on) {
  // Past the red zone.
  asm volatile(
      "lea -128(%%rsp), %%rsp; pushfq; andq $~0x100, (%%rsp); orq %0, (%%rsp); popfq;"
      "lea 128(%%rsp), %%rsp" ::"r"(on ? 0x100UL : 0UL)
      : "memory", "cc");
}

// Whether `work` was killed before its end.
bool kill_after(int steps, const std::function<void()>& work) {
  std::ignore = std::signal(SIGTRAP, [](int) {
    if (steps_left = steps_left - 1; steps_left <= 0 && !in_pool) siglongjmp(death, 1);
  });
  steps_left = steps;
  driver::own_process = kVictim;
  // NOLINTNEXTLINE(cert-err52-cpp): nothing may be unwound.
  const bool killed = sigsetjmp(death, 1) != 0;
  if (!killed) {
    set_trap_flag(true);
    work();
    set_trap_flag(false);
  }
  driver::own_process = driver::Process::kPrimary;
  return killed;
}

// A pool that nobody dies in, and that notices an mbuf which comes back twice.
struct Ledger {
  static constexpr unsigned kSize = 8192;
  std::array<void*, kSize> free;
  unsigned count;
  unsigned freed_twice;

  template <class Work>
  static int atomically(rte_mempool* pool, const Work& work) {
    auto& ledger = *static_cast<Ledger*>(pool->pool_data);
    in_pool = true;
    const bool stepped = driver::this_process() == kVictim;
    if (stepped) set_trap_flag(false);
    const int result = work(ledger);
    if (stepped) set_trap_flag(true);
    in_pool = false;
    return result;
  }
  static bool& is_free(void* mbuf) {
    return *static_cast<bool*>(rte_mbuf_to_priv(static_cast<rte_mbuf*>(mbuf)));
  }
};

rte_mempool_ops ledger_operations() {
  rte_mempool_ops operations{};
  std::strcpy(operations.name, "ledger");
  operations.alloc = [](rte_mempool* pool) { return pool->pool_data = new Ledger{}, 0; };
  operations.free = [](rte_mempool* pool) { delete static_cast<Ledger*>(pool->pool_data); };
  operations.get_count = [](const rte_mempool* pool) {
    return static_cast<const Ledger*>(pool->pool_data)->count;
  };
  operations.enqueue = [](rte_mempool* pool, void* const* mbufs, unsigned count) {
    return Ledger::atomically(pool, [=](Ledger& ledger) {
      for (void* mbuf : std::span{mbufs, count}) {
        if (std::exchange(Ledger::is_free(mbuf), true)) {
          ++ledger.freed_twice;
        } else {
          ledger.free[ledger.count++] = mbuf;
        }
      }
      return 0;
    });
  };
  operations.dequeue = [](rte_mempool* pool, void** mbufs, unsigned count) {
    return Ledger::atomically(pool, [=](Ledger& ledger) {
      if (ledger.count < count) return -ENOBUFS;
      for (void*& mbuf : std::span{mbufs, count}) {
        Ledger::is_free(mbuf = ledger.free[--ledger.count]) = false;
      }
      return 0;
    });
  };
  return operations;
}

struct Shape {
  const char* name;
  std::uint16_t queues;
  std::uint16_t data_room;
  unsigned packets;  // The time that a test takes grows with the square of it.
};
void PrintTo(const Shape& shape, std::ostream* out) { *out << shape.name; }

class KilledBurst : public testing::TestWithParam<Shape> {
 protected:
  static constexpr unsigned kDescriptors = 64;
  static constexpr unsigned kBurst = 32;

  void SetUp() override {
    static const rte_mempool_ops operations = ledger_operations();
    static const int registered = rte_mempool_register_ops(&operations);
    ASSERT_GE(registered, 0);
    pool = rte_pktmbuf_pool_create_by_ops("ledger", Ledger::kSize, 0, RTE_MBUF_PRIV_ALIGN,
                                          GetParam().data_room, SOCKET_ID_ANY, "ledger");
    ASSERT_NE(pool, nullptr);
    for (void* mbuf : ledger().free) Ledger::is_free(mbuf) = true;  // Initialising has wiped it.
    rte_eth_conf conf{};
    if (GetParam().data_room < 2048) conf.rxmode.offloads = RTE_ETH_RX_OFFLOAD_SCATTER;
    if (GetParam().queues > 1) {
      conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
      conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_UDP;
    }
    ASSERT_EQ(rte_eth_dev_configure(port.id(), GetParam().queues, 1, &conf), 0);
    for (std::uint16_t queue = 0; queue < GetParam().queues; ++queue) {
      ASSERT_EQ(rte_eth_rx_queue_setup(port.id(), queue, kDescriptors, 0, nullptr, pool), 0);
    }
    ASSERT_EQ(rte_eth_tx_queue_setup(port.id(), 0, kDescriptors, 0, nullptr), 0);
    port.start();
    get_acquainted();
  }

  void TearDown() override {
    ibpmd_sim_resume();
    port.close();
    EXPECT_EQ(ledger().freed_twice, 0);
    rte_mempool_free(pool);
    ibpmd_sim_counters counters{};
    ASSERT_EQ(ibpmd_sim_read_counters(nullptr, &counters), 0);
    EXPECT_EQ(counters.violations, 0);
  }

  Ledger& ledger() const { return *static_cast<Ledger*>(pool->pool_data); }

  // Until a frame has gone there and back. Then the device is stepped by hand.
  void get_acquainted() {
    port.wait_link();
    peer.send(udp_frame(inward, 0));
    ASSERT_TRUE(eventually([&] {
      for (std::uint16_t queue = 0; queue < GetParam().queues; ++queue) echo(queue);
      return std::ranges::any_of(peer.poll(), is_udp);
    }));
    ibpmd_sim_pause();
  }

  // The dead take mbufs with them, which only an idle pool can get back.
  void refill_pool() {
    ibpmd_sim_resume();
    port.stop();
    rte_mempool_obj_iter(
        pool,
        [](rte_mempool* from, void*, void* object, unsigned) {
          if (Ledger::is_free(object)) return;
          rte_pktmbuf_init(from, nullptr, object, 0);
          rte_mempool_put(from, object);
        },
        nullptr);
    port.start();
    // What the peer sent before it heard of the new QP would be lost.
    ASSERT_TRUE(eventually([&] {
      rte_pmd_ib_info info{};
      rte_pmd_ib_neighbour known{};
      return rte_pmd_ib_get_info(port.id(), &info) == 0 &&
             rte_pmd_ib_get_neighbours(peer.id(), &known, 1) > 0 && known.qpn == info.qpn;
    }));
    get_acquainted();
  }

  // Readdresses what is UDP, and frees the rest.
  unsigned turn_round(std::span<rte_mbuf*> mbufs) const {
    unsigned count = 0;
    for (rte_mbuf* mbuf : mbufs) {
      auto* const frame = rte_pktmbuf_mtod(mbuf, std::uint8_t*);
      if (!is_udp({frame, mbuf->data_len})) {
        rte_pktmbuf_free(mbuf);
        continue;
      }
      std::swap_ranges(frame, frame + 6, frame + 6);
      std::swap_ranges(frame + 26, frame + 30, frame + 30);
      mbufs[count++] = mbuf;
    }
    return count;
  }

  void echo(std::uint16_t queue) {
    std::array<rte_mbuf*, kBurst> mbufs{};
    const unsigned count = rte_eth_rx_burst(port.id(), queue, mbufs.data(), mbufs.size());
    const unsigned udp = turn_round(std::span{mbufs}.first(count));
    ASSERT_EQ(rte_eth_tx_burst(port.id(), 0, mbufs.data(), udp), udp) << port.describe();
  }

  // Of many flows: some short enough to be sent inline, and some too long for a small mbuf.
  void offer(unsigned count) {
    for (Flow flow = inward; count != 0; --count) {
      flow.from_port = random();
      peer.send(udp_frame(flow, ++sent, std::array{64, 64, 64, 300, 1400}[random() % 5]));
    }
    ibpmd_sim_step();
  }

  // Echoes all that waits. Returns how many frames from number `first` on have come back.
  unsigned collect(std::uint32_t first) {
    unsigned count = 0;
    for (unsigned round = 0; round < 3; ++round) {
      for (std::uint16_t queue = 0; queue < GetParam().queues; ++queue) {
        echo(queue);
        ibpmd_sim_step();
      }
      for (const Frame& frame : peer.poll()) {
        if (!is_udp(frame)) continue;
        const auto number = intact_sequence(frame);
        EXPECT_TRUE(number && returned.insert(*number).second) << "damaged, or twice";
        count += number >= first;
      }
    }
    return count;
  }

  // `burst` gets a number of steps, and says whether it was killed. After each death, everything
  // that is sent must come back intact and once.
  void survive_every_death(const std::function<bool(driver::PortState&, int)>& burst) {
    int steps = 1;
    for (unsigned survivals = 0; survivals < 20 && !HasFailure(); ++steps) {
      SCOPED_TRACE(steps);
      if (ledger().count < Ledger::kSize / 4) refill_pool();
      // With the control lock, so that the service stays away until the repair.
      driver::Port::find(port.id())->with([&](auto& state, auto& lifecycle) {
        survivals = burst(state, steps) ? 0 : survivals + 1;
        lifecycle.data_path()->repair_queues();
        lifecycle.data_path()->repair_after_secondaries();
        (void)collect(0);
        for (unsigned round = 0; round < 4; ++round) {
          const unsigned count = 12 + random() % 16;
          offer(count);
          // The peer's service may hold its QP just now.
          unsigned back = 0;
          (void)eventually([&] { return (back += collect(sent - count + 1)) >= count; });
          ASSERT_EQ(back, count) << port.describe();
        }
        EXPECT_EQ(state.rx_buffers.front()->missing(), 0);
        EXPECT_EQ(ledger().freed_twice, 0);
      });
    }
    EXPECT_GT(steps, 200);
    EXPECT_EQ(port.xstat("ib_resets"), 0);
  }

  const Flow inward{.from = "10.0.0.2", .to = "10.0.0.1"};
  std::mt19937 random{1};
  std::uint32_t sent = 0;
  std::set<std::uint32_t> returned;
  rte_mempool* pool = nullptr;
  Pool peer_pool;
  Port port{"ip=10.0.0.1/24,id=1,path=direct,rx_qps=1,watchdog_ms=0"};
  Port peer{"ip=10.0.0.2/24,id=2,watchdog_ms=0", peer_pool};
};

using KilledReceiver = KilledBurst;
using KilledSender = KilledBurst;

TEST_P(KilledReceiver, HarmsNobody) {
  survive_every_death([&](driver::PortState& state, int steps) {
    offer(GetParam().packets);
    driver::RxQueue& queue = *state.queues.rx.front();
    std::array<rte_mbuf*, kBurst> mbufs{};
    unsigned count = 0;
    const bool killed = kill_after(steps, [&] {
      if (queue.gate.enter_as_secondary()) count = receive_behind_gate(queue, mbufs.data(), kBurst);
      queue.gate.leave_as_secondary();
    });
    if (!killed) rte_pktmbuf_free_bulk(mbufs.data(), count);
    return killed;
  });
}

TEST_P(KilledSender, HarmsNobody) {
  survive_every_death([&](driver::PortState& state, int steps) {
    offer(GetParam().packets);
    std::array<rte_mbuf*, kBurst> mbufs{};
    unsigned count = rte_eth_rx_burst(port.id(), 0, mbufs.data(), kBurst);
    count = turn_round(std::span{mbufs}.first(count));
    // One for a host that is not there, which waits.
    if (steps % 7 == 0 && count != 0) {
      std::ranges::copy(neighbour_mac("10.0.0.9"), rte_pktmbuf_mtod(mbufs[0], std::uint8_t*));
    }
    driver::TxQueue& queue = *state.queues.tx.front();
    return kill_after(steps, [&] {
      if (queue.gate.enter_as_secondary()) (void)send_behind_gate(queue, mbufs.data(), count);
      queue.gate.leave_as_secondary();
    });
  });
}

constexpr Shape kOneQueue{"one_queue", 1, RTE_MBUF_DEFAULT_BUF_SIZE, 5};
constexpr Shape kTwoQueues{"two_queues", 2, RTE_MBUF_DEFAULT_BUF_SIZE, 5};
constexpr Shape kChains{"chains", 2, 1280, 2};
INSTANTIATE_TEST_SUITE_P(Each, KilledReceiver, testing::Values(kOneQueue, kTwoQueues, kChains),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Each, KilledSender, testing::Values(kOneQueue, kChains),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace ibpmd::test

int main(int argc, char** argv) {
  return ibpmd::test::run_tests(argc, argv, {.fork_protection = false});
}
