// Questions to the subnet administrator, and to one node's agents.
#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/perf.hpp"
#include "ibpmd/mad/sa.hpp"
#include "shell/fabric/codes.hpp"
#include "shell/fabric/names.hpp"
#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

using app::Json;
using fabric::Connection;
using fabric::fields_of;
using mad::McMemberRecord;

template <class Attribute>
Output show_attribute(const Attribute& attribute) {
  const fabric::Fields fields = fields_of(attribute);
  return {fields.data, app::as_fields(fields.words)};
}

template <class Record>
Output show_table(const std::vector<Record>& records, const Words& columns) {
  auto rows = Json::array(), words = Json::array();
  for (const Record& record : records) {
    const fabric::Fields fields = fields_of(record);
    rows.append(fields.data);
    words.append(fields.words);
  }
  return {rows, app::as_table(words, columns)};
}

// Without the SA_Key, for with it OpenSM lists members, and so leaves out a group that has none.
std::vector<McMemberRecord> list_groups(Session& session, const Arguments& arguments) {
  return session.connect(arguments, {}).ask(mad::sa::table<McMemberRecord>());
}

Output sa_list(Session& session, const Arguments& arguments) {
  using mad::sa::table;
  const std::string& what = arguments["choice"];
  if (what == "groups") {
    return show_table(list_groups(session, arguments),
                      {"mgid", "mlid", "pkey", "qkey", "mtu", "rate", "sl"});
  }
  Connection connection = session.connect(arguments);
  if (what == "nodes") {
    return show_table(connection.ask(table<mad::NodeRecord>()),
                      {"lid", "node_type", "port_guid", "num_ports", "description"});
  }
  if (what == "ports") {
    return show_table(
        connection.ask(table<mad::PortInfoRecord>()),
        {"end_port_lid", "port", "state", "physical_state", "neighbor_mtu", "sm_lid"});
  }
  if (what == "services") {
    return show_table(connection.ask(table<mad::ServiceRecord>()),
                      {"service_id", "gid", "pkey", "name"});
  }
  return show_table(connection.ask(table<mad::LinkRecord>()), {});
}

// That of `pkey PKEY`, or else the port's own. Nothing without a net_ib port.
std::optional<PKey> partition_for(Session& session, const Arguments& arguments) {
  if (arguments.has("pkey")) return as_full_member(app::to_pkey(arguments["pkey"], "pkey"));
  const auto port = session.first_ib(arguments);
  if (!port || partition_of(PKey{port->pkey}) == 0) return std::nullopt;
  return as_full_member(PKey{port->pkey});
}

// Whether IPoIB uses this MGID for the address, whatever the partition and the scope.
bool carries_address(const Gid& mgid, const app::Ip& address) {
  constexpr std::uint16_t kIpv4 = 0x401b, kIpv6 = 0x601b;
  if (load_be<std::uint16_t>(&mgid.bytes[2]) != (address.version == 4 ? kIpv4 : kIpv6))
    return false;
  if (address.version == 6) return std::equal(&mgid.bytes[6], mgid.bytes.end(), &address.bytes[6]);
  const auto ipv4 = load_be<std::uint32_t>(address.bytes.data());
  return raw(mgid.guid()) == (ipv4 == UINT32_MAX ? ipv4 : ipv4 & 0x0fffffff);
}

Gid find_group(Session& session, const Arguments& arguments) {
  const std::string& text = arguments["GROUP"];
  std::vector<McMemberRecord> groups = list_groups(session, arguments);
  if (const auto mgid = parse_gid(text);
      mgid && std::ranges::count(groups, *mgid, &McMemberRecord::mgid) > 0) {
    return *mgid;
  }
  if (text != "broadcast" && text.find_first_of(".:") == std::string::npos) {
    const auto mlid =
        Lid(app::to_number(text, "an MLID", raw(kFirstMulticastLid), raw(kPermissiveLid) - 1));
    std::erase_if(groups, [mlid](const McMemberRecord& group) { return group.mlid != mlid; });
  } else {
    const app::Ip address = app::Ip::parse(text == "broadcast" ? "255.255.255.255" : text, "GROUP");
    if (!address.is_multicast() && to_string(address) != "255.255.255.255") {
      app::fail("{} is no multicast address, as 239.1.2.3 and ff05::1234 are", text);
    }
    const auto partition = partition_for(session, arguments);
    std::erase_if(groups, [&](const McMemberRecord& group) {
      return !carries_address(group.mgid, address) ||
             (partition && as_full_member(group.pkey) != *partition);
    });
  }
  if (groups.empty()) app::fail("there is no group {}; 'sa groups' lists them", text);
  if (std::ranges::count(groups, groups[0].mgid, &McMemberRecord::mgid) != std::ssize(groups)) {
    app::fail("several groups fit {}; give the MGID that 'sa groups' shows", text);
  }
  return groups[0].mgid;
}

