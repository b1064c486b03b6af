#include "shell/fabric/findings.hpp"

#include <algorithm>
#include <set>

#include "ibpmd/ib/text.hpp"

namespace ibpmd::shell::fabric {
namespace {

using app::Json;
using Of = Finding::Of;

// A link is reported once: at its switch, or at the switch that comes first.
bool reports_link(const Port& port) {
  if (port.peer == nullptr || !port.peer->info) return true;
  const auto rank = [](const Port& end) {
    return std::tuple{!end.node->is_switch(), end.end_port().lid, end.end_port().guid, end.number};
  };
  return rank(port) < rank(*port.peer);
}

class Inspection {
 public:
  Inspection(Map& map, const Expectations& expected) : map_{map}, expected_{expected} {}

  std::vector<Finding> run() {
    check_subnet();
    for (const Port* end : map_.end_ports) {
      check_agents(*end);
      if (!end->node->is_switch()) check_partitions(*end);
      for (const Port& port : end->node->ports) {
        if (&port.end_port() != end) continue;
        if (port.number != 0) check_link(port);
        check_errors(port);
      }
    }
    if (!unseen_partitions_.empty()) {
      app::Words keys;
      for (const PKey key : unseen_partitions_) keys.push_back(to_string(key));
      map_.notes.push_back(
          fmt::format("Joins were not checked for {}: the SA shows a port only the groups of its "
                      "own partitions.",
                      app::join(keys, ", ")));
    }
    return std::move(found_);
  }

 private:
  void add(const char* kind, Of of, const Port* port, std::string text,
           const Json& details = Json::object()) {
    found_.push_back({kind, of, port, std::move(text), details});
  }

  [[nodiscard]] bool sees_groups_of(PKey partition) const {
    return map_.sa_trouble.empty() && map_.local->end_port().key_in(partition);
  }

  void check_subnet() {
    if (!map_.sa_trouble.empty() && !map_.local->is_down()) {
      add("no_sm", Of::kSubnet, nullptr, map_.sa_trouble);
    }
    if (map_.unreached > 0) {
      add("unreached", Of::kSubnet, nullptr,
          fmt::format("{} more node(s) that the SA lists could not be reached", map_.unreached),
          Json::object({{"count", map_.unreached}}));
    }
    if (map_.apart > 0) {
      add("counters_unreached", Of::kSubnet, nullptr,
          fmt::format("the counters of {} node(s) are out of reach, because no partition lets this "
                      "port talk to them; use a full member of the default partition",
                      map_.apart),
          Json::object({{"count", map_.apart}}));
    }
    if (const auto key = expected_.partition;
        key && sees_groups_of(*key) && map_.broadcast_group(*key) == nullptr) {
      add("cannot_join", Of::kSubnet, nullptr,
          fmt::format("partition {} has no broadcast group; mark it 'ipoib' in the subnet "
                      "manager's partitions",
                      to_string(as_full_member(*key))),
          Json::object({{"pkey", to_string(as_full_member(*key))}, {"cause", "group"}}));
    }
  }

  void check_agents(const Port& end) {
    if (end.node->duplicated) {
      add("duplicate_guid", Of::kNode, &end, "another node has the same GUID");
    }
    const std::string& refusal = end.sma.refusal.empty() ? end.pma.refusal : end.sma.refusal;
    if (end.sma.health == Health::kSilent) {
      add("node_silent", Of::kNode, &end, "it does not answer, although its link is up");
    } else if (end.pma.health == Health::kSilent) {
      add("node_silent", Of::kNode, &end,
          "it does not answer a query for its counters, sent to its LID");
    } else if (!refusal.empty()) {
      add("node_refuses", Of::kNode, &end, refusal);
    } else if (end.sma.health == Health::kSlow || end.pma.health == Health::kSlow) {
      add("node_slow", Of::kNode, &end,
          "it answers late, or only when it is asked again and again");
    }
  }

  void check_link(const Port& port) {
    if (!port.info) return;
    if (port.is_down()) {
      check_down_port(port);
      return;
    }
    if (port.peer == nullptr && port.beyond.health == Health::kSilent) {
      add("node_silent", Of::kLink, &port,
          "the link is up, but the node at its far end does not answer");
    } else if (port.peer == nullptr && !port.beyond.refusal.empty()) {
      add("node_refuses", Of::kLink, &port, port.beyond.refusal);
    }
    if (!reports_link(port)) return;
    const mad::PortState state = port.peer != nullptr && port.peer->info
                                     ? std::min(port.info->state, port.peer->info->state)
                                     : port.info->state;
    // With no subnet manager that is one finding, not one for each link.
    if (state != mad::PortState::kActive && map_.sa_trouble.empty()) {
      add("link_inactive", Of::kLink, &port,
          fmt::format("the link is in state {}: the subnet manager has not made it active",
                      name_of(state)),
          Json::object({{"state", name_of(state)}}));
    }
    check_rate(port);
  }

  // An unused port looks the same as one whose cable was pulled, except that it never lost a link.
  void check_down_port(const Port& port) {
    const auto physical = PhysicalState{port.info->physical_state};
    const bool had_link = port.counters && port.counters->link_downed > 0;
    const bool is_idle = physical <= PhysicalState::kDisabled;
    if (!had_link && is_idle && &port != map_.local && !expected_.every_port_linked) return;
    const char* const cause = physical == PhysicalState::kDisabled ? "the port has been disabled"
                              : !is_idle                           ? "it does not finish training"
                              : had_link ? "it has lost its cable, or the far end is off"
                                         : "it has no cable, or the far end is off";
    add("link_down", Of::kLink, &port, fmt::format("the link is down: {}", cause),
        Json::object({{"physical_state", name_of(physical)}}));
  }

