// Puts a program on a simulated host.
#pragma once

#include "ibpmd/sim/fabric/text.hpp"

namespace ibpmd::sim {

// Replaces this process with the command. Returns only if that fails, with errno set.
void become_on_host(const std::string& host, const std::string& preload, const Words& command);

}  // namespace ibpmd::sim
