#include "control/services.hpp"

#include <rte_cycles.h>
#include <rte_service.h>
#include <rte_service_component.h>

#include <map>
#include <thread>

#include "log.hpp"

namespace ibpmd::driver {
namespace {

// Each step makes a system call, and the service may share its lcore with a poller.
constexpr unsigned kMadStepsPerSecond = 5000;

// EAL maps services to lcores once, at the end of rte_eal_init(). A hot-plugged port's join in.
void map_to_running_lcore(std::uint32_t service) {
  std::array<std::uint32_t, RTE_MAX_LCORE> lcores{};
  const int count = rte_service_lcore_list(lcores.data(), lcores.size());
  std::optional<std::uint32_t> least_busy;
  for (const std::uint32_t lcore : std::span{lcores}.first(std::max(count, 0))) {
    if (rte_service_lcore_may_be_active(lcore) != 1) continue;
    if (!least_busy ||
        rte_service_lcore_count_services(lcore) < rte_service_lcore_count_services(*least_busy)) {
      least_busy = lcore;
    }
  }
  if (least_busy && rte_service_map_lcore_set(service, *least_busy, 1) == 0) {
    rte_service_runstate_set(service, 1);
  }
}

void register_service(const std::string& port, const char* role, rte_service_func callback,
                      void* argument) {
  rte_service_spec spec{};
  snprintf(spec.name, sizeof spec.name, "%s_%s", port.c_str(), role);
  spec.callback = callback;
  spec.callback_userdata = argument;
  spec.socket_id = SOCKET_ID_ANY;
  std::uint32_t id = 0;
  if (rte_service_component_register(&spec, &id) != 0) {
    return log(Level::kWarning, port, "DPDK has no room for service {}; the port works without",
               spec.name);
  }
  rte_service_component_runstate_set(id, 1);
  map_to_running_lcore(id);
}

}  // namespace

Services& Services::for_port(const std::string& name) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::string, std::unique_ptr<Services>>;
  const std::lock_guard lock{mutex};
  std::unique_ptr<Services>& services = all[name];
  if (!services) services.reset(new Services{name});
  return *services;
}

void Services::begin(std::function<void()> step) {
  step_ = std::move(step);
  if (!std::exchange(registered_, true)) {
    register_service(name_, "poller", run_poller, this);
    register_service(name_, "mad", run_mad, this);
  }
  mad_gate_.open();
}

void Services::end() noexcept {
  mad_gate_.close();
  Gate::settle();
  // A step never blocks, so this ends as soon as its lcore gets the CPU.
  while (!mad_gate_.is_empty()) std::this_thread::yield();
}

std::int32_t Services::run_poller(void* self) noexcept {
  PollerTarget& poller_target = static_cast<Services*>(self)->poller_target_;
  if (!poller_target.gate.enter()) return -EAGAIN;
  const unsigned moved = poller_target.qp->poll(RxQp::Role::kPoller);
  poller_target.gate.leave();
  return moved != 0 ? 0 : -EAGAIN;
}

std::int32_t Services::run_mad(void* self) noexcept {
  auto& services = *static_cast<Services*>(self);
  const std::uint64_t now = rte_get_timer_cycles();
  if (now < services.next_step_cycles_ || !services.mad_gate_.enter()) return -EAGAIN;
  services.next_step_cycles_ = now + rte_get_timer_hz() / kMadStepsPerSecond;
  services.mad_steps_.add();
  services.step_();
  services.mad_gate_.leave();
  return 0;
}

}  // namespace ibpmd::driver