  void check_rate(const Port& port) {
    const auto rate = port.rate();
    if (!rate) return;
    LinkRate best = *rate, allowed = *rate;
    if (port.peer != nullptr && port.peer->rate()) {
      const auto at_both_ends = [&port](auto modes) {
        return (modes(*port.info, *port.end_port().info) &
                modes(*port.peer->info, *port.peer->end_port().info))
            .best();
      };
      best = at_both_ends(LinkModes::supported);
      allowed = at_both_ends(LinkModes::enabled);
    }
    const LinkRate asked = expected_.rate.value_or(LinkRate{});
    const auto judge = [&](const char* kind, auto LinkRate::*part, auto name) {
      // With a rate to expect, a link may be held below its best on purpose.
      const auto wanted = std::max((expected_.rate ? allowed : best).*part, asked.*part);
      if (*rate.*part >= wanted) return;
      const char* const why = best.*part < wanted ? "is expected"
                              : allowed.*part < wanted
                                  ? "is supported, but not enabled, at its ends"
                                  : "is supported at both ends";
      add(kind, Of::kLink, &port,
          fmt::format("the link runs at {}, and {} {}", name_of(*rate), name(wanted), why),
          Json::object({{"is", name(*rate.*part)}, {"could_be", name(wanted)}}));
    };
    judge("link_narrow", &LinkRate::lanes,
          [](unsigned lanes) { return fmt::format("{}x", lanes); });
    judge("link_slow", &LinkRate::speed, [](Speed speed) { return name_of(speed); });
  }

  void check_errors(const Port& port) {
    if (!port.counters) return;
    app::Words parts;
    auto values = Json::object(), rises = Json::object();
    bool any_rose = false;
    for (std::size_t i = 0; i < kErrorCounters.size(); ++i) {
      const ErrorCounter& counter = kErrorCounters[i];
      const auto limit = expected_.limits.values[i];
      const std::uint32_t value = counter.read(*port.counters);
      const std::uint32_t before =
          port.counters_before ? counter.read(*port.counters_before) : value;
      const bool stuck = value == counter.largest;
      if (!limit || (value <= *limit && value <= before && !stuck)) continue;
      values.set(counter.name, value);
      parts.push_back(fmt::format("{} {}{}", counter.name, value, stuck ? " or more" : ""));
      if (value <= before) continue;
      any_rose = true;
      rises.set(counter.name, value - before);
      parts.back() += fmt::format(" (rose by {})", value - before);
    }
    if (parts.empty()) return;
    add(any_rose ? "errors_rising" : "errors", port.number == 0 ? Of::kNode : Of::kLink, &port,
        app::join(parts, ", "), Json::object({{"counters", values}, {"rose_by", rises}}));
  }

  // The tests of OpenSM: the port has the P_Key, and at least the group's MTU and rate.
  void check_partitions(const Port& end) {
    const auto rate = end.rate();
    if (!rate || end.pkeys.empty() || end.info->state != mad::PortState::kActive) return;
    const auto refuse = [&](PKey key, const char* cause, const std::string& why) {
      add("cannot_join", Of::kNode, &end,
          fmt::format("it cannot join the broadcast group of partition {}: {}", to_string(key),
                      why),
          Json::object({{"pkey", to_string(key)}, {"cause", cause}}));
    };
    if (const auto key = expected_.partition;
        key && !end.key_in(*key) && end.sma.health != Health::kSilent) {
      refuse(as_full_member(*key), "pkey", "it is no member");
    }
    std::set<PKey> partitions;
    for (const PKey key : end.pkeys) {
      if (partition_of(key) != 0) partitions.insert(as_full_member(key));
    }
    for (const PKey key : partitions) {
      if (map_.sa_trouble.empty() && !sees_groups_of(key)) unseen_partitions_.insert(key);
      const mad::McMemberRecord* const group = map_.broadcast_group(key);
      if (group == nullptr) continue;
      if (end.info->neighbor_mtu < group->mtu) {
        refuse(key, "mtu",
               fmt::format("its link has an MTU of {}, and the group needs {}",
                           bytes_in(end.info->neighbor_mtu), bytes_in(group->mtu)));
      }
      if (rate->gbps() < gbps_of(group->rate)) {
        refuse(key, "rate",
               fmt::format("its link has a rate of {:g} Gb/s, and the group needs {:g}",
                           rate->gbps(), gbps_of(group->rate)));
      }
    }
  }

  Map& map_;
  const Expectations& expected_;
  std::vector<Finding> found_;
  std::set<PKey> unseen_partitions_;
};

}  // namespace

std::string Finding::sentence() const {
  if (port == nullptr) return text;
  const std::string far = port->peer != nullptr ? " -- " + port_name(*port->peer) : "";
  return fmt::format("{}{}: {}", port->number == 0 ? node_name(*port) : port_name(*port), far,
                     text);
}

Json Finding::describe() const {
  auto object = Json::object({{"kind", kind}});
  if (port != nullptr) {
    object.merge(describe_port(*port));
    object.set("peer", port->peer != nullptr ? describe_port(*port->peer) : Json{});
  }
  object.merge(details);
  object.set("text", text);
  return object;
}

std::vector<Finding> find_faults(Map& map, const Expectations& expected) {
  return Inspection{map, expected}.run();
}

}  // namespace ibpmd::shell::fabric
