// The way that a packet takes, by the switches' forwarding tables.
#pragma once

#include "shell/fabric/connection.hpp"
#include "shell/grammar.hpp"

namespace ibpmd::shell::fabric {

// From this port, unless `source` is given. If the way is broken, the output has the hops up to
// there, and its failure says why.
[[nodiscard]] Output trace(Connection& connection, std::optional<Lid> source, Lid destination);

}  // namespace ibpmd::shell::fabric
