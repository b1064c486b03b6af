#include "ibpmd/sim/fabric/topology.hpp"

#include <map>
#include <set>

#include "ibpmd/ib/text.hpp"
#include "ibpmd/sim/fabric/topology_file.hpp"

namespace ibpmd::sim {
namespace {

constexpr unsigned kLeafPorts = 64, kLargestLmc = 7, kLongestDescription = 63;

// Locally administered, with the low byte free for port GUIDs.
Guid invented_guid(const Topology& nodes) {
  return Guid{0x0202c90300000000 | (nodes.size() + 1) << 8};
}

// ibnetdiscover makes a node's id from its GUID.
std::optional<Guid> guid_in_id(std::string_view id) {
  const bool has_form = id.size() == 18 && (id.starts_with("S-") || id.starts_with("H-"));
  return has_form ? parse_guid(id.substr(2)) : std::nullopt;
}

void lay_cable(Port& a, Port& b) {
  if (&a == &b) fail("a port cannot be cabled to itself");
  for (const auto& [end, other] : {std::pair{&a, &b}, std::pair{&b, &a}})
    if (end->peer && end->peer != other)
      fail("{} is already cabled to {}", name_port(*end), name_port(*end->peer));
  a.peer = &b;
  b.peer = &a;
}

Port& external_port(Node& node, uint64_t number) {
  Port* port = number != 0 ? node.port(number) : nullptr;
  if (!port)
    fail("\"{}\" has ports 1 to {}, not {}", cli::excerpt(node.name), node.port_count, number);
  return *port;
}

class TopologyBuilder {
 public:
  TopologyBuilder(const std::string& file_name, Changes& changes)
      : file_name_(file_name), changes_(changes) {}

  Topology build(const std::vector<NodeRecord>& records) try {
    for (const NodeRecord& record : records) reserve_guids(record);
    for (const NodeRecord& record : records) add(record);
    // What a node says of its own ports comes before what its neighbours say of them.
    for (const auto step : {&TopologyBuilder::lay, &TopologyBuilder::learn_far_end}) {
      for (const NodeRecord& record : records) {
        for (const CableRecord& cable : record.cables) {
          line_ = cable.line;
          const auto far = by_id_.find(cable.far_id);
          if (far == by_id_.end())
            fail("no Switch or Ca line defines \"{}\"", cli::excerpt(cable.far_id));
          if (Node* near = by_id_[record.id]; near && far->second)
            (this->*step)(cable, external_port(*near, cable.near.number),
                          external_port(*far->second, cable.far.number));
        }
      }
    }
    give_ports_guids();
    return std::move(nodes_);
  } catch (const std::runtime_error& error) {
    cli::fail("{}:{}: {}", file_name_, line_, error.what());
  }

 private:
  void note(const std::string& change) { changes_.add("{}:{}: {}", file_name_, line_, change); }

  // So that none which we invent is the same.
  void reserve_guids(const NodeRecord& record) {
    line_ = record.line;
    reserve_guid(record.guid, record);
    for (const CableRecord& cable : record.cables) {
      line_ = cable.line;
      reserve_guid(cable.near.guid, record);
    }
  }

  void reserve_guid(std::optional<Guid> guid, const NodeRecord& record) {
    if (!guid) return;
    const NodeRecord* owner = guid_owners_.try_emplace(*guid, &record).first->second;
    if (owner != &record)
      fail("GUID {:#x} already belongs to \"{}\"", raw(*guid),
           cli::excerpt(owner->description.value_or(owner->id)));
  }

  bool is_free(Guid guid, const NodeRecord* asker) {
    const auto owner = guid_owners_.find(guid);
    return guid != Guid{} && !port_guids_.contains(guid) &&
           (owner == guid_owners_.end() || owner->second == asker);
  }

  Guid unused_guid() {
    while (!is_free(Guid{spare_guid_}, nullptr)) spare_guid_ += 0x100;
    return Guid{std::exchange(spare_guid_, spare_guid_ + 0x100)};
  }

