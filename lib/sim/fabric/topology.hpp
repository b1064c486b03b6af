// Builds nodes and their cables. Bad input throws std::runtime_error.
#pragma once

#include "ibpmd/sim/fabric/changes.hpp"
#include "ibpmd/sim/fabric/model.hpp"

namespace ibpmd::sim {

inline constexpr unsigned kMaxAdapterPorts = 9;  // libibumad's limit.
inline constexpr unsigned kMaxSwitchPorts = 254;
inline constexpr unsigned kUnicastLids = raw(kFirstMulticastLid) - 1;
// A fat tree of three levels that takes every LID needs fewer.
inline constexpr unsigned kMaxSwitches = 8192, kMaxPorts = 400'000;

// Counts nodes before they are built, and fails at the first that passes a limit.
class SubnetSize {
 public:
  void add(NodeType type, unsigned ports);

 private:
  unsigned switches_ = 0, ports_ = 0, lids_ = 0;
};

// For messages.
std::string name_port(const Port& port);

// Adds a node with a GUID of our own making.
Node& add_node(Topology& nodes, NodeType type, std::string name, unsigned ports);

// Cables every adapter port to one switch, or to leaves below a spine when one is too small.
void add_switches(Topology& nodes);

// Reads what ibnetdiscover prints. A node's name is its description, or its id if it has none.
// `file_name` is for messages.
Topology parse_topology(std::string_view text, const std::string& file_name, Changes& changes);

}  // namespace ibpmd::sim
