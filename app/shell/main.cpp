#include <unistd.h>

#include "common/program.hpp"
#include "shell/script.hpp"
#include "shell/session.hpp"
#include "shell/terminal.hpp"

namespace ibpmd::shell {
namespace {

// The words that testpmd's commands start with.
constexpr const char* kTestpmdCommands =
    "add bpf-load bpf-unload clear config create csum ddp del device disable dump dump_devargs "
    "dump_log_types dump_memzone dump_physmem dump_ring dump_socket_mem dump_struct_sizes enable "
    "flow "
    "flow_director_mask load_echo mac_addr mcast_addr port read resume rx_vlan rx_vxlan_port set "
    "show "
    "suspend tso tunnel_tso tx_vlan vlan write";
constexpr const char* kTestpmdAdvice =
    "for the rest of testpmd's commands, use dpdk-testpmd, which runs on net_ib";

// The first words of the commands. testpmd's `help` takes the name of a section.
Words commands_about(const std::string& topic) {
  if (topic == "all") return {};
  if (topic == "control") return {"start", "stop", "wait", "load", "quit"};
  if (topic == "display") return {"show", "clear"};
  if (topic == "config") return {"set", "mac_addr", "mcast_addr"};
  if (topic == "ports" || topic == "devices") return {"port"};
  if (topic == "filters" || topic == "traffic_management" || topic == "registers" ||
      topic == "drivers") {
    app::fail("there are no such commands here; {}", kTestpmdAdvice);
  }
  return {topic};
}

struct Script {
  std::string name;  // Empty for -c and the prompt, where line numbers mean little.
  Statements statements;
};

Script to_script(std::string text, const std::string& name) {
  return {name, {std::move(text), name}};
}

struct Settings {
  app::PortConfig port_config;
  ForwardingConfig forwarding;
  fabric::Keys keys;
  std::vector<Script> scripts;
  std::optional<Duration> stats_period;
  bool interactive = false;
  bool auto_start = false;
  bool check_links = true;

  app::Options options() {
    using Text = const std::string&;
    app::Options all{
        {"interactive", "", "show the prompt after the commands below too",
         [this](Text) { interactive = true; }, 'i'},
        {"command", "COMMANDS", "run these, separated by ';'",
         [this](Text text) {
           scripts.push_back({"", parse_script(text)});
         },
         'c', true},
        {"cmdline-file", "FILE", "run the commands in FILE",
         [this](Text path) { scripts.push_back(to_script(app::load_text(path), path)); }, 0, true},
        {"disable-link-check", "", "do not wait for the links at the start",
         [this](Text) { check_links = false; }}};
    for (app::Option& option : port_config.options()) all.push_back(std::move(option));
    const auto add_count = [&all](const std::string& name, const char* help, auto& count,
                                  unsigned most) {
      all.push_back({name, "N", help, [name, &count, most](Text text) {
                       count = app::to_count(text, "--" + name, 1, most);
                     }});
    };
    add_count("rxq", "receive queues alone", port_config.rx_queues, kMostQueues);
    add_count("txq", "send queues alone", port_config.tx_queues, kMostQueues);
    add_count("rxd", "descriptors of a receive queue (default 1024)", port_config.rx_descriptors,
              kMostDescriptors);
    add_count("txd", "descriptors of a send queue (default 1024)", port_config.tx_descriptors,
              kMostDescriptors);
    add_count("burst", "as 'set burst'", forwarding.burst, ForwardingConfig::kLargestBurst);
    add_count("nb-cores", "as 'set nbcore'", forwarding.cores, RTE_MAX_LCORE);
    all.insert(
        all.end(),
        {{"forward-mode", "MODE", "as 'set fwd'", [this](Text mode) { forwarding.set_mode(mode); }},
         {"auto-start", "", "start forwarding before the first command",
          [this](Text) { auto_start = true; }, 'a'},
         {"stats-period", "SECONDS", "show statistics during 'wait'; alone, forward until Ctrl-C",
          [this](Text text) { stats_period = app::to_duration(text, "--stats-period"); }},
         {"m-key", "KEY", "as 'set mkey'",
          [this](Text key) { keys.m_key = app::to_key(key, "--m-key"); }},
         {"sa-key", "KEY", "as 'set sakey'",
          [this](Text key) { keys.sa_key = app::to_key(key, "--sa-key"); }}});
    return all;
  }
};

class Shell {
 public:
  explicit Shell(const Settings& settings) : stats_period_{settings.stats_period} {
    session_.port_config = settings.port_config;
    session_.forwarding_config = settings.forwarding;
    session_.forwarding_config.set_cores(
        settings.forwarding.cores);  // Only EAL knows how many exist.
    session_.keys = settings.keys;
    std::uint16_t id = 0;
    RTE_ETH_FOREACH_DEV(id) { session_.ports.emplace_back(id, settings.port_config); }
    if (settings.check_links) session_.await_links();
    for (const auto add :
         {add_port_commands, add_config_commands, add_forwarding_commands, add_ib_commands,
          add_ping_command, add_fabric_commands, add_query_commands, add_runtime_commands}) {
      add(grammar_, session_);
    }
    add_own_commands();
    grammar_.offer("COMMAND", grammar_.continuations({}));
    grammar_.refer(app::split(kTestpmdCommands, " "), kTestpmdAdvice);
    if (settings.auto_start) execute({"start"});
  }

