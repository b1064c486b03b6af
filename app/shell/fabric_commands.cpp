// Questions to the subnet administrator and to nodes' agents.
#include "common/program.hpp"
#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/client.hpp"
#include "ibpmd/mad/perf.hpp"
#include "ibpmd/mad/sa.hpp"
#include "ibpmd/mad/smp.hpp"
#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

using app::Json;

// For one command, so that no handle to the adapter is kept across a reset.
class Fabric {
 public:
  // Through the adapter of a net_ib port. With no such port, through the first that is usable.
  Fabric(Session& session, const Arguments& arguments, bool smps = false)
      : client_{open(session, arguments, smps)} {}

  template <class T>
  T ask(mad::Query<T> query) {
    std::optional<mad::Reply<T>> reply;
    client_.engine().submit(std::move(query),
                            [&reply](mad::Reply<T> answer) { reply = std::move(answer); },
                            {.retries = 2, .deadline = std::chrono::seconds{30}});
    while (!reply) {
      client_.poll(std::chrono::milliseconds{50});
      if (app::interrupted()) client_.engine().cancel_all();
    }
    if (!*reply) app::fail("{}", reply->error().message);
    return std::move(**reply);
  }

  [[nodiscard]] const mad::Client& client() const { return client_; }

 private:
  static mad::Client open(Session& session, const Arguments& arguments, bool smps) {
    mad::UmadConfig config{.smps = smps};
    const auto is_ib = [](const app::Port& port) { return port.ib().has_value(); };
    if (arguments.has("port") || std::ranges::any_of(session.ports, is_ib)) {
      const rte_pmd_ib_info info = session.select_ib(arguments, "port").front()->ib().value();
      config.device = info.device;
      config.port = info.port_number;
    }
    auto client = mad::Client::open(config);
    if (!client) app::fail("{}", client.error().message);
    return std::move(*client);
  }

  mad::Client client_;
};

// GUIDs and masks stay text, which every reader of JSON keeps whole. Common codes are spelt out.
Json value_of(const mad::Field& field, bool of_manager) {
  if (!field.number || field.text != std::to_string(*field.number)) return field.text;
  const std::uint64_t code = *field.number;
  const auto name_from = [code](const Words& names) {
    return code < names.size() ? names[code] : "unknown";
  };
  if (field.name == "node_type") return name_from({"unknown", "adapter", "switch", "router"});
  if (field.name == "state") {
    return of_manager ? name_from({"inactive", "discovering", "standby", "master"})
                      : name_from({"unknown", "down", "init", "armed", "active"});
  }
  if (field.name == "mtu" || field.name == "neighbor_mtu" || field.name == "mtu_cap") {
    return bytes_in(Mtu(code));
  }
  return code <= INT64_MAX ? Json{code} : Json{field.text};
}

template <class Attribute>
Json fields_of(const Attribute& attribute) {
  auto object = Json::object();
  for (const mad::Field& field : mad::describe(attribute)) {
    object.set(std::string{field.name}, value_of(field, std::is_same_v<Attribute, mad::SmInfo>));
  }
  return object;
}

template <class Attribute>
Output show_attribute(const Attribute& attribute) {
  const Json object = fields_of(attribute);
  return {object, app::as_fields(object)};
}

template <class Record>
Output show_table(Fabric& fabric, const Words& columns) {
  auto rows = Json::array();
  for (const Record& record : fabric.ask(mad::sa::table<Record>())) rows.append(fields_of(record));
  return as_rows(rows, columns);
}

Lid to_lid(const std::string& text) {
  return Lid(app::to_number(text, "a LID", 1, raw(kFirstMulticastLid) - 1));
}

