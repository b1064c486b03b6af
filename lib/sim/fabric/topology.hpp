// Builds nodes and their cables. Bad input throws std::runtime_error.
#pragma once

#include "ibpmd/sim/fabric/model.hpp"

namespace ibpmd::sim {

inline constexpr unsigned kMaxAdapterPorts = 9;  // libibumad's limit.

// Adds a node with a GUID of our own making.
Node& add_node(Topology& nodes, NodeType type, std::string name, unsigned ports);

// Cables every adapter port to one switch, or to leaves below a spine when one is too small.
void add_switches(Topology& nodes);

// Reads what ibnetdiscover prints. A node's name is its description, or its id if it has none.
// `file_name` is for messages.
Topology parse_topology(std::string_view text, const std::string& file_name);

}  // namespace ibpmd::sim
