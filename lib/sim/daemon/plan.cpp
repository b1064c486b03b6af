#include "ibpmd/sim/daemon/plan.hpp"

#include <bit>
#include <set>

#include "ibpmd/sim/daemon/lids.hpp"
#include "ibpmd/sim/fabric/topology.hpp"

namespace ibpmd::sim {
namespace {

constexpr uint16_t kConnectX3 = 0x1003, kConnectX5 = 0x1017, kSwitchIb2 = 0xcf08;

constexpr std::pair<std::string_view, bool PortTraits::*> kPortFlags[] = {
    {"ethernet", &PortTraits::ethernet},
    {"forbidden", &PortTraits::forbidden},
    {"no-umad", &PortTraits::no_umad},
    {"umad-forbidden", &PortTraits::umad_forbidden},
    {"no-issm", &PortTraits::no_issm},
    {"no-qp0", &PortTraits::no_qp0},
    {"grh-required", &PortTraits::grh_required},
    {"no-write-combining", &PortTraits::no_write_combining},
    {"no-compact-av", &PortTraits::no_compact_av},
    {"survives-overlong", &PortTraits::survives_overlong},
    {"multi-plane", &PortTraits::multi_plane},
};

RelaxedOrdering parse_relaxed_ordering(const std::string& value) {
  if (value == "required") return RelaxedOrdering::kRequired;
  if (value == "refused") return RelaxedOrdering::kRefused;
  if (value == "broken") return RelaxedOrdering::kBroken;
  fail("relaxed-ordering is required, refused or broken, not '{}'", value);
}

struct Setting {
  std::string target;
  Words path;  // Host, device and port, or fewer.
  std::string key;
  std::string value;

