#include "ibpmd/sim/daemon/link_faults.hpp"

#include "ibpmd/sim/fabric/pma.hpp"

namespace ibpmd::sim {
namespace {

// From "every MS" at `first`. Zero if the arguments end before it.
Duration parse_period(const Words& arguments, size_t first) {
  if (arguments.size() == first) return {};
  if (arguments.size() != first + 2 || arguments[first] != "every")
    fail("to repeat a fault, end it with 'every MS', such as 'every 500'");
  return std::chrono::milliseconds(parse_count("every", arguments[first + 1], 1, 3'600'000));
}

// "1x", "FDR" or "1xFDR". What the text leaves out stays as the cable has it.
LinkRate parse_degraded_rate(const std::string& text, const Port& port) {
  const LinkRate cable = port.cable_rate;
  const bool width_only = text.ends_with('x') || text.ends_with('X');
  const bool speed_only = !text.empty() && !std::isdigit(static_cast<unsigned char>(text[0]));
  const auto rate =
      LinkRate::parse(fmt::format("{}{}{}", speed_only ? fmt::format("{}x", cable.lanes) : "", text,
                                  width_only ? cable.speed->name : ""));
  if (!rate)
    fail("degrade takes a width, a speed or both, such as 1x, FDR or 1xFDR, not '{}'",
         cli::excerpt(text));
  if (rate->lanes > cable.lanes || rate->speed > cable.speed)
    fail("the link at port {} of \"{}\" is {}x{}, so it cannot degrade to {}", port.number,
         port.node.name, cable.lanes, cable.speed->name, text);
  return *rate;
}

}  // namespace

bool LinkFaults::is_kind(const std::string& kind) {
  return kind == "link-down" || kind == "link-up" || kind == "degrade" || kind == "flap" ||
         kind == "errors";
}

Port* LinkFaults::find_switch_port(const std::string& target) {
  const size_t slash = target.rfind('/');
  if (slash == std::string::npos) return nullptr;
  const std::string name = target.substr(0, slash);
  const auto is_named = [&name](const Host& host) {
    return host.is_switch() && (host.name == name || host.devices[0].node.name == name);
  };
  if (std::ranges::none_of(subnet_.hosts(), is_named)) return nullptr;
  Node& node = subnet_.find_host(name).devices[0].node;
  return node.port(
      cli::to_count(target.substr(slash + 1), "the port of " + name, 1, node.port_count));
}

// A switch stands for all of its cables, and "all" for those of the adapters.
std::vector<Port*> LinkFaults::find_ends(const std::string& target, bool is_clear) {
  if (Port* port = find_switch_port(target)) {
    if (!port->peer && !is_clear) fail("{} has no cable", target);
    return {port};
  }
  std::vector<Port*> ends;
  for (HostPort* end : subnet_.find_ports(target)) {
    if (!end->port.node.is_switch()) {
      ends.push_back(&end->port);
    } else if (target != "all" || is_clear) {
      for (Port& port : end->port.node.ports)
        if (port.peer) ends.push_back(&port);
    }
  }
  if (ends.empty() && !is_clear) fail("{} has no link", target);
  return ends;
}

void LinkFaults::inject(const std::string& target, const std::string& kind,
                        const Words& arguments) {
  const std::vector<Port*> ends = find_ends(target, kind == "clear");
  if (kind == "degrade")  // So that a refusal leaves every link as it was.
    for (const Port* port : ends) parse_degraded_rate(arguments[0], *port);

  for (Port* port : ends) {
    const auto now_and_every = [&](Duration period, const std::function<void()>& action) {
      action();
      if (period != Duration{})
        repeat(repeating_.emplace(port, subnet_.loop().scheduler())->second, period, action);
    };
    if (kind == "link-down" || kind == "link-up") {
      set_plugged(*port, kind == "link-up");
    } else if (kind == "degrade") {
      degrade(*port, parse_degraded_rate(arguments[0], *port));
    } else if (kind == "flap") {
      now_and_every(parse_period(arguments, 0), [this, port] { subnet_.fabric().retrain(*port); });
    } else if (kind == "errors") {
      const Counter counter = error_counter_named(arguments[0]);
      const uint64_t count = parse_count("the number of errors", arguments[1], 1, UINT32_MAX);
      now_and_every(parse_period(arguments, 2),
                    [port, counter, count] { port->counters[counter] += count; });
    } else {
      repeating_.erase(port);
      repeating_.erase(port->peer);
      if (port->degraded_rate) degrade(*port, std::nullopt);
    }
  }
}

void LinkFaults::set_plugged(Port& port, bool plugged) {
  Port& far = port.peer ? *port.peer : port;
  const bool was_plugged = !port.unplugged && !far.unplugged;
  port.unplugged = far.unplugged = !plugged;
  if (plugged != was_plugged) subnet_.fabric().retrain(port);
}

// A link changes its rate only by training again, which takes it down first.
void LinkFaults::degrade(Port& port, std::optional<LinkRate> rate) {
  if (!port.peer) return;
  port.degraded_rate = port.peer->degraded_rate = rate;
  subnet_.fabric().retrain(port);
}

void LinkFaults::repeat(Timer& timer, Duration period, const std::function<void()>& action) {
  timer.start(period, [this, &timer, period, action] {
    action();
    repeat(timer, period, action);
  });
}

}  // namespace ibpmd::sim
