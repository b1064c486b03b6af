// Nodes as people give them: by LID, GUID, GID, name or directed route.
#pragma once

#include "ibpmd/mad/smp.hpp"
#include "shell/fabric/connection.hpp"

namespace ibpmd::shell::fabric {

struct Target {
  Lid lid{};                               // Zero if it has none, or was given by its route.
  std::optional<mad::smp::Route> route{};  // Preferred for SMPs.
  std::optional<mad::NodeInfo> info{};     // If it was looked up.

  template <class Attribute>
  [[nodiscard]] mad::Query<Attribute> smp(std::uint32_t modifier = 0) const {
    return route ? mad::smp::get<Attribute>(*route, modifier)
                 : mad::smp::get<Attribute>(lid, modifier);
  }
};

// The descriptions that `name` fits best: all of one, or else whole words of it, in any case.
[[nodiscard]] std::vector<std::size_t> match_name(const std::string& name,
                                                  const app::Words& descriptions);

// Asks the SA, and sweeps the subnet if that does not know the node. These fail with a message.
[[nodiscard]] Target find_node(Connection& connection, const std::string& text);
// The same for a node that must have a LID.
[[nodiscard]] Target find_node_with_lid(Connection& connection, const std::string& text);

}  // namespace ibpmd::shell::fabric
