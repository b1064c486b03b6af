// The receive QPs of a data path, and the service's care that somebody polls each of them.
#pragma once

#include <functional>

#include "hca/adapter.hpp"
#include "port_state.hpp"

namespace ibpmd::driver {

// When a count was last seen to change.
struct Sighting {
  bool update(std::uint64_t count, Instant now) noexcept {
    const bool changed = std::exchange(last, count) != count;
    if (changed) when = now;
    return changed;
  }
  std::uint64_t last = 0;
  Instant when{};
};

// Only the holder of the port's control lock calls it.
class Receivers {
 public:
  // Posts the buffers, which only retire() gets back, and connects the queues.
  Receivers(PortState& port, const hca::BuiltQueues& built, const ipoib::FastPath& fast_path,
            std::uint64_t probe_token, hca::CompletionFault& fault);

  // With the queue's gate empty: after its pool has changed.
  void connect(RxQueue& queue) const noexcept;
  // Once nobody else polls. What has arrived is kept for the application.
  void retire() noexcept;

  // Decides who polls each QP, and polls those that nobody else does.
  void supervise(Instant now) noexcept;
  void poll_all() noexcept;
  // Makes events_fd() readable when a datagram arrives that only the service would see. False if
  // the service must keep looking.
  [[nodiscard]] bool arm() noexcept;
  [[nodiscard]] int events_fd() const noexcept { return channel_.fd; }
  void read_events() noexcept;
  // Repairs the QPs and queues that secondary processes have died in.
  void repair() noexcept;
  // Finds out how many buffers they took with them, and has the queues make those up. It may take
  // several calls.
  void take_stock() noexcept;
  // Throws if a poller has lost its CPU for too long.
  void while_paused(const std::function<void()>& work);

  [[nodiscard]] std::span<const std::unique_ptr<RxQp>> qps() const noexcept { return qps_; }
  [[nodiscard]] RxQp& first() const noexcept { return *qps_.front(); }
  [[nodiscard]] const std::vector<Qpn>& qpns() const noexcept { return qpns_; }
  // Grows for as long as the application calls rx_burst.
  [[nodiscard]] std::uint64_t bursts() const noexcept;

 private:
  struct Watch {
    ibv_cq* cq = nullptr;
    std::array<Sighting, raw(RxQp::Role::kStandIn)> polls{};
    std::uint32_t events = 0;
    bool armed = false;
  };

  // Returns the QPs that neither their queues nor a poller lcore poll.
  [[nodiscard]] std::uint64_t find_orphans(Instant now) noexcept;
  void share_out(std::uint64_t orphans, Instant now) noexcept;
  void set_mode(RxQp& qp, bool poller_is_present) const noexcept;
  [[nodiscard]] bool take_stock(std::size_t qp) noexcept;
  unsigned stand_in(std::size_t qp) noexcept;
  [[nodiscard]] bool arm(std::uint64_t qps) noexcept;

  PortState& port_;
  const ipoib::FastPath& fast_path_;
  ibv_comp_channel& channel_;
  SharedVector<std::unique_ptr<RxQp>> qps_;
  std::vector<Qpn> qpns_;
  std::vector<Watch> watches_;
  std::array<Sighting, kMaxQueues> reads_;
  std::uint64_t unattended_ = 0;  // The QPs that are left to the service.
  std::uint64_t uncounted_ = 0;   // Those that may miss buffers.
};

}  // namespace ibpmd::driver
