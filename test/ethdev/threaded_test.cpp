// Pollers, queues and control calls on threads of their own. These also run under ThreadSanitizer.
#include <rte_service.h>

#include <thread>

#include "ethdev/fixture.hpp"

namespace ibpmd::test {
namespace {

constexpr unsigned kServiceLcore = 1;
constexpr unsigned kFlows = 64;

// Lends lcore 1 to services.
class ServiceLcore {
 public:
  ServiceLcore() { EXPECT_EQ(rte_service_lcore_add(kServiceLcore), 0); }
  ServiceLcore(const ServiceLcore&) = delete;
  ServiceLcore& operator=(const ServiceLcore&) = delete;
  ~ServiceLcore() {
    while (!mapped_.empty()) release(mapped_.back());
    rte_service_lcore_stop(kServiceLcore);
    rte_eal_wait_lcore(kServiceLcore);
    EXPECT_EQ(rte_service_lcore_del(kServiceLcore), 0);
  }

  void run(const std::string& service) {
    EXPECT_EQ(rte_service_map_lcore_set(id_of(service), kServiceLcore, 1), 0);
    EXPECT_EQ(rte_service_runstate_set(id_of(service), 1), 0);
    rte_service_lcore_start(kServiceLcore);
    mapped_.push_back(service);
  }

  void release(const std::string& service) {
    EXPECT_EQ(rte_service_map_lcore_set(id_of(service), kServiceLcore, 0), 0);
    std::erase(mapped_, std::string{service});
  }

 private:
  static std::uint32_t id_of(const std::string& service) {
    std::uint32_t id = UINT32_MAX;
    EXPECT_EQ(rte_service_get_by_name(service.c_str(), &id), 0) << service;
    return id;
  }

  std::vector<std::string> mapped_;
};

// A thread for each send queue streams its share of the flows, and one for each receive queue
// checks that none loses or reorders a packet. Few enough are on their way that no queue overflows.
class Streams {
 public:
  Streams(Port& from, unsigned send_queues, Port& to, unsigned receive_queues, const Flow& flow) {
    for (unsigned queue = 0; queue < receive_queues; ++queue) {
      receivers_.emplace_back([this, &to, queue](const std::stop_token& stop) {
        while (!stop.stop_requested()) check(to.poll(queue));
      });
    }
    for (unsigned queue = 0; queue < send_queues; ++queue) {
      senders_.emplace_back(
          [this, &from, queue, send_queues, own = flow](const std::stop_token& stop) mutable {
            for (std::uint32_t sequence = 0; !stop.stop_requested(); ++sequence) {
              std::vector<Frame> frames;
              for (own.from_port = queue; own.from_port < kFlows; own.from_port += send_queues) {
                frames.push_back(udp_frame(own, sequence, sequence % 2 == 0 ? 64 : 400));
              }
              sent_.fetch_add(frames.size(), std::memory_order_relaxed);
              from.send(frames, queue);
              ASSERT_TRUE(eventually([&] { return on_their_way() < 100; })) << from.describe();
            }
          });
    }
  }
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;

  ~Streams() {
    senders_.clear();
    EXPECT_TRUE(eventually([&] { return on_their_way() == 0; })) << on_their_way() << " were lost";
  }

  [[nodiscard]] bool carry(std::int64_t packets) const {
    const std::int64_t wanted = arrived_.load(std::memory_order_relaxed) + packets;
    return eventually([&] { return arrived_.load(std::memory_order_relaxed) >= wanted; });
  }

 private:
  // Relaxed throughout, so that the test adds no ordering that would hide a race.
  [[nodiscard]] std::int64_t on_their_way() const {
    return sent_.load(std::memory_order_relaxed) - arrived_.load(std::memory_order_relaxed);
  }

