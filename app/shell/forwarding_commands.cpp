#include <numeric>

#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

// Settings take effect at `start`, so changing one meanwhile would only mislead.
ForwardingConfig& settings_of(Session& session) {
  session.require_idle();
  return session.forwarding_config;
}

void set_tx_segments(Session& session, const Arguments& arguments) {
  constexpr std::size_t kShortestFrame = 64, kMostSegments = 16;
  ForwardingConfig& config = settings_of(session);
  std::vector<std::size_t> segments;
  for (const std::string& size : app::split(arguments["BYTES"], ",")) {
    segments.push_back(app::to_count(size, "BYTES", 1, UINT16_MAX));
  }
  if (std::reduce(segments.begin(), segments.end()) < kShortestFrame ||
      segments.size() > kMostSegments) {
    app::fail("a frame has at least {} bytes, in at most {} segments", kShortestFrame,
              kMostSegments);
  }
  for (app::Port& port : session.ports) {
    app::PortConfig wanted = port.config();
    if (segments.size() > 1 && !std::exchange(wanted.sends_chains, true)) port.reconfigure(wanted);
  }
  if (segments.size() > 1) session.await_links();
  config.tx_segments = segments;
}

void set_verbosity(Session& session, const Arguments& arguments) {
  session.forwarding_config.verbose = arguments.number("LEVEL", 0, 3);
  if (!session.forwarding) return;
  session.forwarding->pause();
  session.forwarding->set_verbose(session.forwarding_config.verbose);
  session.forwarding->resume();
}

void clear_stream_counts(Session& session, const Arguments& /*arguments*/) {
  session.last_streams = app::Json::array();
  if (!session.forwarding) return;
  session.forwarding->pause();
  session.forwarding->clear_counts();
  session.forwarding->resume();
}

Output show_stream_counts(Session& session, const Arguments& arguments) {
  const app::Json streams =
      session.forwarding ? session.forwarding->describe_streams() : session.last_streams;
  auto rows = app::Json::array();
  for (const app::Port* port : session.select(arguments, "PORT")) {
    for (const app::Json& stream : streams.elements()) {
      if (stream["rx_port"].number() == port->id()) rows.append(stream);
    }
  }
  return as_rows(rows);
}

Output show_forwarding_config(Session& session, const Arguments& /*arguments*/) {
  const ForwardingConfig& config = session.forwarding_config;
  auto segments = app::Json::array(), peers = app::Json::object();
  for (const std::size_t size : config.tx_segments) segments.append(size);
  for (const auto& [port, mac] : config.peers) peers.set(std::to_string(port), app::to_string(mac));
  auto object = app::Json::object({{"mode", config.mode},
                                   {"running", session.forwarding.has_value()},
                                   {"retry", config.retry},
                                   {"burst", config.burst},
                                   {"cores", config.cores == 0 ? app::Json{"all"} : config.cores},
                                   {"verbose", config.verbose},
                                   {"txpkts", segments},
                                   {"txip", to_string(config.tx_destination)},
                                   {"eth_peers", peers}});
  std::string text = app::as_fields(object);
  app::Json streams = app::Json::array();
  if (session.forwarding) {
    streams = session.forwarding->describe_streams();
  } else if (std::ranges::any_of(session.ports, &app::Port::started)) {
    ForwardingConfig shape = config;
    shape.tx_segments = ForwardingConfig{}.tx_segments;  // Only `start` refuses a frame's size.
    streams = Forwarding{session.ports, shape}.describe_streams();
  }
  object.set("streams", streams);
  return {object, text + app::as_table(streams, {"rx_port", "tx_port", "queue", "lcore"})};
}

}  // namespace

void add_forwarding_commands(Grammar& grammar, Session& session) {
  const auto add = [&](const char* syntax, const char* help, auto run) {
    grammar.add({syntax, help, std::bind_front(run, std::ref(session))});
  };
  add_action(grammar, session, fmt::format("set fwd {} [retry]", ForwardingConfig::kModes),
             "the forwarding mode (default io)", [](Session& it, const Arguments& arguments) {
               settings_of(it).set_mode(arguments["choice"]);
               it.forwarding_config.retry = arguments.has("retry");
             });
  add_action(grammar, session, "set burst N", "packets for each call (default 32)",
             [](Session& it, const Arguments& arguments) {
               settings_of(it).burst = arguments.number("N", 1, ForwardingConfig::kLargestBurst);
             });
  add_action(grammar, session, "set nbcore N", "lcores that forward (default all workers)",
             [](Session& it, const Arguments& arguments) {
               settings_of(it).set_cores(arguments.number("N", 1, RTE_MAX_LCORE));
             });
  add_action(grammar, session, "set txpkts BYTES",
             "txonly's frame (default 64), or segments, as 64,64", set_tx_segments);
  add_action(grammar, session, "set txip ADDRESS", "where txonly sends (default 198.18.0.2)",
             [](Session& it, const Arguments& arguments) {
               settings_of(it).tx_destination = app::Ip::parse(arguments["ADDRESS"], "ADDRESS");
             });
  add_action(grammar, session, "set eth-peer PORT MAC", "the MAC that mac and txonly send to",
             [](Session& it, const Arguments& arguments) {
               const rte_ether_addr mac = parse_mac(arguments["MAC"]);
               for (const app::Port* port : it.select(arguments, "PORT")) {
                 settings_of(it).peers[port->id()] = mac;
               }
             });
  add_action(grammar, session, "set verbose LEVEL", "show packets: 1 received, 2 sent, 3 both",
             set_verbosity);
  add("start", "start forwarding",
      [](Session& it, const Arguments&) { return it.start_forwarding(); });
  add("start tx_first [N]", "the same, after sending 1 or N bursts",
      [](Session& it, const Arguments& arguments) {
        return it.start_forwarding(arguments.number("N", 1, UINT16_MAX, 1));
      });
  add("stop", "stop forwarding, and show its counts",
      [](Session& it, const Arguments&) { return it.stop_forwarding(); });
  add("show fwd stats [PORT] [json]", "each stream's counts, and its lcore", show_stream_counts);
  add_action(grammar, session, "clear fwd stats [all]", "set those counts to zero",
             clear_stream_counts);
  add("show config fwd [json]", "the settings above, and the streams", show_forwarding_config);
}

}  // namespace ibpmd::shell
