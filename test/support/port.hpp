// An ethdev for the length of a test, used only through DPDK's public API.
//
//   Pool pool;
//   Port a{"ip=10.0.0.1/24,id=1", pool}, b{"ip=10.0.0.2/24,id=2", pool};
//   a.send(udp_frames({.from = "10.0.0.1", .to = "10.0.0.2"}, 8));
//   EXPECT_EQ(intact_sequence(b.receive_udp(8).back()), 7);
//
// Whatever fails here throws, which fails the test. To see an error code, call DPDK with id().
#pragma once

#include <rte_ethdev.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "support/frames.hpp"
#include "support/pool.hpp"
#include "support/wait.hpp"

namespace ibpmd::test {

struct PortOptions {
  std::uint16_t rx_queues = 1;
  std::uint16_t tx_queues = 1;
  std::uint16_t rx_descriptors = 512;
  std::uint16_t tx_descriptors = 512;
  rte_eth_conf conf{};
  bool promiscuous = false;
};

class Port {
 public:
  // Only hot-plugs a device, under the lowest free name: net_ib0, net_ib1 and so on.
  explicit Port(const std::string& devargs, const std::string& driver = "net_ib");
  // Also configures it, starts it and waits for its link.
  Port(const std::string& devargs, const Pool& pool, const PortOptions& options = {});
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() { close(); }

  void configure(const Pool& pool, const PortOptions& options = {});
  void start();
  void stop();
  void wait_link(bool up = true) const;
  // Stops, closes and unplugs, as far as the test has not.
  void close() noexcept;

  [[nodiscard]] std::uint16_t id() const { return id_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint16_t rx_queues() const { return rx_queues_; }
  [[nodiscard]] Mac mac() const;
  [[nodiscard]] bool link_up() const;
  [[nodiscard]] rte_eth_stats stats() const;
  [[nodiscard]] std::map<std::string, std::uint64_t> xstats() const;
  [[nodiscard]] std::uint64_t xstat(const std::string& name) const;
  // The xstats that are not zero, for a failure's message.
  [[nodiscard]] std::string describe() const;

  // These wait until the queue has taken everything.
  void send(std::span<rte_mbuf*> mbufs, std::uint16_t queue = 0);
  void send(std::span<const Frame> frames, std::uint16_t queue = 0);
  void send(const Frame& frame, std::uint16_t queue = 0) { send({&frame, 1}, queue); }

  // What one rte_eth_rx_burst gives, ARP and ND included.
  std::vector<Frame> poll(std::uint16_t queue = 0);
  // Waits for at least `count` UDP frames, and discards other kinds.
  std::vector<Frame> receive_udp(std::size_t count, std::uint16_t queue = 0);

 private:
  void check(int result, const char* step) const;

  std::string name_;
  std::uint16_t id_ = 0;
  std::uint16_t rx_queues_ = 0;
  const Pool* pool_ = nullptr;
};

// Sends probes along `flow` until one arrives, and takes them all out of queue 0 of `to`.
// Afterwards the neighbour is resolved and nothing is on its way.
void establish(Port& from, Port& to, const Flow& flow);

}  // namespace ibpmd::test