Output sa_list(Session& session, const Arguments& arguments) {
  Fabric fabric{session, arguments};
  const std::string& what = arguments["choice"];
  if (what == "nodes") {
    return show_table<mad::NodeRecord>(
        fabric, {"lid", "node_type", "port_guid", "num_ports", "description"});
  }
  if (what == "ports") {
    return show_table<mad::PortInfoRecord>(
        fabric, {"end_port_lid", "port", "state", "neighbor_mtu", "sm_lid", "capability_mask"});
  }
  if (what == "groups") {
    return show_table<mad::McMemberRecord>(fabric, {"mgid", "mlid", "pkey", "qkey", "mtu", "sl"});
  }
  if (what == "services") {
    return show_table<mad::ServiceRecord>(fabric, {"service_id", "gid", "pkey", "name"});
  }
  return show_table<mad::LinkRecord>(fabric, {});
}

Output sa_node(Session& session, const Arguments& arguments) {
  const mad::NodeRecord wanted{.lid = to_lid(arguments["LID"])};
  return show_attribute(Fabric{session, arguments}.ask(mad::sa::get(wanted, wanted.kLid)));
}

Output sa_path(Session& session, const Arguments& arguments) {
  using mad::PathRecord;
  const std::string& target = arguments["LID|GID"];
  const auto gid = parse_gid(target);
  PathRecord wanted{.dgid = gid.value_or(Gid{}), .dlid = gid ? Lid{} : to_lid(target)};
  Fabric fabric{session, arguments};
  wanted.sgid = fabric.client().port().gid;
  wanted.num_paths = 1;
  const auto mask = PathRecord::kSgid | PathRecord::kNumPaths;
  return show_attribute(
      fabric.ask(mad::sa::get(wanted, mask | (gid ? PathRecord::kDgid : PathRecord::kDlid))));
}

// A LID, or a directed route as ibnetdiscover and smpquery write it: 0 is here, and 0,1 is next.
template <class Attribute>
Attribute ask_node(Fabric& fabric, const std::string& target, std::uint32_t modifier = 0) {
  if (target != "0" && target.find(',') == std::string::npos) {
    return fabric.ask(mad::smp::get<Attribute>(to_lid(target), modifier));
  }
  if (target != "0" && !target.starts_with("0,")) {
    app::fail("a directed route starts with 0, for this node, as 0,1,3 does");
  }
  mad::smp::Route route;
  for (const std::string& hop : app::split(target.substr(1), ",")) {
    route.push_back(app::to_count(hop, "a port of a route", 1, 254));
  }
  return fabric.ask(mad::smp::get<Attribute>(route, modifier));
}

Output smp_query(Session& session, const Arguments& arguments) {
  const std::string& what = arguments["choice"];
  const std::string& node = arguments["LID|ROUTE"];
  const std::uint32_t number = arguments.number("NUMBER", 0, 254);
  Fabric fabric{session, arguments, true};
  if (what == "nodeinfo") return show_attribute(ask_node<mad::NodeInfo>(fabric, node));
  if (what == "nodedesc") return show_attribute(ask_node<mad::NodeDescription>(fabric, node));
  if (what == "switchinfo") return show_attribute(ask_node<mad::SwitchInfo>(fabric, node));
  if (what == "sminfo") return show_attribute(ask_node<mad::SmInfo>(fabric, node));
  if (what == "portinfo") return show_attribute(ask_node<mad::PortInfo>(fabric, node, number));

  auto keys = Json::array();
  const std::size_t capacity = ask_node<mad::NodeInfo>(fabric, node).partition_cap;
  for (std::size_t index = 0; index < (number == 0 ? capacity : 1);) {
    for (const PKey key : ask_node<mad::PKeyTable>(fabric, node, number << 16 | index / 32).keys) {
      if (partition_of(key) != 0) {
        keys.append(Json::object({{"index", index}, {"pkey", to_string(key)}}));
      }
      ++index;
    }
  }
  return as_rows(keys);
}

