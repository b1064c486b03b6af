// One life of the port's QPs, as the lcores see it: from their making to a stop or a reset.
#pragma once

#include "devargs.hpp"
#include "hca/adapter.hpp"
#include "rx/qp.hpp"
#include "snapshot.hpp"
#include "tx/qp.hpp"

namespace ibpmd::driver {

// What the application has configured. It does not change while the port is started.
struct RunConfig {
  std::uint16_t rx_queues = 0;
  std::uint16_t tx_queues = 0;
  rte_mempool* pool = nullptr;
  unsigned mbufs_per_entry = 1;
  Simd simd = Simd::kPortable;
  // MBUF_FAST_FREE without MULTI_SEGS: a promise that no mbuf to be sent has a `next`.
  bool no_chains = false;
  bool link_events = false;
  bool removal_event = false;
};

// How the poller's service reaches the poller. It outlives the port, as the service does.
struct PollerTarget {
  Gate gate;
  RxQp* poller = nullptr;  // Changes only while the gate is closed.
};

// The state of a port that lasts through a reset.
struct PortState {
  std::string name;
  std::uint16_t port_id;
  Devargs devargs;
  Snapshot& snapshot;
  PollerTarget& poller_target;
  int node = SOCKET_ID_ANY;
  RunConfig run{};
  Queues queues{};
  Rss rss{};
};

[[nodiscard]] hca::QueuePlan plan_queues(const PortState& port);

// Only the holder of the port's control lock calls it.
class DataPath {
 public:
  // Posts the receive buffers. The gates stay closed.
  DataPath(PortState& port, const hca::BuiltQueues& built, const ipoib::FastPath& fast_path);

  // Opens the gates of the queues that are started, and of the poller's service.
  void open() noexcept;
  void close() noexcept;
  // After close(): whether every burst has left.
  [[nodiscard]] bool is_quiet() const noexcept;
  // Once quiet. Mbufs that the adapter may reach go to the quarantine, and the others home.
  void surrender(Quarantine& quarantine) noexcept;

  // Decides who polls, and polls if nobody has for a while.
  void supervise_poller(Instant now) noexcept;

  [[nodiscard]] std::uint64_t mbufs_on_adapter() const noexcept;
  [[nodiscard]] std::uint64_t mbufs_in_rings() const noexcept;

  [[nodiscard]] hca::Access access() const noexcept { return access_; }
  [[nodiscard]] const std::optional<hca::PKeyEntry>& pkey() const noexcept { return pkey_; }
  [[nodiscard]] Qpn receive_qpn() const noexcept { return receive_qpn_; }
  [[nodiscard]] const std::vector<Qpn>& send_qpns() const noexcept { return send_qpns_; }
  [[nodiscard]] std::uint64_t probe_token() const noexcept { return probe_token_; }
  [[nodiscard]] std::optional<std::string> completion_error() const;

  [[nodiscard]] hca::Addresses& addresses() noexcept { return addresses_; }
  [[nodiscard]] RegionTable& regions() noexcept { return regions_; }
  [[nodiscard]] RxQp& poller() const noexcept { return *rx_qp_; }
  [[nodiscard]] TxQp& control_qp() const noexcept { return *tx_qps_.back(); }
  // One for each send queue.
  [[nodiscard]] std::span<ExceptionRing> exception_rings() noexcept { return exception_rings_; }

 private:
  void stand_in_for_poller() noexcept;
  [[nodiscard]] std::span<const std::unique_ptr<RxQueue>> rx_queues() const noexcept;
  [[nodiscard]] std::span<const std::unique_ptr<TxQueue>> tx_queues() const noexcept;

  PortState& port_;
  const hca::Access access_;
  const std::optional<hca::PKeyEntry> pkey_;
  const Qpn receive_qpn_;
  const std::uint64_t probe_token_;
  const std::uint64_t posted_mbufs_;
  std::vector<Qpn> send_qpns_;
  hca::CompletionFault fault_;
  hca::Addresses addresses_;
  RegionTable regions_;
  std::vector<ExceptionRing> exception_rings_;
  std::vector<std::unique_ptr<TxQp>> tx_qps_;  // The service's is last, or the only one.
  std::unique_ptr<RxQp> rx_qp_;

  // When each of these roles was last seen to poll.
  struct Sighting {
    std::uint64_t polls = 0;
    Instant when{};
  };
  Sighting application_;
  Sighting service_;
};

}  // namespace ibpmd::driver