  Guid choose_guid(const NodeRecord& record) {
    const auto given = record.guid ? record.guid : guid_in_id(record.id);
    Guid guid = given.value_or(invented_guid(nodes_));
    // Ports' GUIDs may equal their own node's, so only that of another node is in the way.
    if (guid == Guid{} || !guid_owners_.try_emplace(guid, &record).second) {
      if (guid != Guid{} && guid_owners_[guid] == &record) return guid;
      guid = unused_guid();
      guid_owners_[guid] = &record;
      if (given) note(fmt::format("the GUID {:#x} becomes {:#x}", raw(*given), raw(guid)));
    }
    return guid;
  }

  std::string choose_name(const NodeRecord& record) {
    const bool described = record.description && !record.description->empty();
    const std::string_view given = described ? *record.description : record.id;
    std::string name(given);
    std::ranges::replace_if(
        name, [](char c) { return c < ' ' || c > '~'; }, '?');
    if (name != given || (record.description && !described))
      note(fmt::format("the description becomes \"{}\"", cli::excerpt(name)));
    if (name.size() > kLongestDescription)
      note(fmt::format("ibnetdiscover shows only {} characters of a description",
                       kLongestDescription));
    return name;
  }

  void add(const NodeRecord& record) {
    line_ = record.line;
    const auto [entry, is_new] = by_id_.try_emplace(record.id);
    if (!is_new) fail("\"{}\" is defined twice", cli::excerpt(record.id));
    if (!record.type) return note("routers are not simulated, so this and its cables are left out");

    Node& node = nodes_.emplace_back(*record.type, choose_name(record), choose_guid(record),
                                     record.port_count);
    entry->second = &node;
    records_[&node] = &record;
    // ibnetdiscover always prints the vendor, and leaves out a system GUID that is 0.
    node.system_guid = record.system_guid.value_or(record.vendor_id ? Guid{} : node.guid);
    node.vendor_id = record.vendor_id.value_or(node.vendor_id);
    node.device_id = record.device_id.value_or(0);
    node.has_device_id = record.device_id.has_value();
    if (!node.is_switch()) return;
    put(node.switch_info, switch_info::kEnhancedPort0, record.enhanced_port0);
    learn(record.port0, *node.port(0));
  }

  void lay(const CableRecord& cable, Port& near, Port& far) {
    lay_cable(near, far);
    if (!near.node.is_switch()) learn(cable.near, near);
    LinkRate& rate = near.rate;
    if (!rate.lanes) rate.lanes = cable.rate.lanes;
    if (!rate.speed) rate.speed = cable.rate.speed;
    far.rate = rate;
    if ((cable.rate.lanes && cable.rate.lanes != rate.lanes) ||
        (cable.rate.speed && cable.rate.speed != rate.speed))
      note(fmt::format("an earlier line gave this link another rate, and it keeps {}x{}",
                       rate.lanes, rate.speed ? rate.speed->name : ""));
  }

  void learn_far_end(const CableRecord& cable, Port& /*near*/, Port& far) {
    learn(cable.far, far.end_port());
  }

  // The first line that gives a field decides it.
  void learn(const PortRecord& said, Port& port) {
    if (said.guid && !(settled_.contains(&port) && port.guid() == *said.guid)) {
      if (!settled_.contains(&port) && is_free(*said.guid, records_[&port.node]))
        settle_guid(port, *said.guid);
      else
        note(fmt::format("{} cannot have the GUID {:#x}: it is 0, taken, or not the port's first",
                         name_port(port), raw(*said.guid)));
    }
    if (said.lid) {
      const bool is_valid = *said.lid >= 1 && *said.lid <= kUnicastLids;
      if (is_valid && port.planned_lid == Lid{}) port.planned_lid = Lid(*said.lid);
      if (is_valid && raw(port.planned_lid) != *said.lid)
        note(fmt::format("{} keeps LID {} from another line", name_port(port),
                         raw(port.planned_lid)));
      if (!is_valid && without_lid_.insert(&port).second)
        note(fmt::format("{} is no unicast LID, so {} gets another", *said.lid, name_port(port)));
    }
    if (said.lmc > kLargestLmc)
      note(fmt::format("lmc {} is ignored; the largest is {}", *said.lmc, kLargestLmc));
    else if (!port.planned_lmc)
      port.planned_lmc = said.lmc;
  }

