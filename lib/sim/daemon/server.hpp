// The daemon: answers clients until it is told to stop, then leaves no process or file behind.
#pragma once

#include "ibpmd/sim/common/system.hpp"
#include "ibpmd/sim/daemon/plan.hpp"

namespace ibpmd::sim {

[[noreturn]] void serve(Plan& plan, Fd listener);

// Removes the state folder, and $IBPMD_SIM_DIR too if the simulator made that.
void remove_state();
inline constexpr const char* kMadeDirectoryMark = "/made-parent";

}  // namespace ibpmd::sim
