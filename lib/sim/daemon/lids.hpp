// The LIDs that OpenSM is told to hand out.
#pragma once

#include "ibpmd/sim/daemon/plan.hpp"

namespace ibpmd::sim {

// Gives every adapter port and switch its planned LID and LMC, and OpenSM the options for that LMC.
// LIDs from the topology file stay where they can, and the rest count up in host order.
void plan_lids(Plan& plan);

}  // namespace ibpmd::sim
