// What one sweep has learnt of the subnet.
#pragma once

#include <deque>

#include "ibpmd/mad/smp.hpp"
#include "shell/fabric/agent.hpp"
#include "shell/fabric/codes.hpp"

namespace ibpmd::shell::fabric {

struct Node;

// An end port is one with a LID: an adapter's port, or port 0 of a switch.
struct Port {
  Node* node = nullptr;
  std::uint8_t number = 0;
  Port* peer = nullptr;
  std::optional<mad::PortInfo> info{};
  std::optional<mad::PortCounters> counters{};
  std::optional<mad::PortCounters> counters_before{};  // If they were read twice.
  Agent beyond{};                                      // Whoever is at the link's far end.

  // Of an end port that the sweep has found. The GUID of any other is zero.
  Guid guid{};
  Lid lid{};
  mad::smp::Route route{};
  std::vector<PKey> pkeys{};  // By index, up to the last that is in use.
  Agent sma{}, pma{};

  [[nodiscard]] Port& end_port() const;
  [[nodiscard]] bool is_down() const { return info && info->state == mad::PortState::kDown; }
  // Nothing while the link is down, when the fields are undefined.
  [[nodiscard]] std::optional<LinkRate> rate() const;
  // Its entry for that partition; the full member's if it has both.
  [[nodiscard]] std::optional<PKey> key_in(PKey partition) const;
};

struct Node {
  explicit Node(const mad::NodeInfo& node_info);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  mad::NodeInfo info;
  std::string description;
  std::vector<Port> ports;  // By number. An adapter has no use for the first.
  bool counts_on_port0 = false;
  bool duplicated = false;  // Another node has answered with the same GUID.

  [[nodiscard]] bool is_switch() const { return info.node_type == mad::NodeType::kSwitch; }
};

struct Map {
  std::deque<Node> nodes;
  std::vector<Port*> end_ports;  // By LID, and then by GUID.
  Port* local = nullptr;
  Lid sm_lid{};
  bool from_sa = false;  // Rather than by directed routes.
  std::vector<mad::McMemberRecord> broadcast_groups;
  std::string sa_trouble;     // Empty if the SA answers.
  std::size_t unreached = 0;  // End ports that the SA lists, behind nodes that do not answer.
  std::size_t apart = 0;      // End ports that no partition lets this port talk to.
  app::Words notes;           // What the sweep could not see, and why.

  [[nodiscard]] const mad::McMemberRecord* broadcast_group(PKey partition) const;
};

// Such as: switch "leaf-a", LID 7
[[nodiscard]] std::string node_name(const Port& port);
// The same, with the port's number.
[[nodiscard]] std::string port_name(const Port& port);
[[nodiscard]] app::Json describe_port(const Port& port);

}  // namespace ibpmd::shell::fabric
