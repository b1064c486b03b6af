#include "shell/fabric/discovery.hpp"

#include <algorithm>
#include <unordered_map>

#include "ibpmd/mad/diagnosis.hpp"
#include "ibpmd/mad/sa.hpp"

namespace ibpmd::shell::fabric {
namespace {

using mad::smp::Route;

constexpr std::size_t kKeysInBlock = mad::PKeyTable{}.keys.size();

Gid broadcast_group_of(PKey partition) {
  const std::uint64_t prefix = 0xff12'401b'0000'0000 | std::uint64_t{raw(as_full_member(partition))}
                                                           << 16;
  return Gid::from(prefix, Guid{UINT32_MAX});
}

void store_pkeys(Port& port, std::size_t block, const mad::PKeyTable& table) {
  for (std::size_t i = 0; i < kKeysInBlock; ++i) {
    if (partition_of(table.keys[i]) == 0) continue;
    const std::size_t index = block * kKeysInBlock + i;
    port.pkeys.resize(std::max(port.pkeys.size(), index + 1));
    port.pkeys[index] = table.keys[i];
  }
}

void connect_ports(Port& one, Port& other) {
  one.peer = &other;
  other.peer = &one;
}

class Discovery {
 public:
  Discovery(Connection& connection, Map& map) : connection_{connection}, map_{map} {}

  void run() {
    map_.sm_lid = connection_.port().sa.lid;
    if (connection_.has_sa()) {
      ask_sa(mad::sa::get<mad::ClassPortInfo>(), [](const mad::ClassPortInfo&) {});
    } else {
      map_.sa_trouble = "no subnet manager has made this port active";
    }
    const mad::LocalPort& local = connection_.port();
    if (const auto inactive = mad::diagnose_port(local.state, local.physical_state)) {
      map_.notes.push_back(
          fmt::format("{} port {}: {}.", local.device, local.number, inactive->text()));
    }
    Agent own;
    if (connection_.can_send_smps()) {
      own.ask(connection_, mad::smp::get<mad::NodeInfo>(Route{}),
              [&](const mad::NodeInfo& info) { on_node(info, {}, nullptr, own.health); });
    }
    connection_.run();
    if (map_.local == nullptr) {
      read_from_sa(own);
    } else {
      name_silent_nodes();
    }
    ask_for_groups();
    std::ranges::sort(map_.end_ports, {}, [](const Port* port) {
      return std::pair{port->lid, port->guid};
    });
  }

 private:
  template <class Record, class Done>
  void ask_sa(mad::Query<Record> query, Done done) {
    const auto on_reply = [this, done](const mad::Reply<Record>& record) {
      if (record) {
        done(*record);
      } else if (record.error().status != mad::kSaNoRecords) {
        map_.sa_trouble = record.error().message;
      }
    };
    connection_.engine().submit(std::move(query), on_reply,
                                Connection::patience(connection_.sweep_timeout()));
  }

  // The SA shows a port only the groups of its own partitions, and may refuse to list them. These
  // go without the SA_Key, with which OpenSM would answer with each member.
  void ask_for_groups() {
    using Group = mad::McMemberRecord;
    for (const PKey key : map_.local->end_port().pkeys) {
      if (partition_of(key) == 0 || !map_.sa_trouble.empty()) continue;
      ask_sa(mad::sa::get(Group{.mgid = broadcast_group_of(key)}, Group::kMgid),
             [this](const Group& group) { map_.broadcast_groups.push_back(group); });
    }
    connection_.run();
  }

  // The port that `info` came in by. Null if the answer contradicts an earlier one.
  Port* add_port(const mad::NodeInfo& info) {
    Node*& node = by_guid_[info.node_guid];
    if (node == nullptr) node = &map_.nodes.emplace_back(info);
    if (info.node_type != node->info.node_type || info.local_port >= node->ports.size()) {
      node->duplicated = true;
      return nullptr;
    }
    return &node->ports[info.local_port];
  }

  // Whether it is new.
  bool add_end_port(Port& end, Guid guid) {
    if (end.guid != Guid{}) return false;
    end.guid = guid == Guid{} ? Guid{UINT64_MAX} : guid;  // Zero would have it found for ever.
    map_.end_ports.push_back(&end);
    return true;
  }

  void on_node(const mad::NodeInfo& info, const Route& route, Port* from, Health health) {
    Port* const arrival = add_port(info);
    if (arrival == nullptr) return;
    if (from == nullptr) {
      map_.local = arrival;
    } else if (arrival->peer != nullptr && arrival->peer != from) {
      arrival->node->duplicated = true;
    } else {
      connect_ports(*from, *arrival);
    }
    Port& end = arrival->end_port();
    end.sma.health = std::max(end.sma.health, health);
    if (!add_end_port(end, info.port_guid)) return;
    end.route = route;
    explore(end);
  }

  template <class Attribute, class Done>
  void ask(Port& end, std::uint32_t modifier, Done done) {
    end.sma.ask(connection_, mad::smp::get<Attribute>(end.route, modifier), done);
  }

  void explore(Port& end) {
    Node& node = *end.node;
    ask<mad::NodeDescription>(end, 0, [&node](const auto& name) { node.description = name.text; });
    if (node.is_switch()) {
      ask<mad::SwitchInfo>(
          end, 0, [&node](const auto& info) { node.counts_on_port0 = info.enhanced_port0; });
    }
    for (Port& port : node.ports) {
      if (!node.is_switch() && &port != &end) continue;
      ask<mad::PortInfo>(end, port.number,
                         [this, &port](const mad::PortInfo& info) { on_port(port, info); });
    }
    for (std::size_t block = 0; block * kKeysInBlock < node.info.partition_cap; ++block) {
      ask<mad::PKeyTable>(end, block,
                          [&end, block](const auto& table) { store_pkeys(end, block, table); });
    }
  }

