#include "ibpmd/sim/fabric/topology.hpp"

#include <strings.h>

#include <charconv>
#include <map>

#include "ibpmd/sim/fabric/text.hpp"

namespace ibpmd::sim {
namespace {

constexpr unsigned kMaxSwitchPorts = 254, kLeafPorts = 64;

// Locally administered, with the low byte free for port GUIDs.
Guid invented_guid(const Topology& nodes) {
  return Guid{0x0202c90300000000 | (nodes.size() + 1) << 8};
}

void lay_cable(Port& a, Port& b) {
  if (&a == &b) fail("a port cannot be cabled to itself");
  for (const auto& [end, other] : {std::pair{&a, &b}, std::pair{&b, &a}})
    if (end->peer && end->peer != other)
      fail("port {} of \"{}\" is already cabled to port {} of \"{}\"", end->number, end->node.name,
           end->peer->number, end->peer->node.name);
  a.peer = &b;
  b.peer = &a;
}

Port& external_port(Node& node, uint64_t number) {
  Port* port = number != 0 ? node.port(number) : nullptr;
  if (!port) fail("\"{}\" has ports 1 to {}, not {}", node.name, node.port_count, number);
  return *port;
}

// Takes one line apart from the left, passing over blanks.
class LineScanner {
 public:
  explicit LineScanner(std::string_view line) : rest_(line) {}

  bool take(std::string_view word) {
    skip_blanks();
    if (rest_.size() < word.size() || strncasecmp(rest_.data(), word.data(), word.size()) != 0)
      return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void expect(std::string_view word) {
    if (!take(word)) unexpected(fmt::format("'{}'", word));
  }

  uint64_t number(std::string_view what, int base = 10) {
    skip_blanks();
    if (base == 16) take("0x");
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value, base);
    if (error != std::errc()) unexpected(what);
    rest_ = {end, rest_.end()};
    return value;
  }

  std::string quoted(std::string_view what) {
    if (!take("\"")) unexpected(what);
    const size_t end = rest_.find('"');
    if (end == std::string_view::npos) fail("a closing quote is missing");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return cli::printable(text);
  }

  bool at(char c) {
    skip_blanks();
    return rest_.starts_with(c);
  }

  bool at_end() { return at('#') || rest_.empty(); }

  // The remaining words, except those in quotes.
  Words words() {
    Words found;
    for (skip_blanks(); !rest_.empty(); skip_blanks()) {
      const bool is_quote = rest_.front() == '"';
      const size_t end = is_quote ? rest_.rfind('"') + 1 : rest_.find_first_of(" \t");
      found.emplace_back(is_quote ? "\"" : rest_.substr(0, end));
      rest_.remove_prefix(std::min(end, rest_.size()));
    }
    return found;
  }

  [[noreturn]] void unexpected(std::string_view what) const {
    if (rest_.empty()) fail("expected {} at the end of the line", what);
    fail("expected {} at '{}'", what, cli::printable(rest_.substr(0, 30)));
  }

 private:
  void skip_blanks() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t"), rest_.size()));
  }

  std::string_view rest_;
};

// From the words "lid N", before any description of the far end.
Lid own_lid(const Words& comment) {
  for (size_t i = 0; i + 1 < comment.size() && comment[i] != "\""; ++i) {
    const Lid lid{static_cast<uint16_t>(std::strtoul(comment[i + 1].c_str(), nullptr, 0))};
    if (comment[i] == "lid" && is_unicast(lid)) return lid;
  }
  return {};
}

class TopologyReader {
 public:
  Topology read(std::string_view text, const std::string& file_name) {
    try {
      for (const std::string& line : split(text, '\n')) {
        ++line_number_;
        read_line(LineScanner(line));
      }
      for (const Cable& cable : cables_) lay(cable);
    } catch (const std::runtime_error& error) {
      fail("{}:{}: {}", file_name, line_number_, error.what());
    }
    if (std::ranges::all_of(nodes_, &Node::is_switch))
      fail("{} has no Ca or Hca line, so the subnet would have no host", file_name);
    return std::move(nodes_);
  }

 private:
  struct Cable {
    Port* from;
    std::string to_id;
    uint64_t to_port;
    unsigned line_number;
  };

  // The lines that come before a node's own.
  struct Preamble {
    std::optional<Guid> guid, system_guid;
    uint32_t vendor_id = 0;
    uint16_t device_id = 0;
  };

