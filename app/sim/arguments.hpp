// The command line.
#pragma once

#include "ibpmd/sim/daemon/plan.hpp"

namespace ibpmd::sim {

std::string usage();

struct UpCommand {
  UpOptions options;
  bool start_sm = true;
  std::string standby_host;
};

// These take the words after the command's name, and fail with a message for the user.
UpCommand parse_up(const Words& words);
// Returns the words for the daemon.
Words parse_sm(const Words& words);
// For a command that has no options.
Words parse_operands(const Words& words);

}  // namespace ibpmd::sim