  // Stops at the first command that fails. Ctrl-C ends the script, unless it only ends a `wait`.
  void run(const Script& script) {
    for (const Statement& statement : script.statements) {
      if (session_.quitting) return;
      try {
        if (app::interrupted()) app::fail("interrupted before '{}'", statement.words.front());
        execute(statement.words);
      } catch (const std::exception& error) {
        if (script.name.empty()) throw;
        app::fail("{}:{}: {}", script.name, statement.line, error.what());
      }
    }
  }

  void interact() {
    if (session_.quitting) return;
    for (const app::Port& port : session_.ports) {
      const app::Json about = port.describe();
      fmt::print("Port {}: {}, {}, link {}{}\n", port.id(), about["name"].text(),
                 about["mac"].text(), port.link_text(), port.simulated() ? " (simulated)" : "");
    }
    fmt::print("'help' lists the commands, Tab completes them, and Ctrl-D quits.\n");
    Terminal terminal{grammar_};
    while (!session_.quitting) {
      offer_ports();
      const auto line = terminal.read_line();
      if (!line) return;
      app::forget_interrupt();
      try {
        run({"", parse_script(*line)});
      } catch (const std::exception& error) {
        fmt::print(stderr, "{}\n", error.what());
      }
      if (app::interrupted()) fmt::print("\n");  // After the terminal's "^C".
    }
  }

 private:
  void execute(const Words& words) const {
    const Grammar::Match match = grammar_.match(words);
    const Output output = match.command.run(match.arguments);
    const bool as_json = match.arguments.has("json") && !output.data.is_null();
    fmt::print("{}", as_json ? output.data.dump() + "\n" : output.text);
    if (!output.failure.empty()) app::fail("{}", output.failure);
  }

  void load_script(const std::string& path) {
    constexpr unsigned kDeepest = 8;
    if (load_depth_ == kDeepest) app::fail("scripts load each other more than {} deep", kDeepest);
    ++load_depth_;
    try {
      run(to_script(app::load_text(path), path));
    } catch (...) {
      --load_depth_;
      throw;
    }
    --load_depth_;
  }

  void offer_ports() {
    Words names{"all"};
    for (const app::Port& port : session_.ports) names.push_back(std::to_string(port.id()));
    grammar_.offer("PORT", names);
  }

  void add_own_commands() {
    grammar_.add({"wait [SECONDS]", "for so long, or until Ctrl-C; forwarding goes on",
                  [this](const Arguments& arguments) {
                    const auto time = arguments.duration("SECONDS");
                    const Instant until = time ? Clock::now() + *time : kNever;
                    if (stats_period_) report_statistics(session_, *stats_period_, until);
                    app::sleep_until(until);
                    app::forget_interrupt();
                    session_.quitting = app::terminated();
                    return Output{};
                  }});
    grammar_.add({"load FILE", "run the commands in FILE", [this](const Arguments& arguments) {
                    load_script(arguments["FILE"]);
                    return Output{};
                  }});
    grammar_.add(
        {"help [COMMAND]", "this list, or a part of it", [this](const Arguments& arguments) {
           return Output{.text = grammar_.help(commands_about(
                             arguments.has("COMMAND") ? arguments["COMMAND"] : "all"))};
         }});
    grammar_.add({"quit|exit", "close the ports and leave", [this](const Arguments&) {
                    session_.quitting = true;
                    return Output{};
                  }});
  }

  Session session_;
  Grammar grammar_;
  std::optional<Duration> stats_period_;
  unsigned load_depth_ = 0;
};

int run_shell(const app::CommandLine& line) {
  Settings settings;
  if (const Words rest = app::parse_options(line.own, settings.options()); !rest.empty()) {
    app::fail("unexpected '{}'; commands go in -c '{}'", rest.front(), app::join(rest, " "));
  }
  if (settings.scripts.empty() && settings.stats_period && !settings.interactive) {
    settings.auto_start = true;
    settings.scripts.push_back({"", parse_script("wait; stop")});
  }
  if (settings.scripts.empty() && isatty(STDIN_FILENO) != 0) settings.interactive = true;
  if (settings.scripts.empty() && !settings.interactive) {
    const std::string name = "standard input";
    settings.scripts.push_back(to_script(app::load_text(STDIN_FILENO, name), name));
  }
  const app::Eal eal{line.eal};
  Shell shell{settings};
  for (const Script& script : settings.scripts) shell.run(script);
  if (settings.interactive) shell.interact();
  return 0;
}

std::string help_text() {
  return "Usage: ibpmd-shell EAL-ARGUMENTS -- [OPTIONS]\n"
         "A testpmd that knows InfiniBand. Its command 'help' lists the others.\n"
         "Without -c or --cmdline-file it shows a prompt, or reads a pipe as a script.\n\n"
         "Options:\n" +
         app::describe_options(Settings{}.options());
}

}  // namespace
}  // namespace ibpmd::shell

int main(int argc, char** argv) {
  using namespace ibpmd;
  return app::run_program(argc, argv, "ibpmd-shell", shell::help_text(), shell::run_shell);
}
