#include "shell/fabric/counters.hpp"

#include <algorithm>

#include "common/program.hpp"
#include "ibpmd/mad/perf.hpp"

namespace ibpmd::shell::fabric {
namespace {

using mad::PortCounters;

template <auto Member>
std::uint32_t counter_at(const PortCounters& counters) {
  return counters.*Member;
}

// An end port's performance agent, and the ports that it counts for.
struct Counted {
  Port* end;
  mad::Address address;
  std::span<Port> ports;
};

// Two limited members cannot talk, so the default partition does not always reach a node.
std::optional<std::uint16_t> index_of_shared_key(const Port& local, const Port& far,
                                                 std::uint16_t preferred) {
  const auto reaches = [&](std::size_t index) {
    if (index >= local.pkeys.size() || partition_of(local.pkeys[index]) == 0) return false;
    const auto key = far.key_in(local.pkeys[index]);
    return key && (is_full_member(*key) || is_full_member(local.pkeys[index]));
  };
  if (local.pkeys.empty() || far.pkeys.empty() || reaches(preferred)) return preferred;
  for (std::size_t index = 0; index < local.pkeys.size(); ++index) {
    if (reaches(index)) return index;
  }
  return std::nullopt;
}

std::vector<Counted> reachable_agents(const Connection& connection, Map& map) {
  if (!connection.port().active) {
    map.notes.emplace_back(
        "No counters were reached, because this port is not active. Without them a link that went "
        "down looks like an unused port.");
    return {};
  }
  std::vector<Counted> agents;
  for (Port* end : map.end_ports) {
    const bool is_switch = end->node->is_switch();
    if (!end->info || !is_unicast(end->lid) || end->sma.health == Health::kSilent ||
        (!is_switch && end->info->state != mad::PortState::kActive)) {
      continue;
    }
    mad::Address address = connection.agent_at(end->lid, end->guid);
    const auto index = index_of_shared_key(map.local->end_port(), *end, address.pkey_index);
    if (!index) {
      ++map.apart;
      continue;
    }
    address.pkey_index = *index;
    end->pma.health = end->sma.health;
    const std::span<Port> all = end->node->ports;
    agents.push_back(
        {end, address,
         is_switch ? all.subspan(end->node->counts_on_port0 ? 0 : 1) : std::span{end, 1}});
  }
  return agents;
}

class CounterReader {
 public:
  CounterReader(Connection& connection, const ErrorLimits& limits)
      : connection_{connection}, limits_{limits} {}

  // A switch that can add its ports up needs only one query while all is well.
  void read_all(const Counted& agent) {
    if (!agent.end->node->is_switch() && !limits_.values.back()) {
      read_each(agent, false);
      return;
    }
    agent.end->pma.ask(connection_, mad::perf::get<mad::ClassPortInfo>(agent.address),
                       [this, &agent](const mad::ClassPortInfo& info) { read_with(agent, info); });
  }

  void read_again_if_raised(const Counted& agent) {
    for (Port& port : agent.ports) {
      if (port.counters && has_errors(*port.counters)) {
        read_port(agent, port, port.counters->xmit_wait != 0);
      }
    }
  }

 private:
  static void store(Port& port, const PortCounters& counters) {
    port.counters_before = std::exchange(port.counters, counters);
  }

  [[nodiscard]] bool has_errors(const PortCounters& counters) const {
    for (std::size_t i = 0; i < kErrorCounters.size(); ++i) {
      if (limits_.values[i] && kErrorCounters[i].read(counters) != 0) return true;
    }
    return false;
  }

  void read_with(const Counted& agent, const mad::ClassPortInfo& info) {
    const bool has_wait = (info.capability_mask & mad::perf::kHasXmitWait) != 0;
    if (agent.ports.size() == 1 || (info.capability_mask & mad::perf::kHasAllPortSelect) == 0) {
      read_each(agent, has_wait);
      return;
    }
    agent.end->pma.ask(connection_,
                       mad::perf::get<PortCounters>(agent.address, mad::perf::kAllPorts),
                       [this, &agent, has_wait](const PortCounters& sum) {
                         if (has_errors(sum)) {
                           read_each(agent, has_wait);
                         } else {
                           for (Port& port : agent.ports) store(port, {});
                         }
                       });
  }

  void read_each(const Counted& agent, bool has_wait) {
    for (Port& port : agent.ports) read_port(agent, port, has_wait);
  }

  void read_port(const Counted& agent, Port& port, bool has_wait) {
    agent.end->pma.ask(connection_, mad::perf::get<PortCounters>(agent.address, port.number),
                       [&port, has_wait](PortCounters counters) {
                         if (!has_wait) counters.xmit_wait = 0;  // It is undefined then.
                         store(port, counters);
                       });
  }

