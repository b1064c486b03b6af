// The two DPDK services of a port, NAME_poller and NAME_mad.
#pragma once

#include <functional>
#include <mutex>
#include <string>

#include "port_state.hpp"

namespace ibpmd::driver {

// The object outlives its port, and serves the next of the same name. So an lcore that is preempted
// in a callback never holds up a close, and never returns to freed memory.
class Services {
 public:
  [[nodiscard]] static Services& for_port(const std::string& name);
  // Unregisters the services of ports that have ended. Not while a device is being removed:
  // rte_eal_cleanup() does that after it has freed the service table.
  static void give_back_idle() noexcept;

  [[nodiscard]] Pollers& pollers() noexcept { return pollers_; }
  [[nodiscard]] std::mutex& control_lock() noexcept { return control_lock_; }

  // These two need the control lock. From one to the other, NAME_mad calls `step` with it held.
  void begin(std::function<void()> step);
  void end() noexcept;

  // Lets every service lcore that runs take its share of the QPs.
  void spread_poller() noexcept;

  // Changes for as long as a service lcore runs NAME_mad.
  [[nodiscard]] std::uint64_t mad_steps() const noexcept { return mad_steps_.get(); }

 private:
  explicit Services(const std::string& name) : names_{name + "_poller", name + "_mad"} {}

  static std::int32_t run_poller(void* self) noexcept;
  static std::int32_t run_mad(void* self) noexcept;

  // An lcore polls every `step`th QP, from `first` on.
  struct alignas(RTE_CACHE_LINE_SIZE) Share {
    unsigned first = 0;
    unsigned step = 1;
    unsigned calls_left = 0;  // Until it looks at the mapping again.
  };

  [[nodiscard]] Share share_of_caller() noexcept;

  Pollers pollers_;
  std::array<Share, RTE_MAX_LCORE> shares_;
  std::atomic<std::uint32_t> poller_id_{UINT32_MAX};
  alignas(RTE_CACHE_LINE_SIZE) std::mutex control_lock_;
  std::function<void()> step_;
  std::uint64_t next_step_cycles_ = 0;
  Counter mad_steps_;

  // Guarded by the lock of the table of all of them.
  const std::array<std::string, 2> names_;
  std::array<std::optional<std::uint32_t>, 2> ids_;
  bool in_use_ = false;
};

}  // namespace ibpmd::driver
