#include "ibpmd/sim/daemon/lids.hpp"

#include "ibpmd/sim/fabric/topology.hpp"

namespace ibpmd::sim {
namespace {

class LidSpace {
 public:
  // A port has 2^LMC LIDs, and the first is a multiple of that.
  bool take(unsigned first, unsigned count) {
    if (first == 0 || first % count != 0 || first + count > taken_.size()) return false;
    const auto start = taken_.begin() + first, end = start + count;
    if (std::find(start, end, true) != end) return false;
    std::fill(start, end, true);
    return true;
  }

  Lid take_lowest(unsigned count) {
    unsigned& next = next_.try_emplace(count, count).first->second;
    for (; !take(next, count); next += count)
      if (next > kUnicastLids)
        fail("the subnet needs more than the {} LIDs that exist; lower its LMC", kUnicastLids);
    return Lid(next);
  }

 private:
  std::vector<bool> taken_ = std::vector<bool>(kUnicastLids + 1);
  std::map<unsigned, unsigned> next_;  // For each count, where to look on.
};

// OpenSM has one LMC for all adapters, and gives switches that or 0.
void plan_lmc(Plan& plan, const std::vector<Port*>& ports) {
  std::array<unsigned, 8> votes{};
  for (const Port* port : ports)
    if (port->planned_lmc && !port->node.is_switch()) ++votes.at(*port->planned_lmc);
  const SmSettings& asked = plan.options.sm_settings;
  const uint8_t lmc = asked.lmc.value_or(std::ranges::max_element(votes) - votes.begin());
  const auto is_enhanced_switch = [](const Port* port) {
    return get(port->node.switch_info, switch_info::kEnhancedPort0) != 0;
  };
  const bool on_switches =
      asked.lmc_on_switches.value_or(lmc != 0 && std::ranges::any_of(ports, [&](const Port* port) {
                                       return is_enhanced_switch(port) && port->planned_lmc == lmc;
                                     }));
  if (lmc != 0) plan.options.sm_options.push_back(fmt::format("lmc {}", lmc));
  if (on_switches) plan.options.sm_options.emplace_back("lmc_esp0 TRUE");

  for (Port* port : ports) {
    const bool has_lmc = !port->node.is_switch() || (on_switches && is_enhanced_switch(port));
    const uint8_t own = has_lmc ? lmc : 0;
    if (const auto given = std::exchange(port->planned_lmc, own); given && *given != own)
      plan.changes.add("{} gets LMC {}, not {}: OpenSM has one LMC for the subnet",
                       name_port(*port), own, *given);
  }
}

}  // namespace

void plan_lids(Plan& plan) {
  std::vector<Port*> ports;
  for (const HostPlan& host : plan.hosts)
    for (const DevicePlan& device : host.devices)
      for (const auto& [number, traits] : device.ports) ports.push_back(device.node->port(number));
  plan_lmc(plan, ports);

  LidSpace space;
  std::vector<Port*> unplanned;
  for (Port* port : ports)
    if (!space.take(raw(port->planned_lid), port->planned_lid_count())) unplanned.push_back(port);
  for (Port* port : unplanned) {
    const unsigned count = port->planned_lid_count();
    const auto given = raw(std::exchange(port->planned_lid, space.take_lowest(count)));
    if (given != 0)
      plan.changes.add("{} gets LID {}, as {} is {}", name_port(*port), raw(port->planned_lid),
                       given, given % count != 0 ? "not aligned to its LMC" : "taken");
  }
}

}  // namespace ibpmd::sim
