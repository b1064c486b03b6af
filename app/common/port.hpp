// An ethdev port of any driver, with its pool: configured and started, and closed at the end.
#pragma once

#include <rte_ethdev.h>
#include <rte_pmd_ib.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/failure.hpp"
#include "common/json.hpp"
#include "common/line_rate.hpp"
#include "common/options.hpp"
#include "common/packet.hpp"

namespace ibpmd::app {

inline constexpr std::uint16_t kBurst = 32;
using Burst = std::array<rte_mbuf*, kBurst>;

[[nodiscard]] inline ByteSpan frame_of(rte_mbuf* packet) {
  return {rte_pktmbuf_mtod(packet, std::uint8_t*), packet->data_len};
}

struct PortConfig {
  std::uint16_t queues = 1;  // In each direction.
  std::uint16_t mtu = 0;     // 0: 2044 for net_ib, as Linux has it, and 1500 for others.
  std::uint16_t rx_queues = 0, tx_queues = 0;  // 0: as `queues`.
  std::uint16_t rx_descriptors = 1024, tx_descriptors = 1024;
  std::optional<std::uint64_t> rss_types{};  // By default IP, UDP and TCP, with several queues.
  bool sends_chains = false;

  // --queues and --mtu.
  [[nodiscard]] Options options();
};

class Port {
 public:
  using Counters = std::map<std::string, std::uint64_t>;

  Port(std::uint16_t id, const PortConfig& config);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  void start();
  void stop();
  // Leaves the port configured and stopped.
  void reset();
  // A port that was started is started again. If that fails, it keeps its old configuration.
  void reconfigure(const PortConfig& config);
  void set_mac(rte_ether_addr mac);

  [[nodiscard]] std::uint16_t id() const { return id_; }
  // With no field left at 0.
  [[nodiscard]] const PortConfig& config() const { return config_; }
  // Those that it has in both directions.
  [[nodiscard]] std::uint16_t queues() const {
    return std::min(config_.rx_queues, config_.tx_queues);
  }
  [[nodiscard]] rte_eth_dev_info device_info() const;
  [[nodiscard]] bool started() const { return started_; }
  [[nodiscard]] const rte_ether_addr& mac() const { return mac_; }
  [[nodiscard]] std::size_t largest_frame() const;

  [[nodiscard]] bool link_up() const;
  // "up", or "down" and the reason if the driver gives one.
  [[nodiscard]] std::string link_text() const;
  // Fails, with the reason, if the link stays down.
  void require_link(Duration patience) const;
  [[nodiscard]] LineRate line_rate() const;

  // Nothing for a port of another driver.
  [[nodiscard]] std::optional<rte_pmd_ib_info> ib() const;
  [[nodiscard]] bool simulated() const;
  // Those of ip=.
  [[nodiscard]] std::vector<Ip> addresses() const;
  // The one that has the most leading bits in common with `destination`.
  [[nodiscard]] std::optional<Ip> source_for(const Ip& destination) const;

  [[nodiscard]] Json describe() const;
  // Null for a port of another driver.
  [[nodiscard]] Json describe_ib() const;
  [[nodiscard]] Counters xstats() const;

  // A pool that outlives the port's queues, which may hold its mbufs until they close.
  [[nodiscard]] rte_mempool* add_pool(unsigned mbufs_per_queue);

  // These two are for whichever thread has the queue. What the port refuses is freed.
  std::uint16_t send(std::uint16_t queue, std::span<rte_mbuf*> packets) const;
  bool send_copy(std::uint16_t queue, ByteView frame) const;

  // Null when the pool is empty.
  [[nodiscard]] rte_mbuf* copy_of(ByteView frame) const;

  static constexpr std::uint16_t kDescriptors = 1024;

 private:
  struct FreePool {
    void operator()(rte_mempool* pool) const { rte_mempool_free(pool); }
  };

  void configure();
  void close();
  void adopt(PortConfig config);
  [[nodiscard]] unsigned pool_size(unsigned mbufs_per_queue) const;
  [[nodiscard]] rte_eth_link link() const;
  [[nodiscard]] std::string step(std::string_view verb) const;

  std::uint16_t id_;
  PortConfig config_;
  rte_ether_addr mac_{};
  bool started_ = false;
  std::vector<std::unique_ptr<rte_mempool, FreePool>> pools_;
  rte_mempool* rx_pool_ = nullptr;
};

// Whether an adapter is ibpmd-sim's. Only programs ask: the driver never knows.
[[nodiscard]] bool is_simulated(const std::string& device);

[[nodiscard]] Ip to_ip(const rte_pmd_ib_ip& ip);

// All that one of rte_pmd_ib_get_neighbours() and its like has.
template <class Entry>
[[nodiscard]] std::vector<Entry> list_of(int (*get)(std::uint16_t, Entry*, std::size_t),
                                         std::uint16_t port) {
  for (std::vector<Entry> entries(16);;) {
    const std::size_t count = check(get(port, entries.data(), entries.size()), "read the list");
    const bool complete = count <= entries.size();
    entries.resize(complete ? count : 2 * count);
    if (complete) return entries;
  }
}

}  // namespace ibpmd::app
