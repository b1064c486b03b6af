// Finding the subnet's nodes, links and partitions.
#pragma once

#include "shell/fabric/map.hpp"

namespace ibpmd::shell::fabric {

// By directed routes, which need no subnet manager. Where this port may not send SMPs, or lacks
// the M_Key, it gives what the SA knows instead.
[[nodiscard]] Map discover(Connection& connection);

}  // namespace ibpmd::shell::fabric
