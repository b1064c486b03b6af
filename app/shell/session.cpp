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

void Session::await_links() const {
  const auto settled = [](const app::Port& port) { return !port.started() || port.link_up(); };
  app::wait_until([&] { return std::ranges::all_of(ports, settled); },
                  Clock::now() + std::chrono::seconds{9});
  for (const app::Port& port : ports) {
    if (!settled(port))
      fmt::print(stderr, "Port {}: the link is {}\n", port.id(), port.link_text());
  }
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
