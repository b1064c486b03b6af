// Ports of any driver: their state, their counters and their rates.
#include <rte_dev.h>
#include <unistd.h>

#include "common/program.hpp"
#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

using app::Json;

rte_eth_stats stats_of(const app::Port& port) {
  rte_eth_stats stats{};
  app::check(rte_eth_stats_get(port.id(), &stats), "read the statistics");
  return stats;
}

Json describe_stats(const app::Port& port) {
  const rte_eth_stats stats = stats_of(port);
  return Json::object({{"port", port.id()},
                       {"rx_packets", stats.ipackets},
                       {"rx_bytes", stats.ibytes},
                       {"rx_missed", stats.imissed},
                       {"rx_errors", stats.ierrors},
                       {"rx_nombuf", stats.rx_nombuf},
                       {"tx_packets", stats.opackets},
                       {"tx_bytes", stats.obytes},
                       {"tx_errors", stats.oerrors}});
}

Json describe_xstats(const app::Port& port, bool nonzero_only) {
  auto counters = Json::object();
  for (const auto& [name, value] : port.xstats()) {
    if (value != 0 || !nonzero_only) counters.set(name, value);
  }
  return Json::object({{"port", port.id()}, {"xstats", counters}});
}

Output show_port(Session& session, const Arguments& arguments) {
  const std::string& what = arguments["choice"];
  auto objects = Json::array();
  for (const app::Port* port : session.select(arguments, "PORT")) {
    objects.append(what == "stats" ? describe_stats(*port) : port->describe());
  }
  if (what != "summary") return as_blocks(objects);
  return as_rows(objects, {"port", "name", "driver", "mac", "addresses", "link_gbps", "link"});
}

Output control_port(Session& session, const Arguments& arguments) {
  const std::string& action = arguments["choice"];
  const auto ports = session.select(arguments, "PORT");
  session.require_idle();
  for (app::Port* port : ports) {
    if (action == "start") {
      port->start();
    } else if (action == "stop") {
      port->stop();
    } else if (action == "reset") {
      port->reset();
    } else {
      session.multicast_macs.erase(port->id());
      session.ports.remove_if([port](const app::Port& each) { return &each == port; });
    }
  }
  if (action == "start") session.await_links();
  return {.text = action == "reset" ? "Reset and stopped; 'port start' starts it again.\n" : ""};
}

Output attach_port(Session& session, const Arguments& arguments) {
  session.require_idle();
  const std::string& device = arguments["DEVICE"];
  if (const int result = rte_dev_probe(device.c_str()); result < 0) {
    app::fail("{} could not be probed: {}", device,
              result == -EEXIST ? "it is attached already" : "see the message above");
  }
  Output output;
  std::uint16_t id = 0;
  RTE_ETH_FOREACH_DEV(id) {
    if (std::ranges::count(session.ports, id, &app::Port::id) > 0) continue;
    session.ports.emplace_back(id, session.port_config);
    output.text += fmt::format("Port {} is attached and started.\n", id);
  }
  session.ports.sort(
      [](const app::Port& one, const app::Port& other) { return one.id() < other.id(); });
  session.await_links();
  return output;
}

Json describe_rates(const app::Port& port, const rte_eth_stats& before, const rte_eth_stats& after,
                    double seconds) {
  // Another program can clear the counters meanwhile.
  const auto rate = [&](std::uint64_t rte_eth_stats::*counter) {
    return (after.*counter - std::min(after.*counter, before.*counter)) / seconds;
  };
  return Json::object({{"port", port.id()},
                       {"rx_pps", rate(&rte_eth_stats::ipackets)},
                       {"rx_gbps", rate(&rte_eth_stats::ibytes) * 8e-9},
                       {"rx_missed_pps", rate(&rte_eth_stats::imissed)},
                       {"tx_pps", rate(&rte_eth_stats::opackets)},
                       {"tx_gbps", rate(&rte_eth_stats::obytes) * 8e-9},
                       {"tx_errors_pps", rate(&rte_eth_stats::oerrors)},
                       {"link", port.link_up() ? "up" : "down"}});
}