Output sa_members(Session& session, const Arguments& arguments) {
  if (!session.keys.sa_key) {
    app::fail(
        "the SA names members only to those who have its key: use 'set sakey KEY'. OpenSM's "
        "default is 1");
  }
  const Gid mgid = find_group(session, arguments);
  Connection connection = session.connect(arguments);
  auto members =
      connection.ask(mad::sa::table(McMemberRecord{.mgid = mgid}, McMemberRecord::kMgid));
  std::map<Guid, mad::NodeRecord> nodes;
  for (const auto& node : connection.ask(mad::sa::table<mad::NodeRecord>()))
    nodes[node.info.port_guid] = node;
  std::ranges::sort(members, {}, &McMemberRecord::port_gid);
  auto rows = Json::array();
  for (const McMemberRecord& member : members) {
    if (member.port_gid == Gid{})
      app::fail("the SA does not trust that SA_Key, and hides the members");
    const auto node = nodes.find(member.port_gid.guid());
    const bool known = node != nodes.end();
    rows.append(Json::object({{"lid", known ? Json{raw(node->second.lid)} : Json{}},
                              {"gid", to_string(member.port_gid)},
                              {"join_state", fabric::name_of(member.join_state)},
                              {"description", known ? Json{node->second.description} : Json{}}}));
  }
  return as_rows(rows);
}

Output sa_node(Session& session, const Arguments& arguments) {
  Connection connection = session.connect(arguments);
  const mad::NodeRecord wanted{.lid = find_node_with_lid(connection, arguments["NODE"]).lid};
  return show_attribute(connection.ask(mad::sa::get(wanted, wanted.kLid)));
}

Output sa_path(Session& session, const Arguments& arguments) {
  using mad::PathRecord;
  const std::string& target = arguments["NODE"];
  const auto partition = partition_for(session, arguments);
  Connection connection = session.connect(arguments);
  const auto gid = parse_gid(target);
  const PathRecord wanted{.dgid = gid.value_or(Gid{}),
                          .sgid = connection.port().gid,
                          .dlid = gid ? Lid{} : find_node_with_lid(connection, target).lid,
                          .num_paths = 1,
                          .pkey = partition.value_or(PKey{})};
  const auto mask = PathRecord::kSgid | PathRecord::kNumPaths |
                    (partition ? PathRecord::kPKey : 0) |
                    (gid ? PathRecord::kDgid : PathRecord::kDlid);
  const auto path = connection.try_ask(mad::sa::get(wanted, mask));
  if (path) return show_attribute(*path);
  if (!partition || path.error().status != mad::kSaNoRecords) app::fail("{}", path.error().message);
  app::fail("there is no path to {} in partition {}: {}; 'show partitions {}' lists the members",
            target, to_string(*partition), path.error().message, to_string(*partition));
}

Output smp_query(Session& session, const Arguments& arguments) {
  const std::string& what = arguments["choice"];
  const std::uint32_t number = arguments.number("NUMBER", 0, 254);
  Connection connection = session.connect(arguments);
  const fabric::Target node = find_node(connection, arguments["NODE"]);
  if (what == "nodeinfo") return show_attribute(connection.ask(node.smp<mad::NodeInfo>()));
  if (what == "nodedesc") return show_attribute(connection.ask(node.smp<mad::NodeDescription>()));
  if (what == "switchinfo") return show_attribute(connection.ask(node.smp<mad::SwitchInfo>()));
  if (what == "sminfo") return show_attribute(connection.ask(node.smp<mad::SmInfo>()));
  if (what == "portinfo") return show_attribute(connection.ask(node.smp<mad::PortInfo>(number)));

  auto keys = Json::array();
  const mad::NodeInfo info = connection.ask(node.smp<mad::NodeInfo>());
  const std::size_t capacity =
      info.node_type == mad::NodeType::kSwitch && number != 0
          ? connection.ask(node.smp<mad::SwitchInfo>()).partition_enforcement_cap
          : info.partition_cap;
  for (std::size_t index = 0; index < std::max<std::size_t>(capacity, 1);) {
    for (const PKey key :
         connection.ask(node.smp<mad::PKeyTable>(number << 16 | index / 32)).keys) {
      if (partition_of(key) != 0) {
        keys.append(Json::object({{"index", index}, {"pkey", to_string(key)}}));
      }
      ++index;
    }
  }
  return as_rows(keys);
}

