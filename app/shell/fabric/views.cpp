#include "shell/fabric/views.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "ibpmd/ib/text.hpp"

namespace ibpmd::shell::fabric {
namespace {

using app::Json;

// The findings at each port.
class Marks {
 public:
  explicit Marks(const Findings& findings) {
    for (const Finding& finding : findings) by_port_[finding.port].push_back(&finding);
  }

  // Those of a link are at either of its ends.
  [[nodiscard]] Words kinds(const Port& port, Finding::Of of) const {
    Words found;
    for (const Port* end : {&port, of == Finding::Of::kLink ? port.peer : &port}) {
      const auto here = by_port_.find(end);
      if (here == by_port_.end()) continue;
      for (const Finding* finding : here->second) {
        if (finding->of == of && std::ranges::count(found, finding->kind) == 0) {
          found.push_back(finding->kind);
        }
      }
    }
    return found;
  }

 private:
  std::unordered_map<const Port*, std::vector<const Finding*>> by_port_;
};

Json as_array(const Words& words) {
  auto array = Json::array();
  for (const std::string& word : words) array.append(word);
  return array;
}

std::string as_warning(const Words& kinds) {
  return kinds.empty() ? "" : "  ! " + app::join(kinds, ", ");
}

// The ports with a socket for a cable that belong to an end port.
std::span<const Port> sockets_of(const Port& end) {
  const std::span<const Port> ports = end.node->ports;
  return end.node->is_switch() ? ports.subspan(1) : ports.subspan(end.number, 1);
}

std::optional<LinkRate> rate_of_link(const Port& port) {
  return port.rate() || port.peer == nullptr ? port.rate() : port.peer->rate();
}

// Such as "3, 7-9".
std::string as_ranges(const std::vector<unsigned>& numbers) {
  Words ranges;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return app::join(ranges, ", ");
}

struct Census {
  std::size_t switches = 0, other_ports = 0, links = 0, unlinked = 0;
  std::map<std::string, std::size_t> rates;

  explicit Census(const Map& map) {
    for (const Port* end : map.end_ports) {
      ++(end->node->is_switch() ? switches : other_ports);
      for (const Port& port : sockets_of(*end)) {
        unlinked += port.is_down() ? 1 : 0;
        if (port.peer == nullptr || std::less{}(&port, &std::as_const(*port.peer))) continue;
        ++links;
        if (const auto rate = rate_of_link(port)) ++rates[name_of(*rate)];
      }
    }
  }

