// Reads an rte_flow rule.
#pragma once

#include <rte_flow.h>

#include "flow/table.hpp"

namespace ibpmd::driver {

// Throws a Failure that names what is not supported, and what is. `port_rss` gives an RSS action
// the key and the hash types that it leaves out.
[[nodiscard]] Shared<FlowRule> parse_flow(const rte_flow_attr* attributes,
                                          const rte_flow_item* pattern,
                                          const rte_flow_action* actions, const Rss& port_rss,
                                          unsigned queues);

}  // namespace ibpmd::driver