struct CountedPort {
  mad::Address agent;
  std::uint8_t number;
};

// An M_Key may protect the node, and a virtual function cannot send SMPs.
mad::NodeInfo node_info_at(Connection& connection, Lid lid) {
  if (connection.can_send_smps()) {
    const auto info = connection.try_ask(mad::smp::get<mad::NodeInfo>(lid));
    if (info) return *info;
  }
  return connection.ask(mad::sa::get(mad::NodeRecord{.lid = lid}, mad::NodeRecord::kLid)).info;
}

// Ours by default. Without NUMBER, the port of an adapter that has the LID.
CountedPort find_counted_port(Connection& connection, const Arguments& arguments) {
  const mad::LocalPort local = connection.port();
  const fabric::Target node = arguments.has("NODE")
                                  ? find_node_with_lid(connection, arguments["NODE"])
                                  : fabric::Target{local.lid};
  if (node.lid == Lid{}) app::fail("the port has no LID yet; is a subnet manager running?");
  const bool is_known = node.lid == local.lid || arguments.has("NUMBER");
  mad::NodeInfo info = node.info.value_or(mad::NodeInfo{});
  if (!node.info && !(is_known && connection.can_send_smps()))
    info = node_info_at(connection, node.lid);
  std::uint8_t usual = node.lid == local.lid ? local.number : 1;
  if (info.local_port != 0 && info.node_type != mad::NodeType::kSwitch) usual = info.local_port;
  return {connection.agent_at(node.lid, info.port_guid),
          static_cast<std::uint8_t>(arguments.number("NUMBER", 0, 255, usual))};
}

Output show_counters(Session& session, const Arguments& arguments) {
  Connection connection = session.connect(arguments);
  const auto [agent, number] = find_counted_port(connection, arguments);
  auto counters = Json::object({{"lid", raw(agent.lid)}});
  counters.merge(fields_of(connection.ask(mad::perf::get<mad::PortCounters>(agent, number))).data);
  const auto about = connection.ask(mad::perf::get<mad::ClassPortInfo>(agent));
  if ((about.capability_mask & mad::perf::kHasExtendedCounters) != 0) {
    counters.merge(
        fields_of(connection.ask(mad::perf::get<mad::PortCountersExtended>(agent, number))).data);
  }
  return {counters, app::as_fields(counters)};
}

Output clear_counters(Session& session, const Arguments& arguments) {
  Connection connection = session.connect(arguments);
  const auto [agent, number] = find_counted_port(connection, arguments);
  const auto about = connection.ask(mad::perf::get<mad::ClassPortInfo>(agent));
  for (auto& query : mad::perf::clear(agent, number, about, mad::perf::Counters::kAll)) {
    connection.ask(std::move(query));
  }
  return {Json::object({{"lid", raw(agent.lid)}, {"port", number}}),
          fmt::format("Cleared the counters of LID {}, port {}.\n", raw(agent.lid), number)};
}

}  // namespace

void add_query_commands(Grammar& grammar, Session& session) {
  const auto add = [&](const std::string& syntax, const char* help, auto run) {
    grammar.add({syntax + " [timeout SECONDS] [port PORT] [json]", help,
                 std::bind_front(run, std::ref(session))});
  };
  add("show counters [NODE] [NUMBER]", "a port's hardware counters; by default ours",
      show_counters);
  add("clear counters [NODE] [NUMBER]", "set them to zero", clear_counters);
  add("sa nodes|ports|links|groups|services", "a table of the subnet administrator", sa_list);
  add("sa members GROUP [pkey PKEY]", "the ports in a multicast group", sa_members);
  add("sa node NODE", "one node's record", sa_node);
  add("sa path NODE [pkey PKEY]", "the path from here, in the port's partition", sa_path);
  add("sa info", "what the subnet administrator supports",
      [](Session& it, const Arguments& arguments) {
        return show_attribute(it.connect(arguments).ask(mad::sa::get<mad::ClassPortInfo>()));
      });
  add("smp nodeinfo|nodedesc|switchinfo|sminfo NODE", "ask a node, by LID, GUID, name or route",
      smp_query);
  add("smp portinfo|pkeys NODE [NUMBER]", "the same for its port of that NUMBER", smp_query);
}

}  // namespace ibpmd::shell
