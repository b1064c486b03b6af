// The performance management agent of every node: reads and clears port counters.
#pragma once

#include "ibpmd/sim/common/mad.hpp"
#include "ibpmd/sim/fabric/model.hpp"

namespace ibpmd::sim {

// Carries out a Get or Set and leaves the answer's data in `mad`.
mad::Status serve_performance_request(Port& arrival, ByteSpan mad);

// By the name that perfquery prints. Fails with a message for the user.
Counter error_counter_named(const std::string& name);

}  // namespace ibpmd::sim
