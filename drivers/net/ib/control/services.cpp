#include "control/services.hpp"

#include <rte_cycles.h>
#include <rte_service.h>
#include <rte_service_component.h>

#include <map>

#include "log.hpp"
#include "patience.hpp"

namespace ibpmd::driver {
namespace {

// Each step makes a system call, and the service may share its lcore with a poller.
constexpr unsigned kMadStepsPerSecond = 5000;

// DPDK does not say when a service is mapped to another lcore.
constexpr unsigned kCallsBetweenLooks = 16384;

// How long an lcore may take to leave a service that has been stopped.
constexpr std::chrono::milliseconds kServiceExitPatience{200};

struct ServicesByPort {
  std::mutex mutex;
  std::map<std::string, std::unique_ptr<Services>> all;
};

ServicesByPort& services_by_port() {
  static auto& table = *new ServicesByPort;  // Service lcores may outlive exit()'s destructors.
  return table;
}

bool is_running_service_lcore(std::uint32_t lcore) noexcept {
  return rte_service_lcore_may_be_active(lcore) == 1;
}

// EAL maps services to lcores once, at the end of rte_eal_init(). A hot-plugged port's join in.
void map_to_running_lcore(std::uint32_t service) {
  std::optional<std::uint32_t> least_busy;
  for (std::uint32_t lcore = 0; lcore < RTE_MAX_LCORE; ++lcore) {
    if (!is_running_service_lcore(lcore)) continue;
    if (!least_busy ||
        rte_service_lcore_count_services(lcore) < rte_service_lcore_count_services(*least_busy)) {
      least_busy = lcore;
    }
  }
  if (least_busy && rte_service_map_lcore_set(service, *least_busy, 1) == 0) {
    rte_service_runstate_set(service, 1);
  }
}

std::optional<std::uint32_t> register_service(const std::string& name, rte_service_func callback,
                                              void* argument, std::uint32_t capabilities) {
  rte_service_spec spec{};
  name.copy(spec.name, sizeof spec.name - 1);
  spec.callback = callback;
  spec.callback_userdata = argument;
  spec.capabilities = capabilities;
  spec.socket_id = SOCKET_ID_ANY;
  std::uint32_t id = 0;
  if (rte_service_component_register(&spec, &id) != 0) {
    log(Level::kWarning, "net_ib", "DPDK has no room for service {}; the port works without", name);
    return std::nullopt;
  }
  map_to_running_lcore(id);
  return id;
}

// DPDK never clears its mark of an active service on an lcore that has unmapped it.
bool may_be_running(std::uint32_t service) noexcept {
  if (rte_service_may_be_active(service) != 1) return false;
  for (std::uint32_t lcore = 0; lcore < RTE_MAX_LCORE; ++lcore) {
    if (is_running_service_lcore(lcore) && rte_service_map_lcore_get(service, lcore) == 1) {
      return true;
    }
  }
  return false;
}

}  // namespace

Services& Services::for_port(const std::string& name) {
  const std::lock_guard lock{services_by_port().mutex};
  std::unique_ptr<Services>& services = services_by_port().all[name];
  if (!services) services.reset(new Services{name});
  return *services;
}

void Services::give_back_idle() noexcept {
  const std::lock_guard lock{services_by_port().mutex};
  for (const auto& [name, services] : services_by_port().all) {
    if (!services || services->in_use_) continue;
    for (std::optional<std::uint32_t>& id : services->ids_) {
      if (!id) continue;
      rte_service_component_runstate_set(*id, 0);
      // Unregistering clears the callback under an lcore's feet. The next call tries again.
      if (!wait_until(kServiceExitPatience, [&] { return !may_be_running(*id); })) continue;
      rte_service_component_unregister(*std::exchange(id, std::nullopt));
    }
  }
}

void Services::begin(std::function<void()> step) {
  step_ = std::move(step);
  give_back_idle();
  const std::lock_guard lock{services_by_port().mutex};
  in_use_ = true;
  const std::array callbacks{run_poller, run_mad};
  for (std::size_t index = 0; index < ids_.size(); ++index) {
    std::optional<std::uint32_t>& id = ids_[index];
    if (!id)
      id = register_service(names_[index], callbacks[index], this,
                            index == 0 ? RTE_SERVICE_CAP_MT_SAFE : 0);
    if (id) rte_service_component_runstate_set(*id, 1);
  }
  poller_id_ = ids_.front().value_or(UINT32_MAX);
}

void Services::spread_poller() noexcept {
  for (std::uint32_t lcore = 0; lcore < RTE_MAX_LCORE; ++lcore) {
    if (is_running_service_lcore(lcore)) rte_service_map_lcore_set(poller_id_, lcore, 1);
  }
}

void Services::end() noexcept {
  step_ = nullptr;
  const std::lock_guard lock{services_by_port().mutex};
  in_use_ = false;
}

// A caller that is no service lcore takes all QPs.
Services::Share Services::share_of_caller() noexcept {
  const unsigned caller = rte_lcore_id();
  if (caller >= RTE_MAX_LCORE) return {};
  Share& share = shares_[caller];
  if (share.calls_left-- != 0) return share;
  share = {.first = 0, .step = 0, .calls_left = kCallsBetweenLooks};
  const auto polls = [&](unsigned lcore) {
    return is_running_service_lcore(lcore) && rte_service_map_lcore_get(poller_id_, lcore) == 1;
  };
  for (unsigned lcore = 0; lcore < RTE_MAX_LCORE && polls(caller); ++lcore) {
    if (lcore == caller) share.first = share.step;
    if (polls(lcore)) ++share.step;
  }
  share.step = std::max(share.step, 1U);
  return share;
}

std::int32_t Services::run_poller(void* self) noexcept {
  auto& services = *static_cast<Services*>(self);
  const unsigned count = services.pollers_.count.load(std::memory_order_relaxed);
  const Share share = count > 1 ? services.share_of_caller() : Share{};
  unsigned moved = 0;
  for (unsigned index = share.first; index < count; index += share.step) {
    Pollers::Target& target = services.pollers_.targets[index];
    if (!target.turn.try_lock()) continue;
    if (target.gate.enter()) {
      moved += target.qp->poll(RxQp::Role::kPoller);
      target.gate.leave();
    }
    target.turn.unlock();
  }
  return moved != 0 ? 0 : -EAGAIN;
}

std::int32_t Services::run_mad(void* self) noexcept {
  auto& services = *static_cast<Services*>(self);
  const std::uint64_t now = rte_get_timer_cycles();
  if (now < services.next_step_cycles_) return -EAGAIN;
  services.next_step_cycles_ = now + rte_get_timer_hz() / kMadStepsPerSecond;
  services.mad_steps_.add();
  const std::unique_lock lock{services.control_lock_, std::try_to_lock};
  if (!lock || !services.step_) return -EAGAIN;
  services.step_();
  return 0;
}

}  // namespace ibpmd::driver
