// Queries for a node's subnet management agent. They need UmadConfig::smps.
#pragma once

#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::mad::smp {

// The port to leave by at each hop, from our own node. Empty for that node itself.
using Route = std::vector<std::uint8_t>;

// For NodeInfo, NodeDescription, SwitchInfo and SmInfo; PortInfo, whose modifier is the port;
// PKeyTable, whose modifier is the block, plus a switch's port shifted left by 16; and
// LinearForwardingTable, whose modifier is the LID divided by 64.
template <class Attribute>
[[nodiscard]] Query<Attribute> get(Lid lid, std::uint32_t modifier = 0, std::uint64_t m_key = 0) {
  return {{.to = Address{.lid = lid},
           .mgmt_class = Class::kSmp,
           .attribute = Attribute::kId,
           .modifier = modifier,
           .key = m_key},
          read_attribute<Attribute>};
}

// The same by a directed route, which works without an SM.
template <class Attribute>
[[nodiscard]] Query<Attribute> get(Route route, std::uint32_t modifier = 0,
                                   std::uint64_t m_key = 0) {
  Request request = get<Attribute>(kPermissiveLid, modifier, m_key).request;
  request.mgmt_class = Class::kDirectedSmp;
  request.route = std::move(route);
  return {std::move(request), read_attribute<Attribute>};
}

}  // namespace ibpmd::mad::smp
