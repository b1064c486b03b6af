#include "shell/session.hpp"

#include "common/program.hpp"
#include "ibpmd/ib/text.hpp"

namespace ibpmd::shell {

std::vector<app::Port*> Session::select(const Arguments& arguments, const std::string& name) {
  if (ports.empty()) {
    app::fail("there is no port; add one before '--', such as --vdev net_ib0,ip=10.0.0.1/24");
  }
  const std::string wanted = arguments.has(name) ? arguments[name] : "all";
  std::vector<app::Port*> chosen;
  Words present;
  for (app::Port& port : ports) {
    if (wanted == "all" || parse_number(wanted) == port.id()) chosen.push_back(&port);
    present.push_back(std::to_string(port.id()));
  }
  if (chosen.empty()) {
    app::fail("there is no port '{}'; use {} or all", wanted, app::join(present, ", "));
  }
  return chosen;
}

std::vector<app::Port*> Session::select_ib(const Arguments& arguments, const std::string& name) {
  std::vector<app::Port*> chosen = select(arguments, name);
  std::erase_if(chosen, [](const app::Port* port) { return !port->ib(); });
  if (chosen.empty()) app::fail("this needs a net_ib port, such as --vdev net_ib0,ip=10.0.0.1/24");
  return chosen;
}

std::optional<rte_pmd_ib_info> Session::first_ib(const Arguments& arguments) {
  const auto is_ib = [](const app::Port& port) { return port.ib().has_value(); };
  if (!arguments.has("port") && std::ranges::none_of(ports, is_ib)) return std::nullopt;
  return select_ib(arguments, "port").front()->ib();
}

fabric::Connection Session::connect(const Arguments& arguments, const fabric::Keys& with) {
  mad::UmadConfig config;
  if (const auto port = first_ib(arguments)) {
    config.device = port->device;
    config.port = port->port_number;
  }
  return {config, with, arguments.duration("timeout")};
}

void Session::require_idle() const {
  if (forwarding) app::fail("forwarding is running; 'stop' it first");
}

Output Session::start_forwarding(unsigned first_bursts) {
  if (forwarding) app::fail("forwarding is already running");
  std::ignore = select({}, "");
  forwarding.emplace(ports, forwarding_config);
  forwarding->send_first(first_bursts);
  forwarding->resume();
  return {.text = fmt::format("{} forwarding started, with {} stream(s)\n", forwarding_config.mode,
                              forwarding->describe_streams().elements().size())};
}

Output Session::stop_forwarding() {
  if (!forwarding) app::fail("forwarding is not running");
  forwarding->pause();
  last_streams = forwarding->describe_streams();
  forwarding.reset();
  return as_rows(last_streams,
                 {"rx_port", "tx_port", "queue", "rx_packets", "tx_packets", "tx_dropped"});
}

void Session::await_links() const {
  const auto settled = [](const app::Port& port) { return !port.started() || port.link_up(); };
  app::wait_until([&] { return std::ranges::all_of(ports, settled); },
                  Clock::now() + std::chrono::seconds{9});
  for (const app::Port& port : ports) {
    if (!settled(port))
      fmt::print(stderr, "Port {}: the link is {}\n", port.id(), port.link_text());
  }
}

rte_ether_addr parse_mac(const std::string& text) {
  rte_ether_addr mac{};
  if (rte_ether_unformat_addr(text.c_str(), &mac) != 0) {
    app::fail("a MAC address is like 02:00:00:00:00:01, not '{}'", app::excerpt(text));
  }
  return mac;
}

void add_action(Grammar& grammar, Session& session, const std::string& syntax, const char* help,
                const std::function<void(Session&, const Arguments&)>& act) {
  grammar.add({syntax, help, [&session, act](const Arguments& arguments) {
                 act(session, arguments);
                 return Output{};
               }});
}

Output as_blocks(const app::Json& objects) {
  Words blocks;
  for (const app::Json& object : objects.elements()) blocks.push_back(app::as_fields(object));
  return {objects, app::join(blocks, "\n")};
}

Output as_rows(const app::Json& objects, const Words& columns) {
  return {objects, app::as_table(objects, columns)};
}

}  // namespace ibpmd::shell