  void settle_guid(Port& port, Guid guid) {
    port.set_guid(guid);
    port_guids_.insert(guid);
    settled_.insert(&port);
  }

  // A file names no port that lacks a cable, and that port's usual GUID may be its neighbour's.
  void give_ports_guids() {
    for (Node& node : nodes_)
      for (Port& port : node.ports)
        if (&port == &port.end_port() && !settled_.contains(&port)) {
          const Guid usual = node.is_switch() ? node.guid : port.guid();
          settle_guid(port, is_free(usual, records_[&node]) ? usual : unused_guid());
        }
  }

  const std::string& file_name_;
  Changes& changes_;
  Topology nodes_;
  std::map<std::string_view, Node*> by_id_;  // Null for a router.
  std::map<const Node*, const NodeRecord*> records_;
  std::map<Guid, const NodeRecord*> guid_owners_;
  std::set<Guid> port_guids_;
  std::set<const Port*> settled_, without_lid_;
  uint64_t spare_guid_ = 0x0202c90380000000;
  unsigned line_ = 0;
};

}  // namespace

std::string name_port(const Port& port) {
  return fmt::format("port {} of \"{}\"", port.number, cli::excerpt(port.node.name));
}

void SubnetSize::add(NodeType type, unsigned ports) {
  const bool is_switch = type == NodeType::kSwitch;
  if ((switches_ += is_switch) > kMaxSwitches)
    fail("the subnet has more switches than the limit of {}", kMaxSwitches);
  if ((ports_ += ports) > kMaxPorts)
    fail("the subnet has more ports than the limit of {}", kMaxPorts);
  if ((lids_ += is_switch ? 1 : ports) > kUnicastLids)
    fail("the subnet has more switches and adapter ports than the {} LIDs that exist",
         kUnicastLids);
}

Node& add_node(Topology& nodes, NodeType type, std::string name, unsigned ports) {
  return nodes.emplace_back(type, std::move(name), invented_guid(nodes), ports);
}

void add_switches(Topology& nodes) {
  std::vector<Port*> loose;
  for (Node& node : nodes)
    for (Port& port : node.ports) loose.push_back(&port);
  if (loose.size() <= kMaxSwitchPorts) {
    Node& hub = add_node(nodes, NodeType::kSwitch, "s1", std::max<size_t>(loose.size(), 1));
    for (size_t i = 0; i < loose.size(); ++i) lay_cable(*hub.port(i + 1), *loose[i]);
    return;
  }
  const size_t leaves = round_up(loose.size(), kLeafPorts) / kLeafPorts;
  if (leaves > kMaxSwitchPorts)
    fail("{} ports are too many; the limit is {}", loose.size(), kMaxSwitchPorts * kLeafPorts);
  Node& spine = add_node(nodes, NodeType::kSwitch, "s1", leaves);
  for (size_t i = 0; i < loose.size(); ++i) {
    if (const size_t leaf = i / kLeafPorts + 1; i % kLeafPorts == 0) {
      add_node(nodes, NodeType::kSwitch, fmt::format("s{}", leaf + 1), kLeafPorts + 1);
      lay_cable(*spine.port(leaf), nodes.back().ports.back());
    }
    lay_cable(*nodes.back().port(i % kLeafPorts + 1), *loose[i]);
  }
}

Topology parse_topology(std::string_view text, const std::string& file_name, Changes& changes) {
  Topology nodes =
      TopologyBuilder(file_name, changes).build(read_records(text, file_name, changes));
  if (std::ranges::all_of(nodes, &Node::is_switch))
    fail("{} has no Ca or Hca line, so the subnet would have no host", file_name);
  return nodes;
}

}  // namespace ibpmd::sim
