#include "shell/fabric/map.hpp"

#include <algorithm>

#include "ibpmd/ib/text.hpp"

namespace ibpmd::shell::fabric {

Port& Port::end_port() const { return node->ports[node->is_switch() ? 0 : number]; }

std::optional<LinkRate> Port::rate() const {
  const auto& end_info = end_port().info;
  if (!info || !end_info || is_down()) return std::nullopt;
  return LinkModes::active(*info, *end_info).best();
}

std::optional<PKey> Port::key_in(PKey partition) const {
  const PKey full = as_full_member(partition);
  auto key = std::ranges::find(pkeys, full);
  if (key == pkeys.end()) key = std::ranges::find(pkeys, full, as_full_member);
  return key == pkeys.end() ? std::nullopt : std::optional{*key};
}

Node::Node(const mad::NodeInfo& node_info) : info{node_info}, ports(info.num_ports + 1) {
  for (std::size_t number = 0; number < ports.size(); ++number) {
    ports[number].node = this;
    ports[number].number = number;
  }
}

const mad::McMemberRecord* Map::broadcast_group(PKey partition) const {
  const auto group = std::ranges::find_if(broadcast_groups, [&](const mad::McMemberRecord& each) {
    return partition_of(each.pkey) == partition_of(partition);
  });
  return group == broadcast_groups.end() ? nullptr : &*group;
}

std::string node_name(const Port& port) {
  const Port& end = port.end_port();
  return fmt::format(
      "{} \"{}\", {}", name_of(port.node->info.node_type), app::printable(port.node->description),
      end.lid == Lid{} ? "GUID " + to_string(end.guid) : fmt::format("LID {}", raw(end.lid)));
}

std::string port_name(const Port& port) {
  return fmt::format("{}, port {}", node_name(port), port.number);
}

app::Json describe_port(const Port& port) {
  return app::Json::object({{"type", name_of(port.node->info.node_type)},
                            {"description", port.node->description},
                            {"guid", to_string(port.end_port().guid)},
                            {"lid", raw(port.end_port().lid)},
                            {"port", port.number}});
}

}  // namespace ibpmd::shell::fabric
