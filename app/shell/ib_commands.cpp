// What net_ib knows: its state, neighbours, groups and addresses.
#include "ibpmd/ib/text.hpp"
#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

Output show_ib(Session& session, const Arguments& arguments) {
  auto objects = app::Json::array();
  for (const app::Port* port : session.select_ib(arguments, "PORT")) {
    objects.append(port->describe_ib());
  }
  return as_blocks(objects);
}

app::Json describe_entry(const rte_pmd_ib_neighbour& neighbour) {
  return app::Json::object({{"address", to_string(app::to_ip(neighbour.ip))},
                            {"resolved", neighbour.resolved != 0},
                            {"mac", app::to_string(neighbour.mac)},
                            {"lid", neighbour.lid},
                            {"qpn", fmt::format("{:#08x}", neighbour.qpn)},
                            {"gid", to_string(load<Gid>(neighbour.gid))},
                            {"mtu", neighbour.mtu}});
}

app::Json describe_entry(const rte_pmd_ib_group& group) {
  return app::Json::object({{"mgid", to_string(load<Gid>(group.mgid))},
                            {"mlid", fmt::format("{:#06x}", group.mlid)},
                            {"joined", group.joined != 0},
                            {"send_only", group.send_only != 0}});
}

app::Json describe_entry(const rte_pmd_ib_address& address) {
  return app::Json::object({{"address", to_string(app::to_ip(address.ip))},
                            {"mac", app::to_string(address.mac)},
                            {"answered_by", address.configured != 0 ? "driver" : "application"}});
}

template <auto GetList>
Output show_list(Session& session, const Arguments& arguments) {
  auto rows = app::Json::array();
  for (const app::Port* port : session.select_ib(arguments, "PORT")) {
    for (const auto& entry : app::list_of(GetList, port->id())) {
      auto row = app::Json::object({{"port", port->id()}});
      row.merge(describe_entry(entry));
      rows.append(row);
    }
  }
  return as_rows(rows);
}

Output change_membership(Session& session, const Arguments& arguments) {
  const std::string& group = arguments["GROUP"];
  const bool joining = arguments["choice"] == "join";
  if (!app::Ip::parse(group, "GROUP").is_multicast()) {
    app::fail("{} is no multicast address, as 239.1.2.3 and ff05::1234 are", group);
  }
  for (const app::Port* port : session.select_ib(arguments, "port")) {
    const int result =
        (joining ? rte_pmd_ib_join_group : rte_pmd_ib_leave_group)(port->id(), group.c_str());
    if (result == -ENOENT) app::fail("port {} has not joined {}", port->id(), group);
    app::check(result, arguments["choice"] + " " + group);
  }
  return {};
}

Output change_address(Session& session, const Arguments& arguments) {
  const std::string& address = arguments["ADDRESS/LENGTH"];
  const auto ports = session.select_ib(arguments, "port");
  if (ports.size() > 1) app::fail("an address is for one port; add 'port {}'", ports[0]->id());
  const auto change =
      arguments["choice"] == "add" ? rte_pmd_ib_add_address : rte_pmd_ib_remove_address;
  const int result = change(ports[0]->id(), address.c_str());
  if (result == -EINVAL) app::fail("'{}' is no host's address, as 10.0.0.1/24 is", address);
  if (result == -ENOENT) app::fail("port {} does not have {}", ports[0]->id(), address);
  app::check(result, "change the addresses");
  if (session.forwarding) {  // So that icmpecho follows.
    session.forwarding->pause();
    session.forwarding->resume();
  }
  return {};
}

}  // namespace

void add_ib_commands(Grammar& grammar, Session& session) {
  const auto add = [&](const char* syntax, const char* help, auto run) {
    grammar.add({syntax, help, std::bind_front(run, std::ref(session))});
  };
  add("show ib [PORT] [json]", "LID, GID, QPN, P_Key, SM, HCA path and recovery", show_ib);
  add("show neighbours [PORT] [json]", "IP neighbours, and the paths to them",
      show_list<rte_pmd_ib_get_neighbours>);
  grammar.spell("neighbors", "neighbours");
  add("show groups [PORT] [json]", "the port's multicast groups", show_list<rte_pmd_ib_get_groups>);
  add("show addresses [PORT] [json]", "the port's IP addresses",
      show_list<rte_pmd_ib_get_addresses>);
  add("join|leave GROUP [port PORT]", "an IPv4 or IPv6 multicast group", change_membership);
  add("address add|del ADDRESS/LENGTH [port PORT]",
      "an address to answer for, as ip=", change_address);
}

}  // namespace ibpmd::shell