// Each port's rates since the last sample.
class RateMeter {
 public:
  explicit RateMeter(const std::vector<app::Port*>& ports) {
    for (const app::Port* port : ports) before_.emplace_back(port, stats_of(*port));
  }

  [[nodiscard]] Instant last_sample() const { return then_; }

  Json sample(bool with_counts) {
    const double seconds = app::in_seconds(Clock::now() - then_);
    then_ = Clock::now();
    auto rows = Json::array();
    for (auto& [port, before] : before_) {
      const rte_eth_stats now = stats_of(*port);
      Json row = describe_rates(*port, std::exchange(before, now), now, seconds);
      if (with_counts)
        row.merge(Json::object({{"rx_packets", now.ipackets}, {"tx_packets", now.opackets}}));
      rows.append(row);
    }
    return rows;
  }

 private:
  std::vector<std::pair<const app::Port*, rte_eth_stats>> before_;
  Instant then_ = Clock::now();
};

// On a terminal each table replaces the last.
Output show_rates(Session& session, const Arguments& arguments) {
  const auto ports = session.select(arguments, "PORT");
  const Duration interval = arguments.duration("interval", std::chrono::seconds{1});
  const bool live = isatty(STDOUT_FILENO) != 0;
  const std::uint64_t count = arguments.number("count", 1, UINT32_MAX, live ? UINT64_MAX : 1);
  RateMeter meter{ports};
  for (std::uint64_t round = 0; round < count && app::sleep_until(meter.last_sample() + interval);
       ++round) {
    const Json rows = meter.sample(false);
    if (arguments.has("json")) {
      fmt::print("{}\n", rows.dump());
      continue;
    }
    if (live && round > 0) fmt::print("\x1b[{}F\x1b[J", ports.size() + 1);
    fmt::print("{}", app::as_table(rows));
  }
  return {};
}

}  // namespace

void report_statistics(Session& session, Duration period, Instant until) {
  RateMeter meter{session.select({}, "")};
  while (meter.last_sample() + period <= until && app::sleep_until(meter.last_sample() + period)) {
    fmt::print("{}", app::as_table(meter.sample(true)));
  }
}

void add_port_commands(Grammar& grammar, Session& session) {
  grammar.add({"show port info|summary|stats [PORT] [json]", "a port's settings, or its counters",
               std::bind_front(show_port, std::ref(session))});
  grammar.add({"show port xstats [PORT] [nonzero] [json]",
               "all counters, with each cause of a drop", [&session](const Arguments& arguments) {
                 auto objects = Json::array();
                 for (const app::Port* port : session.select(arguments, "PORT")) {
                   objects.append(describe_xstats(
                       *port, arguments.has("nonzero") || session.hide_zero_xstats));
                 }
                 return as_blocks(objects);
               }});
  grammar.add({"set xstats-hide-zero on|off", "as if 'nonzero' were always given",
               [&session](const Arguments& arguments) {
                 session.hide_zero_xstats = arguments["choice"] == "on";
                 return Output{};
               }});
  grammar.add({"clear port stats|xstats [PORT]", "set the counters to zero",
               [&session](const Arguments& arguments) {
                 const bool all = arguments["choice"] == "xstats";
                 for (const app::Port* port : session.select(arguments, "PORT")) {
                   app::check((all ? rte_eth_xstats_reset : rte_eth_stats_reset)(port->id()),
                              "clear the counters");
                 }
                 return Output{};
               }});
  grammar.add({"show rates [PORT] [count N] [interval SECONDS] [json]",
               "a live view of the rates, until Ctrl-C",
               std::bind_front(show_rates, std::ref(session))});
  grammar.add({"port start|stop|reset|close PORT", "PORT is a number, or all",
               std::bind_front(control_port, std::ref(session))});
  grammar.add({"port attach DEVICE", "add a port, as --vdev does",
               std::bind_front(attach_port, std::ref(session))});
}

}  // namespace ibpmd::shell