  [[nodiscard]] std::string line() const {
    Words parts;
    for (const auto& [rate, count] : rates) parts.push_back(fmt::format("{} at {}", count, rate));
    return fmt::format("{} switch(es), {} other port(s), {} link(s){}, {} port(s) without a link\n",
                       switches, other_ports, links,
                       parts.empty() ? "" : " (" + app::join(parts, ", ") + ")", unlinked);
  }
};

std::string roles_of(const Map& map, const Port& end) {
  return fmt::format("{}{}", &end == &map.local->end_port() ? " (this port)" : "",
                     end.lid == map.sm_lid && end.lid != Lid{} ? " (subnet manager)" : "");
}

Json describe_socket(const Port& port, const Marks& marks) {
  auto object = Json::object({{"port", port.number}});
  if (port.peer != nullptr) {
    const Port& far = port.peer->end_port();
    object.merge(Json::object({{"to_lid", raw(far.lid)},
                               {"to_port", port.peer->number},
                               {"to_guid", to_string(far.guid)}}));
  }
  if (port.info) {
    object.set("state", name_of(port.info->state));
    object.set("physical_state", name_of(PhysicalState{port.info->physical_state}));
  }
  if (const auto rate = rate_of_link(port)) {
    object.merge(Json::object({{"width", fmt::format("{}x", rate->lanes)},
                               {"speed", name_of(rate->speed)},
                               {"gbps", rate->gbps()}}));
  }
  object.set("findings", as_array(marks.kinds(port, Finding::Of::kLink)));
  return object;
}

Json describe_end_port(const Map& map, const Port& end, const Marks& marks) {
  auto links = Json::array(), unlinked = Json::array();
  for (const Port& port : sockets_of(end)) {
    if (port.peer != nullptr || port.info) {
      (port.peer != nullptr ? links : unlinked).append(describe_socket(port, marks));
    }
  }
  Json object = describe_port(end);
  object.merge(Json::object({{"local", &end == &map.local->end_port()},
                             {"sm", end.lid == map.sm_lid && end.lid != Lid{}},
                             {"findings", as_array(marks.kinds(end, Finding::Of::kNode))},
                             {"links", links},
                             {"unlinked", unlinked}}));
  return object;
}

std::string branches_of(const Map& map, const Port& end, const Marks& marks) {
  std::string text =
      node_name(end) + roles_of(map, end) + as_warning(marks.kinds(end, Finding::Of::kNode)) + "\n";
  std::vector<unsigned> unused;
  for (const Port& port : sockets_of(end)) {
    Words kinds = marks.kinds(port, Finding::Of::kLink);
    const auto rate = rate_of_link(port);
    if (port.peer == nullptr && (!port.info || (port.is_down() && kinds.empty()))) {
      if (port.info) unused.push_back(port.number);
      continue;
    }
    text += fmt::format("  [{:2}] {:6} {:6} ", port.number, rate ? name_of(*rate) : "",
                        port.info ? name_of(port.info->state) : "");
    if (port.peer != nullptr) {
      const Port& far = port.peer->end_port();
      text += fmt::format("-- [{:2}] {}{}", port.peer->number, node_name(far), roles_of(map, far));
      for (const std::string& kind : marks.kinds(far, Finding::Of::kNode)) kinds.push_back(kind);
    } else {
      text += port.is_down() ? name_of(PhysicalState{port.info->physical_state}) : "-- unknown";
    }
    text += as_warning(kinds) + "\n";
  }
  return unused.empty() ? text : text + "  unused: " + as_ranges(unused) + "\n";
}

// Graphviz reads backslashes and HTML entities in a label.
std::string as_label(const Words& lines) {
  std::string label;
  for (const std::string& line : lines) {
    if (&line != lines.data()) label += "\\n";
    for (const char letter : app::printable(line)) {
      if (letter == '"' || letter == '\\') label += '\\';
      label += letter;
      if (letter == '&') label += "amp;";
    }
  }
  return "label=\"" + label + "\"";
}

std::string marked(Words lines, const Words& kinds) {
  lines.insert(lines.end(), kinds.begin(), kinds.end());
  return as_label(lines) + (kinds.empty() ? "" : ", color=red, fontcolor=red, penwidth=3");
}

std::string vertex_of(const Port& port) { return '"' + to_string(port.end_port().guid) + '"'; }

std::string draw_link(const Port& port, const Marks& marks) {
  const Words kinds = marks.kinds(port, Finding::Of::kLink);
  const auto rate = rate_of_link(port);
  const std::string speed = rate ? " " + name_of(*rate) : "";
  if (port.peer != nullptr) {
    return fmt::format(
        "  {} -- {} [{}];\n", vertex_of(port), vertex_of(*port.peer),
        marked({fmt::format("{}-{}{}", port.number, port.peer->number, speed)}, kinds));
  }
  if (kinds.empty()) return "";
  const std::string loose_end =
      fmt::format("\"{}/{}\"", to_string(port.end_port().guid), port.number);
  return fmt::format("  {0} [shape=point, color=red];\n  {1} -- {0} [{2}, style=dashed];\n",
                     loose_end, vertex_of(port),
                     marked({fmt::format("{}{}", port.number, speed)}, kinds));
}

// Hops from the nearest adapter, so that spines, leaves and hosts each get a column.
std::unordered_map<const Node*, unsigned> tiers_of(const Map& map) {
  std::unordered_map<const Node*, unsigned> tiers;
  std::deque<const Node*> next;
  for (const Node& node : map.nodes) {
    if (!node.is_switch() && tiers.try_emplace(&node, 0).second) next.push_back(&node);
  }
  for (; !next.empty(); next.pop_front()) {
    for (const Port& port : next.front()->ports) {
      if (port.peer != nullptr &&
          tiers.try_emplace(port.peer->node, tiers[next.front()] + 1).second) {
        next.push_back(port.peer->node);
      }
    }
  }
  return tiers;
}

Json members_of(const Map& map, PKey partition) {
  auto rows = Json::array();
  for (const Port* end : map.end_ports) {
    const auto key = end->key_in(partition);
    if (!key) continue;
    Json row = describe_port(*end);
    row.set("membership", is_full_member(*key) ? "full" : "limited");
    rows.append(row);
  }
  return rows;
}

std::set<PKey> partitions_in(const Map& map) {
  std::set<PKey> partitions;
  for (const Port* end : map.end_ports) {
    for (const PKey key : end->pkeys) {
      if (partition_of(key) != 0) partitions.insert(as_full_member(key));
    }
  }
  if (partitions.empty() && map.from_sa) app::fail("{}", app::join(map.notes, " "));
  return partitions;
}

}  // namespace

std::string notes_of(const Map& map) {
  std::string text;
  for (const std::string& note : map.notes) text += "Note: " + note + "\n";
  return text;
}

Output list_links(const Map& map, const Findings& findings) {
  const Marks marks{findings};
  const Census census{map};
  Output output{Json::array()};
  for (const Port* end : map.end_ports) {
    output.data.append(describe_end_port(map, *end, marks));
    if (census.switches == 0 || end->node->is_switch())
      output.text += branches_of(map, *end, marks);
  }
  output.text += census.line() + notes_of(map);
  if (!findings.empty()) {
    output.text += fmt::format("'check fabric' explains {} finding(s).\n", findings.size());
  }
  return output;
}

Output list_findings(const Map& map, const Findings& findings) {
  const Census census{map};
  auto rows = Json::array(), rates = Json::object();
  std::string text;
  for (const Finding& finding : findings) {
    rows.append(finding.describe());
    text += fmt::format("{:14} {}\n", finding.kind, finding.sentence());
  }
  for (const auto& [rate, count] : census.rates) rates.set(rate, count);
  return {Json::object({{"findings", rows},
                        {"notes", as_array(map.notes)},
                        {"switches", census.switches},
                        {"other_ports", census.other_ports},
                        {"links", census.links},
                        {"link_rates", rates},
                        {"ports_without_link", census.unlinked}}),
          text + census.line() + notes_of(map) + (findings.empty() ? "No findings.\n" : ""),
          findings.empty() ? "" : fmt::format("the fabric has {} finding(s)", findings.size())};
}

std::string draw(const Map& map, const Findings& findings) {
  const Marks marks{findings};
  std::string text =
      "graph fabric {\n  rankdir=LR; ranksep=2;\n  node [fontsize=11]; edge [fontsize=9];\n";
  Words overall;
  for (const Finding& finding : findings) {
    if (finding.port == nullptr) overall.push_back(finding.kind + ": " + finding.text);
  }
  if (!overall.empty()) text += "  " + as_label(overall) + "; fontcolor=red; labelloc=t;\n";
  for (const Port* end : map.end_ports) {
    const std::string address =
        end->lid == Lid{} ? to_string(end->guid) : fmt::format("LID {}", raw(end->lid));
    text += fmt::format("  {} [shape={}, {}];\n", vertex_of(*end),
                        end->node->is_switch() ? "box" : "ellipse",
                        marked({end->node->description, address + roles_of(map, *end)},
                               marks.kinds(*end, Finding::Of::kNode)));
  }
  auto tiers = tiers_of(map);
  const auto height = [&tiers](const Port& port) {
    return std::tuple{tiers[port.node], port.end_port().guid, port.number};
  };
  for (const Port* end : map.end_ports) {
    for (const Port& port : sockets_of(*end)) {
      if (port.peer == nullptr || height(port) > height(*port.peer)) text += draw_link(port, marks);
    }
  }
  return text + "}\n";
}

Output list_partitions(const Map& map) {
  auto rows = Json::array();
  for (const PKey key : partitions_in(map)) {
    const Json members = members_of(map, key);
    const std::vector<Json> each = members.elements();
    const std::size_t full = std::ranges::count(
        each, "full", [](const Json& member) { return member["membership"].text(); });
    const mad::McMemberRecord* const group = map.broadcast_group(key);
    const bool known = map.sa_trouble.empty() && map.local->end_port().key_in(key);
    rows.append(Json::object({{"pkey", to_string(key)},
                              {"full", full},
                              {"limited", each.size() - full},
                              {"broadcast_group", group != nullptr ? to_string(group->mgid)
                                                  : known          ? "none"
                                                                   : "unknown"},
                              {"mtu", group != nullptr ? Json{bytes_in(group->mtu)} : Json{}},
                              {"gbps", group != nullptr ? Json{gbps_of(group->rate)} : Json{}},
                              {"members", members}}));
  }
  return {rows, app::as_table(rows, {"pkey", "full", "limited", "broadcast_group", "mtu", "gbps"}) +
                    notes_of(map)};
}

Output list_members(const Map& map, PKey partition) {
  if (!partitions_in(map).contains(as_full_member(partition))) {
    app::fail("no port is in partition {}; 'show partitions' lists them", to_string(partition));
  }
  const Json rows = members_of(map, partition);
  return {rows, app::as_table(rows, {"lid", "membership", "type", "guid", "description"}) +
                    notes_of(map)};
}

}  // namespace ibpmd::shell::fabric