  void on_port(Port& port, const mad::PortInfo& info) {
    port.info = info;
    Port& end = port.end_port();
    if (&port == &end) end.lid = info.lid;
    const bool leads_on = port.node->is_switch() ? port.number != 0 : &port == map_.local;
    if (!leads_on || port.is_down() || port.peer != nullptr) return;
    Route route = end.route;
    route.push_back(port.number);
    port.beyond.ask(connection_, mad::smp::get<mad::NodeInfo>(route),
                    [this, &port, route](const mad::NodeInfo& far) {
                      on_node(far, route, &port, port.beyond.health);
                    });
  }

  Port* add_record(const mad::NodeRecord& record) {
    Port* const arrival = add_port(record.info);
    if (arrival == nullptr) return nullptr;
    Port& end = arrival->end_port();
    if (add_end_port(end, record.info.port_guid)) {
      end.lid = record.lid;
      end.node->description = record.description;
    }
    return by_lid_[record.lid] = &end;
  }

  Port* port_at(Lid lid, std::uint8_t number) const {
    const auto end = by_lid_.find(lid);
    if (end == by_lid_.end() || end->second == nullptr) return nullptr;
    std::vector<Port>& ports = end->second->node->ports;
    return number < ports.size() ? &ports[number] : nullptr;
  }

  // The SA remembers who was at the far end of a link, until the SM's next heavy sweep.
  void name_silent_nodes() {
    const auto is_dead_end = [](const Port& port) {
      return port.beyond.health == Health::kSilent && port.peer == nullptr;
    };
    const auto has_dead_end = [&](const Node& node) {
      return std::ranges::any_of(node.ports, is_dead_end);
    };
    if (!map_.sa_trouble.empty() || std::ranges::none_of(map_.nodes, has_dead_end)) return;
    const auto records = connection_.try_ask(mad::sa::table<mad::NodeRecord>());
    if (!records) return;
    const auto links = connection_.try_ask(mad::sa::table<mad::LinkRecord>());
    if (!links) return;

    for (Port* end : map_.end_ports) by_lid_[end->lid] = end;
    std::unordered_map<Lid, const mad::NodeRecord*> missing;
    for (const mad::NodeRecord& record : *records) {
      if (!by_lid_.contains(record.lid)) missing[record.lid] = &record;
    }
    map_.unreached = missing.size();
    for (const mad::LinkRecord& link : *links) {
      Port* const from = port_at(link.from_lid, link.from_port);
      if (from == nullptr || !is_dead_end(*from) || !missing.contains(link.to_lid)) continue;
      if (!by_lid_.contains(link.to_lid)) --map_.unreached;
      Port* const end = add_record(*missing[link.to_lid]);
      Port* const to = port_at(link.to_lid, link.to_port);
      if (end == nullptr || to == nullptr || to->peer != nullptr) continue;
      end->sma.health = Health::kSilent;
      connect_ports(*from, *to);
    }
  }

  void read_from_sa(const Agent& own) {
    if (!own.refusal.empty()) app::fail("{}", own.refusal);
    const std::string why = !connection_.can_send_smps()
                                ? "this port cannot send SMPs, as on a virtual function"
                            : connection_.keys().m_key
                                ? "this adapter ignores SMPs with that M_Key, or its firmware hangs"
                                : "this adapter ignores SMPs: give the subnet's M_Key with 'set "
                                  "mkey KEY', if it has one";
    if (!map_.sa_trouble.empty()) app::fail("{}; and the SA cannot help: {}", why, map_.sa_trouble);
    map_.from_sa = true;
    map_.notes.push_back("Nodes and links are as the SA lists them for this port, because " + why +
                         ".");

    for (const auto& record : connection_.ask(mad::sa::table<mad::NodeRecord>()))
      add_record(record);
    for (const auto& record : connection_.ask(mad::sa::table<mad::PortInfoRecord>())) {
      if (Port* port = port_at(record.end_port_lid, record.port)) port->info = record.info;
    }
    for (const auto& link : connection_.ask(mad::sa::table<mad::LinkRecord>())) {
      Port* const from = port_at(link.from_lid, link.from_port);
      Port* const to = port_at(link.to_lid, link.to_port);
      if (from != nullptr && to != nullptr) connect_ports(*from, *to);
    }
    const auto local = by_lid_.find(connection_.port().lid);
    if (local == by_lid_.end()) app::fail("{}; and the SA does not list this port", why);
    map_.local = local->second;
    if (!connection_.keys().sa_key) {
      map_.notes.emplace_back("The SA shows P_Key tables only after 'set sakey KEY'.");
      return;
    }
    for (const auto& record : connection_.ask(mad::sa::table<mad::PKeyTableRecord>())) {
      Port* const port = port_at(record.lid, record.port);
      if (port != nullptr && port == &port->end_port())
        store_pkeys(*port, record.block, record.table);
    }
  }

  Connection& connection_;
  Map& map_;
  std::unordered_map<Guid, Node*> by_guid_;
  std::unordered_map<Lid, Port*> by_lid_;  // End ports, for the SA's records.
};

}  // namespace

Map discover(Connection& connection) {
  Map map;
  Discovery{connection, map}.run();
  return map;
}

}  // namespace ibpmd::shell::fabric
