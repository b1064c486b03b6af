#include "shell/session.hpp"

namespace ibpmd::shell {
namespace {

// Settings take effect at `start`, so changing one meanwhile would only mislead.
ForwardingConfig& settings_of(Session& session) {
  if (session.forwarding) app::fail("forwarding is running; 'stop' it first");
  return session.forwarding_config;
}

Output start_forwarding(Session& session, const Arguments& /*arguments*/) {
  if (session.forwarding) app::fail("forwarding is already running");
  std::ignore = session.select({}, "");
  session.forwarding.emplace(session.ports, session.forwarding_config).resume();
  return {.text = fmt::format("{} forwarding started, with {} stream(s)\n",
                              session.forwarding_config.mode,
                              session.forwarding->describe_streams().elements().size())};
}

Output stop_forwarding(Session& session, const Arguments& /*arguments*/) {
  if (!session.forwarding) app::fail("forwarding is not running");
  session.forwarding->pause();
  session.last_streams = session.forwarding->describe_streams();
  session.forwarding.reset();
  return as_rows(session.last_streams,
                 {"rx_port", "tx_port", "queue", "rx_packets", "tx_packets", "tx_dropped"});
}

}  // namespace

void add_forwarding_commands(Grammar& grammar, Session& session) {
  grammar.add({"set fwd io|macswap|rxonly|txonly|icmpecho", "the forwarding mode (default io)",
               [&session](const Arguments& arguments) {
                 settings_of(session).mode = arguments["choice"];
                 return Output{};
               }});
  grammar.add({"set txpkts BYTES", "the size of txonly's frames (default 64)",
               [&session](const Arguments& arguments) {
                 settings_of(session).tx_frame_size = arguments.number("BYTES", 64, UINT16_MAX);
                 return Output{};
               }});
  grammar.add({"set txip ADDRESS", "where txonly sends (default 198.18.0.2)",
               [&session](const Arguments& arguments) {
                 settings_of(session).tx_destination =
                     app::Ip::parse(arguments["ADDRESS"], "ADDRESS");
                 return Output{};
               }});
  grammar.add({"start", "start forwarding", std::bind_front(start_forwarding, std::ref(session))});
  grammar.add({"stop", "stop forwarding, and show its counts",
               std::bind_front(stop_forwarding, std::ref(session))});
  grammar.add({"show fwd stats [PORT] [json]", "each stream's counts, and its lcore",
               [&session](const Arguments& arguments) {
                 const app::Json streams = session.forwarding
                                               ? session.forwarding->describe_streams()
                                               : session.last_streams;
                 auto rows = app::Json::array();
                 for (const app::Port* port : session.select(arguments, "PORT")) {
                   for (const app::Json& stream : streams.elements()) {
                     if (stream["rx_port"].number() == port->id()) rows.append(stream);
                   }
                 }
                 return as_rows(rows);
               }});
}

}  // namespace ibpmd::shell