  Connection& connection_;
  const ErrorLimits& limits_;
};

}  // namespace

const std::array<ErrorCounter, kErrorCounterCount> kErrorCounters{{
    {"symbol_errors", "SymbolErrorCounter", 0xffff, counter_at<&PortCounters::symbol_errors>},
    {"link_error_recoveries", "LinkErrorRecoveryCounter", 0xff,
     counter_at<&PortCounters::link_error_recoveries>},
    {"link_downed", "LinkDownedCounter", 0xff, counter_at<&PortCounters::link_downed>},
    {"rcv_errors", "PortRcvErrors", 0xffff, counter_at<&PortCounters::rcv_errors>},
    {"rcv_remote_physical_errors", "PortRcvRemotePhysicalErrors", 0xffff,
     counter_at<&PortCounters::rcv_remote_physical_errors>},
    {"rcv_switch_relay_errors", "PortRcvSwitchRelayErrors", 0xffff,
     counter_at<&PortCounters::rcv_switch_relay_errors>},
    {"xmit_discards", "PortXmitDiscards", 0xffff, counter_at<&PortCounters::xmit_discards>},
    {"xmit_constraint_errors", "PortXmitConstraintErrors", 0xff,
     counter_at<&PortCounters::xmit_constraint_errors>},
    {"rcv_constraint_errors", "PortRcvConstraintErrors", 0xff,
     counter_at<&PortCounters::rcv_constraint_errors>},
    {"local_link_integrity_errors", "LocalLinkIntegrityErrors", 0xf,
     counter_at<&PortCounters::local_link_integrity_errors>},
    {"excessive_buffer_overruns", "ExcessiveBufferOverrunErrors", 0xf,
     counter_at<&PortCounters::excessive_buffer_overruns>},
    {"vl15_dropped", "VL15Dropped", 0xffff, counter_at<&PortCounters::vl15_dropped>},
    {"xmit_wait", "PortXmitWait", 0xffffffff, counter_at<&PortCounters::xmit_wait>},
}};

ErrorLimits::ErrorLimits(std::uint32_t limit) {
  values.fill(limit);
  values.back().reset();
}

void ErrorLimits::read(std::string_view text, const std::string& file_name) {
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view whole = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(whole.size() + 1, text.size()));
    const std::string_view line = whole.substr(0, whole.find('#'));
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    constexpr std::size_t kLongestLine = 256;
    const app::Words words = app::split(line.substr(0, kLongestLine), "= \t");
    const auto* const counter = std::ranges::find_if(kErrorCounters, [&](const ErrorCounter& each) {
      return words.size() == 2 && (words[0] == each.name || words[0] == each.spec_name);
    });
    if (counter == kErrorCounters.end() || line.size() > kLongestLine) {
      app::fail(
          "{}:{}: expected an error counter and its limit, such as SymbolErrorCounter=10, not '{}'",
          file_name, number, app::excerpt(line));
    }
    values.at(counter - kErrorCounters.begin()) =
        app::to_number(words[1], fmt::format("{}:{}: the limit", file_name, number), 0, UINT32_MAX);
  }
}

void read_counters(Connection& connection, Map& map, const ErrorLimits& limits,
                   std::optional<Duration> interval) {
  const std::vector<Counted> agents = reachable_agents(connection, map);
  CounterReader reader{connection, limits};
  for (const Counted& agent : agents) reader.read_all(agent);
  connection.run();
  if (interval && !app::sleep_until(Clock::now() + *interval)) app::fail("interrupted");
  for (const Counted& agent : agents) {
    if (interval) {
      reader.read_all(agent);
    } else {
      reader.read_again_if_raised(agent);
    }
  }
  connection.run();
}

std::size_t clear_errors(Connection& connection, Map& map) {
  const std::vector<Counted> agents = reachable_agents(connection, map);
  std::size_t cleared = 0;
  const auto clear = [&](const Counted& agent, const mad::ClassPortInfo& info, std::uint8_t number,
                         std::size_t ports) {
    for (auto& query :
         mad::perf::clear(agent.address, number, info, mad::perf::Counters::kErrors)) {
      agent.end->pma.ask(connection, std::move(query),
                         [&cleared, count = std::exchange(ports, 0)](auto) { cleared += count; });
    }
  };
  for (const Counted& agent : agents) {
    agent.end->pma.ask(connection, mad::perf::get<mad::ClassPortInfo>(agent.address),
                       [&clear, &agent](const mad::ClassPortInfo& info) {
                         if (agent.ports.size() > 1 &&
                             (info.capability_mask & mad::perf::kHasAllPortSelect) != 0) {
                           clear(agent, info, mad::perf::kAllPorts, agent.ports.size());
                         } else {
                           for (const Port& port : agent.ports) clear(agent, info, port.number, 1);
                         }
                       });
  }
  connection.run();
  return cleared;
}

}  // namespace ibpmd::shell::fabric