  void read_line(LineScanner line) {
    const auto value = [&line] {
      line.expect("=");
      return line.number("a hexadecimal number", 16);
    };
    // `ibnetdiscover --grouping` adds the headings.
    if (line.at_end() || line.take("Chassis") || line.take("Non-Chassis") || line.take("Hostname:"))
      return;
    if (line.take("switchguid") || line.take("caguid"))
      next_.guid = Guid{value()};
    else if (line.take("sysimgguid"))
      next_.system_guid = Guid{value()};
    else if (line.take("vendid"))
      next_.vendor_id = value();
    else if (line.take("devid"))
      next_.device_id = value();
    else if (line.take("Switch"))
      read_node(NodeType::kSwitch, line);
    else if (line.take("Ca") || line.take("Hca"))
      read_node(NodeType::kAdapter, line);
    else if (line.at('['))
      read_cable(line);
    else if (line.take("Rt") || line.take("routerguid"))
      fail("routers are not simulated; remove this one and its cables");
    else
      line.unexpected("Switch, Ca, Hca, [PORT], a GUID line or a # comment");
  }

  void read_node(NodeType type, LineScanner& line) {
    const unsigned limit = type == NodeType::kSwitch ? kMaxSwitchPorts : kMaxAdapterPorts;
    const uint64_t ports = line.number("the number of ports");
    if (ports < 1 || ports > limit) fail("give 1 to {} ports, not {}", limit, ports);
    const std::string id = line.quoted("the node's id in quotes");
    if (!line.at_end()) line.unexpected("a # comment or nothing");
    const std::string name = line.take("#") && line.at('"') ? line.quoted("a description") : "";
    if (by_id_.contains(id)) fail("\"{}\" is defined twice", id);

    const Preamble given = std::exchange(next_, {});
    Node& node = nodes_.emplace_back(type, name.empty() ? id : name,
                                     given.guid.value_or(invented_guid(nodes_)), ports);
    by_id_[id] = &node;
    claim(node.guid, node);
    node.system_guid = given.system_guid.value_or(node.guid);
    node.device_id = given.device_id;
    if (given.vendor_id) node.vendor_id = given.vendor_id;
    if (node.is_switch()) node.port(0)->planned_lid = own_lid(line.words());
  }

  static uint64_t read_port(LineScanner& line, std::optional<Guid>& guid) {
    line.expect("[");
    const uint64_t number = line.number("a port number");
    line.expect("]");
    if (line.take("[ext")) {
      line.number("a port number");
      line.expect("]");
    }
    if (line.take("(")) {
      guid = Guid{line.number("a port GUID", 16)};
      line.expect(")");
    }
    return number;
  }

  void read_cable(LineScanner& line) {
    if (nodes_.empty()) fail("a [PORT] line must follow a Switch or Ca line");
    std::optional<Guid> guid, far_guid;
    Port& port = external_port(nodes_.back(), read_port(line, guid));
    std::string far_id = line.quoted("the far node's id in quotes");
    cables_.push_back({&port, std::move(far_id), read_port(line, far_guid), line_number_});
    if (guid) {
      port.set_guid(*guid);
      claim(*guid, port.node);
    }
    if (line.take("w=")) {
      port.rate.lanes = line.number("a width");
      if (!port.rate.width_code()) fail("a link is 1, 2, 4, 8 or 12 lanes wide");
    }
    const Words comment = line.words();
    if (!port.node.is_switch()) port.planned_lid = own_lid(comment);
    for (const std::string& word : comment)
      if (const auto rate = LinkRate::parse(word); rate && std::isdigit(word[0])) port.rate = *rate;
  }

  void claim(Guid guid, const Node& node) {
    const Node* owner = by_guid_.try_emplace(guid, &node).first->second;
    if (owner != &node) fail("GUID {:#x} already belongs to \"{}\"", raw(guid), owner->name);
  }

  void lay(const Cable& cable) {
    line_number_ = cable.line_number;
    const auto found = by_id_.find(cable.to_id);
    if (found == by_id_.end()) fail("no Switch or Ca line defines \"{}\"", cable.to_id);
    Port& far = external_port(*found->second, cable.to_port);
    lay_cable(*cable.from, far);
    if (cable.from->rate.lanes) far.rate = cable.from->rate;
  }

  Topology nodes_;
  std::map<std::string, Node*> by_id_;
  std::map<Guid, const Node*> by_guid_;
  std::vector<Cable> cables_;
  Preamble next_;
  unsigned line_number_ = 0;
};

}  // namespace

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

Topology parse_topology(std::string_view text, const std::string& file_name) {
  return TopologyReader().read(text, file_name);
}

}  // namespace ibpmd::sim
