// Drains the receive QP, refills it, and spreads datagrams over the queues.
#pragma once

#include "exception_ring.hpp"
#include "memory/quarantine.hpp"
#include "memory/regions.hpp"
#include "queues.hpp"
#include "rx/rss.hpp"

namespace ibpmd::driver {

struct RxQpSetup {
  hca::Access access;
  Simd simd;
  hca::QueueView queue;
  std::vector<Region> regions;  // They cover the pool.
  rte_mempool* pool;
  unsigned mbufs_per_entry;
  std::uint16_t port_id;
  int node;
  std::uint64_t probe_token;  // What the watchdog's datagrams to itself carry.
  std::span<const std::unique_ptr<RxQueue>> queues;
  const Rss& rss;
  Counters& counters;
  hca::CompletionFault& fault;
};

// How many mbufs of a pool hold an IP packet of that size, and what one mbuf holds.
[[nodiscard]] unsigned mbufs_for(std::uint32_t mtu, rte_mempool* pool) noexcept;
[[nodiscard]] std::uint32_t mtu_of_one_mbuf(rte_mempool* pool) noexcept;

// Polling is a role that any thread may play, one at a time.
class RxQp : public OnNode {
 public:
  enum class Role : std::uint8_t { kApplication, kService, kStandIn };

  // Fills the ring. Throws if the pool is too small, and then has posted nothing.
  [[nodiscard]] static std::unique_ptr<RxQp> make(const RxQpSetup& setup);
  virtual ~RxQp() = default;

  // For rx_burst while no service polls. With one queue, datagrams skip its ring.
  [[nodiscard]] virtual std::uint16_t receive(RxQueue& queue, rte_mbuf** frames,
                                              std::uint16_t room) noexcept = 0;
  // Moves a batch to the queues' rings. Returns its size; 0 too if another thread is polling.
  virtual unsigned poll(Role role) noexcept = 0;

  // Once nobody polls any more.
  virtual void surrender(Quarantine& quarantine) noexcept = 0;

  [[nodiscard]] bool runs_on_service() const noexcept {
    return on_service_.load(std::memory_order_relaxed);
  }
  void set_runs_on_service(bool on) noexcept { on_service_.store(on, std::memory_order_relaxed); }

  [[nodiscard]] ExceptionRing& control_datagrams() noexcept { return control_; }
  [[nodiscard]] std::uint64_t polls(Role role) const noexcept { return polls_[raw(role)].get(); }
  [[nodiscard]] std::uint64_t completions() const noexcept { return completions_.get(); }
  [[nodiscard]] std::uint64_t probes() const noexcept { return probes_.get(); }

 protected:
  explicit RxQp(int node) : control_{node} {}

  // Every rx_burst reads this, so it shares no line with what the poller writes.
  std::atomic<bool> on_service_{false};
  alignas(RTE_CACHE_LINE_SIZE) std::array<Counter, 3> polls_;
  Counter completions_;
  Counter probes_;
  ExceptionRing control_;
};

}  // namespace ibpmd::driver
