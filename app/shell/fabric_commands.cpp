// Commands for the subnet as a whole: its map, its faults, its partitions and its routes.
#include "common/program.hpp"
#include "ibpmd/ib/text.hpp"
#include "shell/echo.hpp"
#include "shell/fabric/discovery.hpp"
#include "shell/fabric/names.hpp"
#include "shell/fabric/trace.hpp"
#include "shell/fabric/views.hpp"
#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

fabric::Expectations expectations_of(const Arguments& arguments) {
  fabric::Expectations expected{
      .limits = fabric::ErrorLimits(arguments.number("limit", 0, UINT32_MAX)),
      .every_port_linked = arguments.has("unused")};
  if (arguments.has("limits")) {
    expected.limits.read(app::load_text(arguments["limits"]), arguments["limits"]);
  }
  if (arguments.has("rate")) expected.rate = fabric::LinkRate::parse(arguments["rate"]);
  if (arguments.has("pkey")) expected.partition = app::to_pkey(arguments["pkey"], "pkey");
  return expected;
}

Output survey_fabric(bool is_check, Session& session, const Arguments& arguments) {
  if (arguments.has("dot") && arguments.has("json")) app::fail("give 'dot' or 'json', not both");
  const fabric::Expectations expected = expectations_of(arguments);
  const auto interval = arguments.duration("interval");
  const Instant start = Clock::now();
  fabric::Connection connection = session.connect(arguments);
  fabric::Map map = fabric::discover(connection);
  fabric::read_counters(connection, map, expected.limits, interval);
  const fabric::Findings findings = fabric::find_faults(map, expected);
  Output output =
      is_check ? fabric::list_findings(map, findings) : fabric::list_links(map, findings);
  if (is_check) output.data.set("seconds", app::in_seconds(Clock::now() - start));
  if (arguments.has("dot")) output.text = fabric::draw(map, findings);
  return output;
}

Output clear_fabric_errors(Session& session, const Arguments& arguments) {
  fabric::Connection connection = session.connect(arguments);
  if (!connection.port().active)
    app::fail("counters are reached by LID, and this port is not active");
  fabric::Map map = fabric::discover(connection);
  const std::size_t cleared = fabric::clear_errors(connection, map);
  Output output{
      app::Json::object({{"ports", cleared}}),
      fmt::format("Cleared the error counters of {} port(s).\n{}", cleared, fabric::notes_of(map))};
  auto missed = app::Json::array();
  for (const fabric::Finding& finding : fabric::find_faults(map, {})) {
    if (finding.kind != "node_silent" && finding.kind != "node_refuses" &&
        finding.kind != "counters_unreached") {
      continue;
    }
    missed.append(finding.describe());
    output.text += "Not cleared: " + finding.sentence() + "\n";
    output.failure = "some counters were not cleared";
  }
  output.data.set("not_cleared", missed);
  return output;
}

Output show_partitions(Session& session, const Arguments& arguments) {
  const auto partition =
      arguments.has("PKEY") ? std::optional{app::to_pkey(arguments["PKEY"], "PKEY")} : std::nullopt;
  fabric::Connection connection = session.connect(arguments);
  const fabric::Map map = fabric::discover(connection);
  return partition ? fabric::list_members(map, *partition) : fabric::list_partitions(map);
}

// An echo request makes the driver resolve the address.
Lid lid_of_neighbour(Session& session, const Arguments& arguments, const app::Ip& address,
                     Duration patience) {
  const app::Port& port = *session.select_ib(arguments, "port").front();
  const auto source = port.source_for(address);
  if (!source) {
    app::fail("port {} has no IPv{} address to resolve that from; use 'address add', or ip=",
              port.id(), address.version);
  }
  if (address == *source) return Lid{port.ib().value().lid};
  Lid lid{};
  const auto is_resolved = [&] {
    for (const auto& neighbour : app::list_of(rte_pmd_ib_get_neighbours, port.id())) {
      if (neighbour.resolved != 0 && app::to_ip(neighbour.ip) == address) lid = Lid{neighbour.lid};
    }
    return lid != Lid{};
  };
  if (is_resolved()) return lid;
  port.require_link(patience);
  if (session.forwarding) session.forwarding->pause();
  port.send_copy(
      0, make_echo_request({port.mac(), app::default_mac_for(address), *source, address}, {}, 0));
  if (session.forwarding) session.forwarding->resume();
  if (!app::wait_until(is_resolved, Clock::now() + patience)) {
    app::fail("{0} is no neighbour of port {1}; 'ping {0}' says why", to_string(address),
              port.id());
  }
  return lid;
}

// A GID looks like an IPv6 address, but has the subnet's prefix.
Lid lid_to_trace(Session& session, const Arguments& arguments, fabric::Connection& connection,
                 const std::string& text) {
  in_addr ipv4{};
  const auto gid = parse_gid(text);
  if (gid ? gid->prefix() != connection.port().gid.prefix()
          : inet_pton(AF_INET, text.c_str(), &ipv4) == 1) {
    return lid_of_neighbour(session, arguments, app::Ip::parse(text, "an address"),
                            connection.query_timeout());
  }
  return fabric::find_node_with_lid(connection, text).lid;
}

Output trace_route(Session& session, const Arguments& arguments) {
  fabric::Connection connection = session.connect(arguments);
  std::optional<Lid> source;
  if (arguments.has("from"))
    source = lid_to_trace(session, arguments, connection, arguments["from"]);
  return fabric::trace(connection, source,
                       lid_to_trace(session, arguments, connection, arguments["DESTINATION"]));
}

}  // namespace

void add_fabric_commands(Grammar& grammar, Session& session) {
  const auto add = [&](const std::string& syntax, const char* help, auto run) {
    grammar.add({syntax + " [timeout SECONDS] [port PORT] [json]", help,
                 std::bind_front(run, std::ref(session))});
  };
  add("check fabric [limit N] [limits FILE] [interval SECONDS] [rate RATE] [pkey PKEY] [unused] "
      "[dot]",
      "bad links, errors and dead nodes; fails if it finds any",
      std::bind_front(survey_fabric, true));
  add("show fabric [dot]", "a map of the switches, adapters and links",
      std::bind_front(survey_fabric, false));
  add("trace DESTINATION [from NODE]", "the route to a node or IP address, hop by hop",
      trace_route);
  add("show partitions [PKEY]", "the partitions, or the members of one", show_partitions);
  add("clear fabric errors", "set every port's error counters to zero", clear_fabric_errors);
  add_action(grammar, session, "set mkey|sakey KEY", "the M_Key for SMPs, or the SA_Key",
             [](Session& it, const Arguments& arguments) {
               (arguments["choice"] == "mkey" ? it.keys.m_key : it.keys.sa_key) =
                   app::to_key(arguments["KEY"], "KEY");
             });
}

}  // namespace ibpmd::shell
