#include <unistd.h>

#include "common/program.hpp"
#include "shell/script.hpp"
#include "shell/session.hpp"
#include "shell/terminal.hpp"

namespace ibpmd::shell {
namespace {

struct Script {
  std::string name;  // Empty for -c and the prompt, where line numbers mean little.
  Statements statements;
};

Script to_script(std::string text, const std::string& name) {
  return {name, {std::move(text), name}};
}

struct Settings {
  app::PortConfig port_config;
  std::vector<Script> scripts;
  bool interactive = false;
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
    return all;
  }
};

class Shell {
 public:
  explicit Shell(const Settings& settings) {
    Words port_names{"all"};
    std::uint16_t id = 0;
    RTE_ETH_FOREACH_DEV(id) {
      session_.ports.emplace_back(id, settings.port_config);
      port_names.push_back(std::to_string(id));
    }
    if (settings.check_links) session_.await_links();
    for (const auto add : {add_port_commands, add_forwarding_commands, add_ib_commands,
                           add_ping_command, add_fabric_commands, add_runtime_commands}) {
      add(grammar_, session_);
    }
    add_own_commands();
    grammar_.offer("PORT", port_names);
    grammar_.offer("COMMAND", grammar_.continuations({}));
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

  void add_own_commands() {
    grammar_.add({"wait [SECONDS]", "for so long, or until Ctrl-C; forwarding goes on",
                  [this](const Arguments& arguments) {
                    app::sleep_until(arguments.has("SECONDS")
                                         ? Clock::now() + arguments.duration("SECONDS", {})
                                         : kNever);
                    app::forget_interrupt();
                    session_.quitting = app::terminated();
                    return Output{};
                  }});
    grammar_.add(
        {"help [COMMAND]", "this list, or a part of it", [this](const Arguments& arguments) {
           return Output{.text =
                             grammar_.help(arguments.has("COMMAND") ? arguments["COMMAND"] : "")};
         }});
    grammar_.add({"quit|exit", "close the ports and leave", [this](const Arguments&) {
                    session_.quitting = true;
                    return Output{};
                  }});
  }

  Session session_;
  Grammar grammar_;
};

int run_shell(const app::CommandLine& line) {
  Settings settings;
  if (const Words rest = app::parse_options(line.own, settings.options()); !rest.empty()) {
    app::fail("unexpected '{}'; commands go in -c '{}'", rest.front(), app::join(rest, " "));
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