Output show_counters(Session& session, const Arguments& arguments) {
  constexpr std::uint16_t kHasExtendedCounters = 3U << 9;
  Fabric fabric{session, arguments};
  const mad::LocalPort local = fabric.client().port();
  const Lid lid = arguments.has("LID") ? to_lid(arguments["LID"]) : local.lid;
  if (lid == Lid{}) app::fail("the port has no LID yet; is a subnet manager running?");
  const std::uint8_t number =
      arguments.number("NUMBER", 0, 255, lid == local.lid ? local.number : 1);
  const mad::Address node = fabric.client().address_of(lid);
  auto counters = Json::object({{"lid", raw(lid)}});
  counters.merge(fields_of(fabric.ask(mad::perf::get<mad::PortCounters>(node, number))));
  const auto agent = fabric.ask(mad::perf::get<mad::ClassPortInfo>(node));
  if ((agent.capability_mask & kHasExtendedCounters) != 0) {
    counters.merge(fields_of(fabric.ask(mad::perf::get<mad::PortCountersExtended>(node, number))));
  }
  return {counters, app::as_fields(counters)};
}

// Each switch with what hangs on its ports. Without switches, each adapter.
Output show_fabric(Session& session, const Arguments& arguments) {
  Fabric fabric{session, arguments};
  std::map<Lid, Json> nodes;
  std::size_t switches = 0;
  for (const mad::NodeRecord& record : fabric.ask(mad::sa::table<mad::NodeRecord>())) {
    const Json fields = fields_of(record);
    switches += record.info.node_type == mad::NodeType::kSwitch ? 1 : 0;
    nodes[record.lid] = Json::object({{"lid", raw(record.lid)},
                                      {"type", fields["node_type"]},
                                      {"guid", to_string(record.info.port_guid)},
                                      {"description", fields["description"]},
                                      {"local", record.lid == fabric.client().port().lid},
                                      {"sm", record.lid == fabric.client().port().sa.lid},
                                      {"links", Json::array()}});
  }
  const auto name_of = [](const Json& node) {
    return fmt::format("{} \"{}\", LID {}{}{}", node["type"].text(), node["description"].text(),
                       node["lid"].text(), node["local"].is_true() ? " (this port)" : "",
                       node["sm"].is_true() ? " (subnet manager)" : "");
  };
  auto links = fabric.ask(mad::sa::table<mad::LinkRecord>());
  std::ranges::sort(links, {}, &mad::LinkRecord::from_port);
  std::map<Lid, std::string> branches;
  for (const mad::LinkRecord& link : links) {
    if (!nodes.contains(link.from_lid) || !nodes.contains(link.to_lid)) continue;
    nodes[link.from_lid]["links"].append(Json::object(
        {{"port", link.from_port}, {"to_lid", raw(link.to_lid)}, {"to_port", link.to_port}}));
    branches[link.from_lid] += fmt::format("  [{:2}] -- [{:2}] {}\n", link.from_port, link.to_port,
                                           name_of(nodes[link.to_lid]));
  }
  Output map{Json::array()};
  for (const auto& [lid, node] : nodes) {
    map.data.append(node);
    if (switches == 0 || node["type"].text() == "switch") {
      map.text += name_of(node) + "\n" + branches[lid];
    }
  }
  map.text += fmt::format("{} switch(es), {} other port(s)\n", switches, nodes.size() - switches);
  return map;
}

}  // namespace

void add_fabric_commands(Grammar& grammar, Session& session) {
  const auto add = [&](const std::string& syntax, const char* help, auto run) {
    grammar.add({syntax + " [port PORT] [json]", help, std::bind_front(run, std::ref(session))});
  };
  add("show fabric", "a map of the switches and adapters", show_fabric);
  add("show counters [LID] [NUMBER]", "a port's hardware counters; by default ours", show_counters);
  add("sa nodes|ports|links|groups|services", "a table of the subnet administrator", sa_list);
  add("sa node LID", "one node's record", sa_node);
  add("sa path LID|GID", "the path from here to a port", sa_path);
  add("sa info", "what the subnet administrator supports",
      [](Session& current, const Arguments& arguments) {
        return show_attribute(Fabric{current, arguments}.ask(mad::sa::get<mad::ClassPortInfo>()));
      });
  add("smp nodeinfo|nodedesc|switchinfo|sminfo LID|ROUTE", "ask a node; a ROUTE is like 0,1,3",
      smp_query);
  add("smp portinfo|pkeys LID|ROUTE [NUMBER]", "the same for its port of that NUMBER", smp_query);
}

}  // namespace ibpmd::shell
