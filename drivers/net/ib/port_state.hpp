// The state of a port that lasts through a reset.
#pragma once

#include <span>
#include <string>

#include "devargs.hpp"
#include "ibpmd/base/fd.hpp"
#include "memory/quarantine.hpp"
#include "rx/queue.hpp"
#include "snapshot.hpp"
#include "tx/queue.hpp"

namespace ibpmd::driver {

// What the application has configured. It does not change while the port is started.
struct RunConfig {
  std::uint16_t rx_queues = 0;
  std::uint16_t tx_queues = 0;
  std::uint16_t rx_qps = 1;
  std::uint32_t longest_completion = 0;  // By the port's greatest MTU.
  bool scatter = false;
  bool loopback = false;
  int timestamp_offset = -1;  // Of the mbuf's field, if receive timestamps are on.
  Simd simd = Simd::kPortable;
  // MBUF_FAST_FREE without MULTI_SEGS: a promise that no mbuf to be sent has a `next`.
  bool no_chains = false;
  bool link_events = false;
  bool removal_event = false;
};

// How the poller's service reaches the QPs. It outlives the port, as the service does.
struct Pollers {
  struct alignas(RTE_CACHE_LINE_SIZE) Target {
    TryLock turn;  // A gate is for one thread at a time.
    Gate gate;
    RxQp* qp = nullptr;  // Changes only while the gate is closed.
  };

  std::array<Target, kMaxQueues> targets;
  std::atomic<unsigned> count{0};
};

struct Queues {
  std::array<std::unique_ptr<RxQueue>, kMaxQueues> rx;
  std::array<std::unique_ptr<TxQueue>, kMaxQueues> tx;
};

struct PortState {
  // Those of the present run.
  [[nodiscard]] std::span<const std::unique_ptr<RxQueue>> rx_queues() const noexcept {
    return {queues.rx.data(), run.rx_queues};
  }
  [[nodiscard]] std::span<const std::unique_ptr<TxQueue>> tx_queues() const noexcept {
    return {queues.tx.data(), run.tx_queues};
  }

  // These two use the pools, so they run on the application's thread, while there are no QPs.

  // Takes the receive QPs' buffers, and lays the lanes. Throws if a pool is too small.
  void begin_run(const RunConfig& config);
  // Counts and drops the packets in the queues. Their mbufs return to the pools, with any in
  // quarantine; or go into quarantine, while the adapter may reach them.
  void end_run(bool adapter_has_mbufs) noexcept;

  // Outside the send rings.
  [[nodiscard]] std::uint64_t mbufs_held() const noexcept;

  std::string name;
  std::uint16_t port_id;
  Devargs devargs;
  Snapshot& snapshot;
  Pollers& pollers;
  int node = SOCKET_ID_ANY;
  RunConfig run{};
  Queues queues{};
  std::vector<std::unique_ptr<RxBuffers>> rx_buffers{};  // For each QP, from start to stop.
  Rss rss{};
  std::uint64_t rss_changes = 0;
  FlowTable flows{};
  std::vector<Fd> interrupts{};  // An eventfd for each receive queue, if they are configured.
  std::unique_ptr<Quarantine> quarantine{};  // After a stop that the adapter did not answer.
};

}  // namespace ibpmd::driver
