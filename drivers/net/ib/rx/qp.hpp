// A receive QP: polls its CQ, hands datagrams to the queues, and posts buffers again.
#pragma once

#include <memory>
#include <span>

#include "alarm.hpp"
#include "exception_ring.hpp"
#include "flow/table.hpp"
#include "memory/regions.hpp"
#include "rx/framer.hpp"
#include "rx/lane.hpp"
#include "rx/rss.hpp"
#include "rx/try_lock.hpp"

namespace ibpmd::driver {

struct RxQpSetup {
  hca::Access access;
  Simd simd;
  hca::QueueView queue;
  bool is_first;  // It gets the multicast, and the unicast of peers that are not pinned.
  RxBuffers& buffers;
  std::vector<Region> regions;  // The buffers' extents, registered.
  std::uint16_t port_id;
  int node;
  std::uint64_t probe_token;       // What the watchdog's datagrams to itself carry.
  int timestamp_offset;            // Of the mbuf's field, or negative for none.
  std::span<RxLane* const> lanes;  // One for each queue.
  const Rss& rss;
  const FlowTable& flows;  // It changes only while the QP is paused.
  const ipoib::FastPath& fast_path;
  Counters& counters;
  Alarm& alarm;
  hca::CompletionFault& fault;
};

// Polling is a role that any thread may play, one at a time. Its methods pass on to the class for
// its kind of ring, as TxQp's do.
class RxQp : public OnNode {
 public:
  // A helper is a queue whose own QP is another.
  enum class Role : std::uint8_t { kApplication, kHelper, kPoller, kStandIn, kCount };
  static constexpr int kDeclined = -1;

  // Posts the spare buffers.
  [[nodiscard]] static std::unique_ptr<RxQp> make(const RxQpSetup& setup);
  static void operator delete(RxQp* qp, std::destroying_delete_t) noexcept;
  using OnNode::operator delete;  // For a constructor that throws.

  // Moves up to `most` datagrams, a batch at most, to the queues' lanes, and posts the buffers that
  // the queues have given back. It never touches a pool. Returns 0 if another thread is polling.
  unsigned poll(Role role, unsigned most = hca::kMaxBatch) noexcept;

  // Whether receive() is worth a try: there is one queue, and no RSS, rule or poller lcore.
  [[nodiscard]] bool may_skip_lanes() const noexcept {
    return may_skip_lanes_.load(std::memory_order_relaxed);
  }
  // For rx_burst: makes frames of what has arrived, and refills from the pool. kDeclined if the
  // queue's lane has packets, which come first.
  [[nodiscard]] int receive(const Framer& framer, rte_mbuf** frames, std::uint16_t room) noexcept;

  [[nodiscard]] hca::Access access() const noexcept { return access_; }
  [[nodiscard]] bool has_one_queue() const noexcept { return has_one_queue_; }
  [[nodiscard]] bool runs_on_service() const noexcept {
    return on_service_.load(std::memory_order_relaxed);
  }

  // The rest is for the holder of the port's control lock.

  // `needs_lanes`: as when RSS or a flow rule is in use.
  void set_mode(bool on_service, bool needs_lanes) noexcept {
    const bool may_skip = is_simple_ && !on_service && !needs_lanes;
    if (runs_on_service() != on_service) on_service_.store(on_service, std::memory_order_relaxed);
    if (may_skip_lanes() != may_skip) may_skip_lanes_.store(may_skip, std::memory_order_relaxed);
  }
  // False if somebody is polling. From then until resume(), nobody does.
  [[nodiscard]] bool try_to_pause() noexcept { return lock_.try_lock(); }
  void resume() noexcept { lock_.unlock(); }
  // Asks for a completion event; poll once more afterwards. `events` is how many the CQ has raised.
  // False if somebody is polling.
  [[nodiscard]] bool arm(std::uint32_t events) noexcept;
  // Once nobody polls any more: the posted buffers become spare.
  void retire() noexcept;

  // These three are for secondary processes, and so for the direct path.

  [[nodiscard]] Process poller() const noexcept { return lock_.holder(); }
  // After that one has died. It frees the lock.
  void repair() noexcept;
  // While paused: the mbufs that are posted or spare. It then looks for more in every lane.
  [[nodiscard]] std::uint32_t take_stock() noexcept;

  // Copies of ARP and ND.
  [[nodiscard]] ExceptionRing& exceptions() noexcept { return exceptions_; }
  // Gives `use` a sample of the LIDs that unicast has come from since the last call. Only the
  // first QP of a port with RSS takes any.
  void take_senders(const auto& use) {
    for (std::atomic<Lid>& sample : senders_) {
      if (sample.load(std::memory_order_relaxed) != Lid{}) use(sample.exchange(Lid{}));
    }
  }
  [[nodiscard]] std::uint64_t polls(Role role) const noexcept { return polls_[raw(role)].get(); }

 protected:
  explicit RxQp(const RxQpSetup& setup)
      : access_{setup.access},
        has_one_queue_{setup.lanes.size() == 1},
        is_simple_{has_one_queue_ && setup.buffers.is_uniform() && setup.timestamp_offset < 0},
        // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it goes by the name.
        exceptions_{setup.node, setup.is_first ? 256U : 64U} {}

  // Every rx_burst reads these, so they share no line with what the poller writes.
  std::atomic<bool> on_service_{false};
  std::atomic<bool> may_skip_lanes_{false};
  const hca::Access access_;
  const bool has_one_queue_;
  const bool is_simple_;
  alignas(RTE_CACHE_LINE_SIZE) TryLock lock_;
  std::array<Counter, raw(Role::kCount)> polls_;
  ExceptionRing exceptions_;
  alignas(RTE_CACHE_LINE_SIZE) std::array<std::atomic<Lid>, 64> senders_{};
};

}  // namespace ibpmd::driver
