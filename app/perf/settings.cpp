#include "perf/settings.hpp"

#include <algorithm>

#include "perf/probe.hpp"

namespace ibpmd::perf {
namespace {

constexpr std::string_view kCommands = "send recv reflect latency rfc2544 selftest";

// Options, and the commands that take them.
struct OptionGroup {
  std::string_view commands;
  app::Options options;
};

std::vector<OptionGroup> option_groups(Settings& s) {
  using Text = const std::string&;
  app::Options port_options = s.port_config.options();
  port_options.push_back({"port", "ID", "the ethdev port (default 0)", [&s](Text text) {
                            s.port = app::to_number(text, "--port", 0, RTE_MAX_ETHPORTS - 1);
                          }});
  return {
      {kCommands,
       {{"time", "SECONDS", "of each run (default 10; 2 for rfc2544; 1 for selftest)",
         [&s](Text text) { s.time = app::to_duration(text, "--time"); }},
        {"wait", "SECONDS", "for the link and the peer (default 10)",
         [&s](Text text) { s.patience = app::to_duration(text, "--wait"); }},
        {"json", "FILE", "write the results as JSON; - is standard output",
         [&s](Text text) { s.json_path = text; }},
        {"html", "FILE", "write a self-contained report with plots",
         [&s](Text text) { s.html_path = text; }}}},
      {"send recv reflect latency rfc2544", port_options},
      {"send latency rfc2544",
       {{"to", "ADDRESS", "the peer, IPv4 or IPv6; needed on net_ib",
         [&s](Text text) { s.to = app::Ip::parse(text, "--to"); }},
        {"from", "ADDRESS", "the source address (default: the port's ip=)",
         [&s](Text text) { s.from = app::Ip::parse(text, "--from"); }},
        {"to-mac", "MAC", "the peer's MAC address, for an Ethernet switch",
         [&s](Text text) {
           if (rte_ether_unformat_addr(text.c_str(), &s.to_mac.emplace()) != 0) {
             app::fail("--to-mac must be like 02:00:00:00:00:01, not '{}'", text);
           }
         }},
        {"size", "LIST", "frame bytes, imix or all; a run for each (default 64)",
         [&s](Text text) { s.sizes = text; }},
        {"rate", "RATE", "250kpps, 10Gbps or 50% (default: no limit; latency 10kpps)",
         [&s](Text text) { s.rate = Rate::parse(text); }},
        {"flows", "N", "UDP flows (default: one for each queue)",
         [&s](Text text) { s.flows = app::to_number(text, "--flows", 1, kMostFlows); }}}},
      {"send latency",
       {{"count", "N", "packets in each run, in place of --time",
         [&s](Text text) {
           s.count = app::to_number(text, "--count", 1, std::uint64_t{1} << 47);
         }}}},
      {"send",
       {{"no-peer", "", "only send: nobody answers, and loss is not measured",
         [&s](Text) { s.has_peer = false; }}}},
      {"rfc2544",
       {{"max-loss", "PERCENT", "that a trial may lose and still pass (default 0)",
         [&s](Text text) { s.tolerated_loss_percent = app::to_real(text, "--max-loss", 0, 99); }},
        {"resolution", "PERCENT", "of the result, at which the search ends (default 1)",
         [&s](Text text) {
           s.resolution_percent = app::to_real(text, "--resolution", 0.01, 50);
         }}}},
      {"selftest",
       {{"dev", "NAME[:PORT]", "the adapter (default: the first with an active InfiniBand port)",
         [&s](Text text) {
           const auto colon = text.find(':');
           s.device = text.substr(0, colon);
           if (colon == std::string::npos) return;
           s.device_port = app::to_number(text.substr(colon + 1), "the port of --dev", 1, 254);
         }},
        {"pkey", "KEY", "the partition (default: the one at index 0)",
         [&s](Text text) { s.pkey = app::to_pkey(text, "--pkey"); }},
        {"await-reset", "SECONDS", "also wait for you to reset the adapter, and observe it",
         [&s](Text text) { s.reset_window = app::to_duration(text, "--await-reset"); }}}},
  };
}

std::string choose_command(const app::Words& words) {
  const app::Words commands = app::split(kCommands, " ");
  const std::string choices = app::join(commands, ", ");
  if (words.empty()) app::fail("give a command after '--': {}. See --help", choices);
  if (std::ranges::count(commands, words[0]) == 0) {
    const auto meant = app::nearest(words[0], commands);
    app::fail("unknown command '{}'; {}", words[0],
              meant ? fmt::format("did you mean '{}'?", *meant) : "use one of " + choices);
  }
  if (words.size() > 1) app::fail("unexpected '{}'; a peer is given with --to", words[1]);
  return words[0];
}

}  // namespace

Settings Settings::parse(const app::Words& arguments) {
  Settings settings;
  app::Options all;
  std::vector<std::pair<std::string, std::string_view>> given;
  for (const OptionGroup& group : option_groups(settings)) {
    for (const app::Option& option : group.options) {
      all.push_back(option);
      all.back().take = [&given, option, commands = group.commands](const std::string& text) {
        given.emplace_back(option.name, commands);
        option.take(text);
      };
    }
  }
  settings.command = choose_command(app::parse_options(arguments, all));
  for (const auto& [name, commands] : given) {
    const app::Words takers = app::split(commands, " ");
    if (std::ranges::count(takers, settings.command) == 0) {
      app::fail("--{} is not for {}, but for {}", name, settings.command, app::join(takers, ", "));
    }
  }
  if (settings.count != 0 && settings.time) app::fail("give --count or --time, not both");
  if (settings.flows == 0) settings.flows = settings.port_config.queues;
  if (settings.flows < settings.port_config.queues) {
    app::fail("--flows must be at least --queues: a flow stays on one queue");
  }
  if (settings.to && settings.from && settings.to->version != settings.from->version) {
    app::fail("--from and --to must both be IPv4, or both IPv6");
  }
  if (settings.to && settings.to->is_multicast() && settings.has_peer) {
    app::fail("a group gives no answer: use 'send --no-peer', and read the counts at each 'recv'");
  }
  if (!settings.json_path.empty() && settings.json_path == settings.html_path) {
    app::fail("--json and --html need different files");
  }
  return settings;
}

std::string Settings::help() {
  std::string text =
      "Usage: ibpmd-perf EAL-ARGUMENTS -- COMMAND [OPTIONS]\n"
      "Measures rate, loss and latency between two DPDK ports of any driver.\n\n"
      "Commands:\n"
      "  send      send numbered packets; report the rate and what arrived\n"
      "  recv      count what arrives, until Ctrl-C\n"
      "  reflect   count what arrives and send it back, until Ctrl-C\n"
      "  latency   round-trip times to a reflect peer, at a fixed rate\n"
      "  rfc2544   search for the highest rate without loss\n"
      "  selftest  check this host and its InfiniBand adapter; needs no --vdev\n";
  Settings unused;
  for (const OptionGroup& group : option_groups(unused)) {
    const std::string takers =
        group.commands == kCommands ? "all" : app::join(app::split(group.commands, " "), ", ");
    text += fmt::format("\nOptions for {}:\n{}", takers, app::describe_options(group.options));
  }
  return text + "\n";
}

}  // namespace ibpmd::perf
