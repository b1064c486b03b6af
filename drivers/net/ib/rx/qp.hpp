// A receive QP: polls its CQ, hands datagrams to the queues, and posts buffers again.
#pragma once

#include <memory>
#include <span>

#include "exception_ring.hpp"
#include "memory/regions.hpp"
#include "rx/buffers.hpp"
#include "rx/framer.hpp"
#include "rx/rings.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

struct RxQpSetup {
  hca::Access access;
  Simd simd;
  hca::QueueView queue;
  RxBuffers& buffers;
  std::vector<Region> regions;  // The buffers' extents, registered.
  std::uint16_t port_id;
  int node;
  std::uint64_t probe_token;  // What the watchdog's datagrams to itself carry.
  std::span<RxRings* const> queues;
  const Rss& rss;
  Counters& counters;
  hca::CompletionFault& fault;
};

// Polling is a role that any thread may play, one at a time.
class RxQp : public OnNode {
 public:
  enum class Role : std::uint8_t { kApplication, kPoller, kStandIn };
  static constexpr int kDeclined = -1;

  // Posts the spare buffers.
  [[nodiscard]] static std::unique_ptr<RxQp> make(const RxQpSetup& setup);
  virtual ~RxQp() = default;

  // Moves up to `most` datagrams, a batch at most, to the queues' rings, and posts the buffers that
  // the queues have given back. It never touches a pool. Returns 0 if another thread is polling.
  virtual unsigned poll(Role role, unsigned most = hca::kMaxBatch) noexcept = 0;

  // Whether receive() is worth a try: there is one queue, no RSS, and no poller lcore.
  [[nodiscard]] bool may_skip_rings() const noexcept {
    return is_simple_ && !runs_on_service() && !rss_.enabled();
  }
  // For rx_burst: makes frames of what has arrived, and refills from the pool. kDeclined if the
  // queue's ring has packets, which come first.
  [[nodiscard]] virtual int receive(const Framer& framer, rte_mbuf** frames,
                                    std::uint16_t room) noexcept = 0;

  // Once nobody polls any more: the posted buffers become spare.
  virtual void retire() noexcept = 0;

  [[nodiscard]] bool has_one_queue() const noexcept { return has_one_queue_; }
  [[nodiscard]] bool runs_on_service() const noexcept {
    return on_service_.load(std::memory_order_relaxed);
  }
  void set_runs_on_service(bool on) noexcept { on_service_.store(on, std::memory_order_relaxed); }

  // Copies of ARP and ND, for the service.
  [[nodiscard]] ExceptionRing& exceptions() noexcept { return exceptions_; }
  [[nodiscard]] std::uint64_t polls(Role role) const noexcept { return polls_[raw(role)].get(); }
  [[nodiscard]] std::uint64_t completions() const noexcept { return completions_.get(); }

 protected:
  explicit RxQp(const RxQpSetup& setup)
      : has_one_queue_{setup.queues.size() == 1},
        is_simple_{has_one_queue_ && setup.buffers.is_uniform()},
        rss_{setup.rss},
        // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it goes by the name.
        exceptions_{setup.node} {}

  // Every rx_burst reads these, so they share no line with what the poller writes.
  std::atomic<bool> on_service_{false};
  const bool has_one_queue_;
  const bool is_simple_;
  const Rss& rss_;
  alignas(RTE_CACHE_LINE_SIZE) std::array<Counter, 3> polls_;
  Counter completions_;
  ExceptionRing exceptions_;
};

}  // namespace ibpmd::driver
