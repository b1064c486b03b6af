// Numbered, checksummed traffic in both directions, and a statistics thread that looks on.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <shared_mutex>

#include "recovery/rig.hpp"

namespace ibpmd::test {

// A packet that arrives corrupt, twice or out of its flow's order fails the test. The senders keep
// what tx_burst refuses, until their pools are empty.
class Traffic {
 public:
  Traffic(Port& port, const Pool& pool, Port& peer, const Pool& peer_pool);

  // Waits until packets that are sent from now on have arrived at both ends.
  [[nodiscard]] bool flows();
  // ethdev allows no fast-path call while a port is being started or stopped.
  [[nodiscard]] std::unique_lock<std::shared_mutex> hold();
  [[nodiscard]] std::uint64_t arrived() const { return inward_.arrived + outward_.arrived; }
  // Every packet that tx_burst took has arrived, or is in a counter of a port or of the fabric.
  void expect_all_accounted_for();

 private:
  static constexpr unsigned kFlows = 16;

  struct Direction {
    ~Direction();
    void send();
    void receive();

    Port& from;
    const Pool& pool;
    Port& to;
    const Flow& flow;
    const rte_eth_stats sent_before = from.stats();
    const rte_eth_stats received_before = to.stats();
    std::deque<rte_mbuf*> hoard{};
    std::atomic<std::uint32_t> next{1};
    std::atomic<std::uint32_t> latest{0};
    std::array<std::uint32_t, kFlows> latest_of_flow{};
    std::atomic<std::uint64_t> accepted{0};
    std::atomic<std::uint64_t> arrived{0};
  };

  void run(const std::stop_token& stop, const std::function<void()>& turn);
  void look() const;

  std::shared_mutex calls_;
  std::atomic<bool> holding_{false};
  Direction outward_;
  Direction inward_;
  const std::uint64_t fabric_drops_before_;
  std::jthread application_;
  std::jthread statistics_;
};

}  // namespace ibpmd::test
