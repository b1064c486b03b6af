// What the commands work on, and the groups of commands.
#pragma once

#include "shell/fabric/connection.hpp"
#include "shell/forwarding.hpp"
#include "shell/grammar.hpp"

namespace ibpmd::shell {

inline constexpr std::uint16_t kMostQueues = 64, kMostDescriptors = 32768;

struct Session {
  std::list<app::Port> ports;
  app::PortConfig port_config;  // For a port that is attached.
  ForwardingConfig forwarding_config;
  std::optional<Forwarding> forwarding;  // After the ports, so that it ends before them.
  app::Json last_streams = app::Json::array();
  std::map<std::uint16_t, std::vector<rte_ether_addr>> multicast_macs;  // By port.
  bool hide_zero_xstats = false;
  fabric::Keys keys;
  bool quitting = false;

  // The one that the argument `name` gives, or all for "all" or when it is absent.
  [[nodiscard]] std::vector<app::Port*> select(const Arguments& arguments, const std::string& name);
  // The same among net_ib ports. Fails if there is none.
  [[nodiscard]] std::vector<app::Port*> select_ib(const Arguments& arguments,
                                                  const std::string& name);

  // The net_ib port of `port PORT`, or else the first. Nothing if there is none.
  [[nodiscard]] std::optional<rte_pmd_ib_info> first_ib(const Arguments& arguments);
  // Through that port's adapter, or else the first that is usable. It takes `timeout SECONDS`.
  [[nodiscard]] fabric::Connection connect(const Arguments& arguments, const fabric::Keys& with);
  [[nodiscard]] fabric::Connection connect(const Arguments& arguments) {
    return connect(arguments, keys);
  }

  // Fails while forwarding runs.
  void require_idle() const;
  // These do what the commands of the same names do.
  Output start_forwarding(unsigned first_bursts = 0);
  Output stop_forwarding();

  // Waits as testpmd does, and reports each link that stays down.
  void await_links() const;
};

// An array of objects, as blocks of fields or as a table.
[[nodiscard]] Output as_blocks(const app::Json& objects);
[[nodiscard]] Output as_rows(const app::Json& objects, const Words& columns = {});

// Fails with a message for the user.
[[nodiscard]] rte_ether_addr parse_mac(const std::string& text);

// A command that has nothing to show.
void add_action(Grammar& grammar, Session& session, const std::string& syntax, const char* help,
                const std::function<void(Session&, const Arguments&)>& act);

// Prints each port's rates and counts once in each period, until Ctrl-C or `until`.
void report_statistics(Session& session, Duration period, Instant until);

void add_port_commands(Grammar& grammar, Session& session);
void add_config_commands(Grammar& grammar, Session& session);
void add_forwarding_commands(Grammar& grammar, Session& session);
void add_ib_commands(Grammar& grammar, Session& session);
void add_ping_command(Grammar& grammar, Session& session);
void add_fabric_commands(Grammar& grammar, Session& session);
void add_query_commands(Grammar& grammar, Session& session);
void add_runtime_commands(Grammar& grammar, Session& session);

}  // namespace ibpmd::shell
