// The two DPDK services of a port, NAME_poller and NAME_mad.
#pragma once

#include <functional>
#include <string>

#include "port_state.hpp"

namespace ibpmd::driver {

// They are never unregistered, since rte_eal_cleanup() frees the service table before it removes
// devices. They idle when their port has gone, and serve the next port of the same name.
class Services {
 public:
  [[nodiscard]] static Services& for_port(const std::string& name);

  [[nodiscard]] PollerTarget& poller_target() noexcept { return poller_target_; }

  // Registers the services, if that has not been done, and has NAME_mad call `step`.
  void begin(std::function<void()> step);
  // After this `step` is not running, and is not called again.
  void end() noexcept;

  // Changes for as long as a service lcore runs NAME_mad.
  [[nodiscard]] std::uint64_t mad_steps() const noexcept { return mad_steps_.get(); }

 private:
  explicit Services(std::string name) : name_{std::move(name)} {}

  static std::int32_t run_poller(void* self) noexcept;
  static std::int32_t run_mad(void* self) noexcept;

  PollerTarget poller_target_;
  alignas(RTE_CACHE_LINE_SIZE) Gate mad_gate_;
  std::function<void()> step_;
  std::uint64_t next_step_cycles_ = 0;
  Counter mad_steps_;
  const std::string name_;
  bool registered_ = false;
};

}  // namespace ibpmd::driver
