// Queries for a node's performance management agent.
#pragma once

#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::mad::perf {

// For PortCounters and PortCountersExtended; and ClassPortInfo, which takes no port.
template <class Attribute>
[[nodiscard]] Query<Attribute> get(const Address& node, std::uint8_t port = 0) {
  return {
      {.to = node, .mgmt_class = Class::kPerf, .attribute = Attribute::kId, .payload = {0, port}},
      read_attribute<Attribute>};
}

}  // namespace ibpmd::mad::perf
