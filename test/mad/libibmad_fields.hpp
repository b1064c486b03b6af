// libibmad's name for each of our fields, in our order. smpquery and perfquery print through these.
#pragma once

#include <infiniband/mad.h>

#include <algorithm>
#include <vector>

#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::mad::test {

using TheirFields = std::vector<MAD_FIELDS>;

// From the first to the last of each pair.
inline TheirFields field_runs(std::initializer_list<std::pair<int, int>> runs) {
  TheirFields fields;
  for (const auto& run : runs) {
    for (int id = run.first; id <= run.second; ++id) fields.push_back(static_cast<MAD_FIELDS>(id));
  }
  return fields;
}

template <class Attribute>
TheirFields their_fields() {
  if constexpr (std::same_as<Attribute, NodeInfo>) {
    return field_runs({{IB_NODE_FIRST_F, IB_NODE_VENDORID_F}});
  } else if constexpr (std::same_as<Attribute, SwitchInfo>) {
    return field_runs({{IB_SW_FIRST_F, IB_SW_MCAST_FDB_TOP_F}});
  } else if constexpr (std::same_as<Attribute, PortInfo>) {
    TheirFields fields = field_runs({{IB_PORT_FIRST_F, IB_PORT_LINK_ROUND_TRIP_F},
                                     {IB_PORT_CAPMASK2_F, IB_PORT_LINK_SPEED_EXT_ENABLED_F}});
    // Debian 12's libibmad is older than XDR's three fields.
    fields.insert(std::ranges::find(fields, IB_PORT_LINK_ROUND_TRIP_F), 3, IB_NO_FIELD);
    return fields;
  } else if constexpr (std::same_as<Attribute, SmInfo>) {
    return field_runs({{IB_SMINFO_GUID_F, IB_SMINFO_STATE_F}});
  } else if constexpr (std::same_as<Attribute, ClassPortInfo>) {
    return field_runs({{IB_CPI_BASEVER_F, IB_CPI_TRAP_QKEY_F}});
  } else if constexpr (std::same_as<Attribute, ServiceRecord>) {
    return field_runs({{IB_SA_SR_ID_F, IB_SA_SR_DATA_F}});
  } else if constexpr (std::same_as<Attribute, PortCounters>) {
    return field_runs({{IB_PC_FIRST_F, IB_PC_ERR_EXCESS_OVR_F},
                       {IB_PC_QP1_DROP_F, IB_PC_QP1_DROP_F},
                       {IB_PC_VL15_DROPPED_F, IB_PC_XMT_WAIT_F}});
  } else if constexpr (std::same_as<Attribute, PortCountersExtended>) {
    return field_runs({{IB_PC_EXT_FIRST_F, IB_PC_EXT_RCV_MPKTS_F}});
  } else {
    return {};
  }
}

}  // namespace ibpmd::mad::test