  void check(const std::vector<Frame>& frames) {
    if (frames.empty()) std::this_thread::sleep_for(std::chrono::microseconds{50});
    for (const Frame& frame : frames) {
      if (!is_udp(frame)) continue;
      std::atomic<std::uint32_t>& next = next_.at(frame[35]);
      const std::uint32_t sequence = intact_sequence(frame).value_or(UINT32_MAX);
      EXPECT_EQ(sequence, next.exchange(sequence + 1, std::memory_order_relaxed));
      arrived_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  std::atomic<std::int64_t> sent_ = 0;
  std::atomic<std::int64_t> arrived_ = 0;
  std::array<std::atomic<std::uint32_t>, kFlows> next_{};
  std::vector<std::jthread> receivers_;
  std::vector<std::jthread> senders_;
};

IBPMD_ON_EACH_PATH(Threaded);

TEST_P(Threaded, FourQueuesEachWayShareTheInlinePoller) {
  connect(with_rss(4), {.tx_queues = 4});
  const Streams streams{*sender, 4, *receiver, 4, flow};
  EXPECT_TRUE(streams.carry(5000)) << receiver->describe();
}

TEST_P(Threaded, ThePollerMovesBetweenServiceAndInlineWithoutLossOrReordering) {
  for (const std::uint16_t queues : {1, 4}) {
    connect(with_rss(queues));
    {
      ServiceLcore lcore;
      const Streams streams{*sender, 1, *receiver, queues, flow};
      for (unsigned move = 0; move < 6; ++move) {
        const bool on_service = move % 2 == 0;
        const std::string poller = receiver->name() + "_poller";
        on_service ? lcore.run(poller) : lcore.release(poller);
        ASSERT_TRUE(eventually([&] { return ib_info(*receiver).poller_on_service == on_service; }));
        ASSERT_TRUE(streams.carry(300)) << receiver->describe();
      }
    }
    TearDown();
  }
}

TEST_P(Threaded, OneLcoreRunsBothServicesOfTwoPorts) {
  connect(with_rss(2), with_rss(2));
  ServiceLcore lcore;
  for (const Port* port : {&*sender, &*receiver}) {
    lcore.run(port->name() + "_poller");
    lcore.run(port->name() + "_mad");
    ASSERT_TRUE(eventually([&] {
      return ib_info(*port).poller_on_service != 0 && ib_info(*port).mad_on_service != 0;
    }));
  }
  {
    const Streams there{*sender, 1, *receiver, 2, flow};
    const Streams back{*receiver, 1, *sender, 2, {.from = flow.to, .to = flow.from}};
    EXPECT_TRUE(there.carry(1000));
    EXPECT_TRUE(back.carry(1000));
  }
  sender->stop();  // Under the running services.
  sender->start();
  sender->wait_link();
  sender->send(udp_frame({.from = "fd00::1", .to = "fd00::2"}, 5));
  EXPECT_EQ(intact_sequence(frame_of(receive_data(*receiver).get())), 5);
}

TEST_P(Threaded, ControlCallsDoNotDisturbTraffic) {
  connect(with_rss(2), {.tx_queues = 2});
  const Streams streams{*sender, 2, *receiver, 2, flow};
  for (unsigned round = 0; round < 10; ++round) {
    for (const Port* port : {&*sender, &*receiver}) {
      const std::uint16_t id = port->id();
      rte_ether_addr address{{0x02, 7, 7, 7, std::uint8_t(id), std::uint8_t(round)}};
      EXPECT_EQ(rte_eth_dev_default_mac_addr_set(id, &address), 0);
      EXPECT_EQ(rte_eth_dev_set_mtu(id, 1400 + round), 0);
      EXPECT_EQ(round % 2 == 0 ? rte_eth_promiscuous_enable(id) : rte_eth_promiscuous_disable(id),
                0);
      EXPECT_EQ(port->stats().oerrors, 0);
      EXPECT_EQ(port->xstat("ib_resets"), 0);
      EXPECT_EQ(rte_eth_xstats_reset(id), 0);
      EXPECT_GE(rte_pmd_ib_get_neighbours(id, nullptr, 0), 0);
      EXPECT_EQ(rte_pmd_ib_join_group(id, "239.1.1.1"), 0);
      EXPECT_EQ(rte_pmd_ib_leave_group(id, "239.1.1.1"), 0);
    }
    rte_eth_rss_conf same = rss_conf(nullptr, 0, RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);
    EXPECT_EQ(rte_eth_dev_rss_hash_update(receiver->id(), &same), 0);
    ASSERT_TRUE(streams.carry(100));
  }
}

}  // namespace
}  // namespace ibpmd::test
