#include "shell/fabric/trace.hpp"

#include <algorithm>

#include "shell/fabric/map.hpp"

namespace ibpmd::shell::fabric {
namespace {

// Asks by directed routes, so that a table which is wrong does not hide itself.
class Tracer {
 public:
  explicit Tracer(Connection& connection) : connection_{connection} {}

  // The ports that the packet arrives by, after the one that it starts from.
  std::vector<Port*> arrivals;

  void start_here() { arrivals = std::vector{&visit({})}; }
  void start_at_last() { arrivals = std::vector{&arrivals.back()->end_port()}; }

  void follow(Lid destination) {
    while (!owns(arrivals.back()->end_port(), destination)) {
      Port& end = arrivals.back()->end_port();
      if (!end.node->is_switch() && arrivals.size() > 1) {
        app::fail("the way to LID {} ends at {}", raw(destination), node_name(end));
      }
      cross(end.node->is_switch() ? look_up(end, destination) : end);
      const Guid reached = arrivals.back()->end_port().guid;
      if (std::ranges::count(arrivals, reached, [](Port* port) { return port->end_port().guid; }) >
          1) {
        app::fail("the tables send LID {} round in a loop, back to {}", raw(destination),
                  node_name(*arrivals.back()));
      }
    }
  }

 private:
  static bool owns(const Port& end, Lid lid) {
    return end.lid != Lid{} && raw(lid) >> end.info->lmc == raw(end.lid) >> end.info->lmc;
  }

  template <class Attribute>
  Attribute ask(const Port& end, std::uint32_t modifier = 0) {
    return connection_.ask(mad::smp::get<Attribute>(end.route, modifier));
  }

  Port& visit(const mad::smp::Route& route) {
    const auto info = connection_.ask(mad::smp::get<mad::NodeInfo>(route));
    if (info.local_port > info.num_ports) app::fail("a node claims a port that it does not have");
    Port& arrival = nodes_.emplace_back(info).ports[info.local_port];
    Port& end = arrival.end_port();
    end.route = route;
    end.guid = info.port_guid;
    end.info = ask<mad::PortInfo>(end, end.number);
    end.lid = end.info->lid;
    end.node->description = ask<mad::NodeDescription>(end).text;
    return arrival;
  }

  Port& look_up(Port& end, Lid destination) {
    constexpr unsigned kLidsInBlock = mad::LinearForwardingTable{}.ports.size();
    const unsigned lid = raw(destination);
    const unsigned number =
        lid > ask<mad::SwitchInfo>(end).linear_fdb_top
            ? 0
            : ask<mad::LinearForwardingTable>(end, lid / kLidsInBlock).ports[lid % kLidsInBlock];
    if (number == 0 || number >= end.node->ports.size()) {
      app::fail("{}, has no entry for LID {}", node_name(end), lid);
    }
    Port& out = end.node->ports[number];
    out.info = ask<mad::PortInfo>(end, number);
    return out;
  }

  void cross(Port& out) {
    if (out.info->state != mad::PortState::kActive) {
      app::fail("the way leaves by {}, whose link is {}{}", port_name(out),
                out.is_down() ? "" : "in state ", name_of(out.info->state));
    }
    // No route leads through an adapter, but the way back from one is the way that we came.
    mad::smp::Route route = out.end_port().route;
    Port* arrival = out.peer;
    if (arrival == nullptr) {
      route.push_back(out.number);
      try {
        arrival = &visit(route);
      } catch (const std::runtime_error& error) {
        app::fail("at the far end of {}: {}", port_name(out), error.what());
      }
      out.peer = arrival;
      arrival->peer = &out;
    }
    arrivals.push_back(arrival);
  }

  Connection& connection_;
  std::deque<Node> nodes_;
};

}  // namespace

Output trace(Connection& connection, std::optional<Lid> source, Lid destination) {
  if (!connection.can_send_smps()) {
    app::fail(
        "trace reads the switches' tables with SMPs, which a virtual function cannot send; try 'sa "
        "path'");
  }
  Tracer tracer{connection};
  tracer.start_here();
  if (source) {
    tracer.follow(*source);
    tracer.start_at_last();
  }
  Output output{app::Json::array()};
  try {
    tracer.follow(destination);
  } catch (const std::runtime_error& error) {
    output.failure = error.what();
  }
  for (const Port* arrival : tracer.arrivals) {
    app::Json hop = describe_port(*arrival);
    if (arrival == tracer.arrivals.front()) {
      output.text += node_name(*arrival) + "\n";
    } else {
      const Port& out = *arrival->peer;
      const LinkRate rate = out.rate().value_or(LinkRate{});
      const unsigned mtu = bytes_in(out.info->neighbor_mtu);
      hop.merge(app::Json::object({{"from_port", out.number},
                                   {"width", fmt::format("{}x", rate.lanes)},
                                   {"speed", name_of(rate.speed)},
                                   {"mtu", mtu}}));
      output.text += fmt::format("  [{:2}] {:6} MTU {:4} -> [{:2}] {}\n", out.number, name_of(rate),
                                 mtu, arrival->number, node_name(*arrival));
    }
    output.data.append(hop);
  }
  return output;
}

}  // namespace ibpmd::shell::fabric