  [[nodiscard]] bool is_shape() const { return key == "devices" || key == "ports"; }
  [[nodiscard]] bool covers(size_t level, const std::string& name) const {
    return level >= path.size() || path[level] == name || path[level] == "all";
  }
};

std::vector<Setting> parse_settings(const Words& texts) {
  std::vector<Setting> settings;
  for (const std::string& text : texts) {
    const size_t colon = text.rfind(':');
    const std::string target = text.substr(0, colon);
    const Words path = split(target, '/');
    if (colon == std::string::npos || colon + 1 == text.size() || path.empty() || path.size() > 3)
      fail("--set takes HOST[/DEVICE[/PORT]]:PROPERTY, such as h1/mlx5_0/1:down, not '{}'", text);
    for (const std::string& property : split(text.substr(colon + 1), ',')) {
      const size_t equals = std::min(property.find('='), property.size());
      settings.push_back({target, path, property.substr(0, equals),
                          property.substr(std::min(equals + 1, property.size()))});
    }
  }
  return settings;
}

// "mlx5_0" is followed by "mlx5_1", and "ib" by "ib_1".
std::string nth_device_name(const std::string& first, unsigned index) {
  if (index == 0) return first;
  const size_t digits = first.find_last_not_of("0123456789") + 1;
  if (digits == first.size()) return fmt::format("{}_{}", first, index);
  return first.substr(0, digits) + std::to_string(std::stoull(first.substr(digits)) + index);
}

void add_device(HostPlan& host, Node& node, const std::string& first_name) {
  DevicePlan device{&node, nth_device_name(first_name, host.devices.size()), {}};
  for (Port& port : node.ports)
    if (&port == &port.end_port()) device.ports[port.number] = {};
  host.devices.push_back(std::move(device));
}

void add_generated_hosts(Plan& plan, const std::vector<Setting>& settings) {
  const UpOptions& options = plan.options;
  SubnetSize size;
  for (unsigned number = 1; number <= options.hosts; ++number) {
    HostPlan& host = plan.hosts.emplace_back(HostPlan{fmt::format("h{}", number), {}});
    unsigned devices = options.devices, total_ports = 0;
    for (const Setting& setting : settings)
      if (setting.key == "devices" && setting.covers(0, host.name))
        devices = parse_count("devices", setting.value, 0, kMaxHostPorts);
    for (unsigned index = 0; index < devices; ++index) {
      const std::string name = nth_device_name(options.device_name, index);
      unsigned ports = options.ports;
      for (const Setting& setting : settings)
        if (setting.key == "ports" && setting.covers(0, host.name) && setting.covers(1, name))
          ports = parse_count("ports", setting.value, 1, kMaxAdapterPorts);
      if ((total_ports += ports) > kMaxHostPorts)
        fail("{} would have more than {} ports", host.name, kMaxHostPorts);
      size.add(NodeType::kAdapter, ports);
      add_device(host, add_node(plan.nodes, NodeType::kAdapter, host.name + " " + name, ports),
                 options.device_name);
    }
  }
  add_switches(plan.nodes);
}

void add_hosts_of_type(Plan& plan, NodeType type) {
  const bool is_switch = type == NodeType::kSwitch;
  unsigned count = 0;
  for (Node& node : plan.nodes) {
    if (node.type != type) continue;
    plan.hosts.push_back({fmt::format("{}{}", is_switch ? 's' : 'h', ++count), {}});
    add_device(plan.hosts.back(), node, is_switch ? "switch0" : plan.options.device_name);
  }
}

void apply_setting(const Setting& setting, Port& port, PortTraits& traits) {
  const auto* flag = std::ranges::find_if(
      kPortFlags, [&](const auto& entry) { return entry.first == setting.key; });
  if ((flag != std::end(kPortFlags) || setting.key == "down") && !setting.value.empty())
    fail("--set: {} takes no value", setting.key);
  if (flag != std::end(kPortFlags)) {
    traits.*flag->second = true;
    port.powered = !traits.ethernet;
  } else if (setting.key == "down") {
    port.unplugged = true;
  } else if (setting.key == "mtu") {
    const auto bytes = parse_count("mtu", setting.value, 256, kMaxPayload);
    if (!std::has_single_bit(bytes)) fail("mtu is 256, 512, 1024, 2048 or 4096, not {}", bytes);
    port.mtu_cap = static_cast<Mtu>(std::countr_zero(bytes) - 7);
  } else if (setting.key == "relaxed-ordering") {
    traits.relaxed_ordering = parse_relaxed_ordering(setting.value);
  } else if (setting.key == "max-groups") {
    traits.max_groups = parse_count("max-groups", setting.value, 1, 16383);
    if (port.node.is_switch()) port.node.set_multicast_capacity(traits.max_groups);
  } else if (!setting.is_shape()) {
    fail(
        "--set: no property '{}'. There are devices=N, ports=N, ethernet, down, forbidden, "
        "no-umad, umad-forbidden, no-issm, no-qp0, grh-required, no-write-combining, "
        "no-compact-av, survives-overlong, multi-plane, relaxed-ordering=HOW, mtu=BYTES and "
        "max-groups=N",
        setting.key);
  }
}

void apply_setting(const Setting& setting, Plan& plan) {
  if (setting.is_shape() && !plan.options.topology.empty())
    fail("--set: the topology file decides the number of {}", setting.key);
  if (setting.is_shape() && setting.path.size() > (setting.key == "devices" ? 1U : 2U))
    fail("--set: {}= is for a {}, not for '{}'", setting.key,
         setting.key == "devices" ? "host" : "host or device", setting.target);
  bool applied = false;
  for (HostPlan& host : plan.hosts) {
    const bool is_switch = host.name.starts_with('s');
    if (is_switch ? setting.path[0] != host.name : !setting.covers(0, host.name)) continue;
    if (is_switch && (setting.is_shape() || setting.path.size() > 2)) continue;
    applied |= setting.key == "devices" && setting.path.size() == 1;
    for (DevicePlan& device : host.devices) {
      for (Port& port : device.node->ports) {
        // A switch has no device name, so its ports are s1/1, s1/2 and so on.
        if ((!is_switch && !setting.covers(1, device.name)) ||
            !setting.covers(is_switch ? 1 : 2, std::to_string(port.number)))
          continue;
        apply_setting(setting, port, device.ports[port.end_port().number]);
        applied = true;
      }
    }
  }
  if (!applied) fail("--set: the subnet has no '{}'", setting.target);
}

void note_unreachable_nodes(Plan& plan) {
  const auto first_switch = std::ranges::find_if(plan.nodes, &Node::is_switch);
  Node& root = first_switch != plan.nodes.end() ? *first_switch : plan.nodes.front();
  std::set<const Node*> reached{&root};
  for (std::vector<Node*> open{&root}; !open.empty();) {
    const Node* node = open.back();
    open.pop_back();
    for (const Port& port : node->ports)
      if (port.peer && reached.insert(&port.peer->node).second && port.peer->node.is_switch())
        open.push_back(&port.peer->node);
  }
  for (const Node& node : plan.nodes)
    if (!reached.contains(&node))
      plan.changes.add("no cables lead from \"{}\" to \"{}\", so one OpenSM cannot manage both",
                       cli::excerpt(root.name), cli::excerpt(node.name));
}

// Commands try hN and sN before the nodes' own names.
void note_hidden_names(Plan& plan) {
  std::set<std::string_view> host_names;
  for (const HostPlan& host : plan.hosts) host_names.insert(host.name);
  for (const HostPlan& host : plan.hosts)
    if (const std::string& name = host.devices.front().node->name;
        name != host.name && host_names.contains(name))
      plan.changes.add("the node \"{0}\" is {1} in commands, and {0} is another", name, host.name);
}

void add_hosts_from_file(Plan& plan) {
  const std::string& file = plan.options.topology;
  plan.nodes = parse_topology(cli::load_text(file), file, plan.changes);
  add_hosts_of_type(plan, NodeType::kAdapter);
  note_unreachable_nodes(plan);
  const auto has_rate = [](const Node& node) {
    return std::ranges::any_of(node.ports, [](const Port& port) { return port.rate.lanes != 0; });
  };
  if (plan.options.rate && std::ranges::any_of(plan.nodes, has_rate))
    plan.changes.add("--rate applies only to the links that have none in {}", file);
}

}  // namespace

void check_device_name(const std::string& name) {
  // libibumad keeps 20 bytes of a name.
  if (name.empty() || name.size() > 17 || !std::isalpha(name[0]) ||
      !std::ranges::all_of(name, [](char c) { return std::isalnum(c) || c == '_' || c == '-'; }))
    fail("a device name is a letter and up to 16 letters, digits, '_' or '-', not '{}'", name);
}

Plan::Plan(UpOptions up_options) : options(std::move(up_options)) {
  const bool is_mlx5 = options.hca == Hca::kMlx5;
  if (options.device_name.empty()) options.device_name = is_mlx5 ? "mlx5_0" : "mlx4_0";
  check_device_name(options.device_name);
  if (!options.partitions.empty()) std::ignore = cli::load_text(options.partitions);
  options.sm_settings = read_sm_options(options.sm_options);

  const std::vector<Setting> settings = parse_settings(options.settings);
  if (options.topology.empty()) {
    add_generated_hosts(*this, settings);
  } else {
    add_hosts_from_file(*this);
  }
  add_hosts_of_type(*this, NodeType::kSwitch);
  if (!options.topology.empty()) note_hidden_names(*this);
  for (const Setting& setting : settings) apply_setting(setting, *this);
  plan_lids(*this);

  const LinkRate usual = options.rate.value_or(*LinkRate::parse(is_mlx5 ? "EDR" : "FDR"));
  for (Node& node : nodes) {
    if (!node.has_device_id)
      node.device_id = node.is_switch() ? kSwitchIb2 : is_mlx5 ? kConnectX5 : kConnectX3;
    for (Port& port : node.ports) {
      if (!port.rate.lanes) port.rate.lanes = usual.lanes;
      if (!port.rate.speed) port.rate.speed = usual.speed;
    }
  }
}

}  // namespace ibpmd::sim
