// What the commands work on, and the groups of commands.
#pragma once

#include "shell/forwarding.hpp"
#include "shell/grammar.hpp"

namespace ibpmd::shell {

struct Session {
  std::deque<app::Port> ports;
  ForwardingConfig forwarding_config;
  std::optional<Forwarding> forwarding;  // After the ports, so that it ends before them.
  app::Json last_streams = app::Json::array();
  bool quitting = false;

  // The one that the argument `name` gives, or all for "all" or when it is absent.
  [[nodiscard]] std::vector<app::Port*> select(const Arguments& arguments, const std::string& name);
  // The same among net_ib ports. Fails if there is none.
  [[nodiscard]] std::vector<app::Port*> select_ib(const Arguments& arguments,
                                                  const std::string& name);

  // Waits as testpmd does, and reports each link that stays down.
  void await_links() const;
};

// An array of objects, as blocks of fields or as a table.
[[nodiscard]] Output as_blocks(const app::Json& objects);
[[nodiscard]] Output as_rows(const app::Json& objects, const Words& columns = {});

void add_port_commands(Grammar& grammar, Session& session);
void add_forwarding_commands(Grammar& grammar, Session& session);
void add_ib_commands(Grammar& grammar, Session& session);
void add_ping_command(Grammar& grammar, Session& session);
void add_fabric_commands(Grammar& grammar, Session& session);
void add_runtime_commands(Grammar& grammar, Session& session);

}  // namespace ibpmd::shell
