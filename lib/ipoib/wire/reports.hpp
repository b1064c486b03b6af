// Reads the IGMP and MLD reports with which an application joins and leaves groups.
#pragma once

#include <vector>

#include "ibpmd/ipoib/wire/packet.hpp"

namespace ibpmd::ipoib {

struct GroupReport {
  IpAddress group;
  bool listening = false;
};

// Looks no further than IpPacket's own methods do.
[[nodiscard]] bool may_be_report(const IpPacket& packet) noexcept;

// IGMP versions 1 to 3 and MLD versions 1 and 2. Listening to any source counts as listening.
[[nodiscard]] std::vector<GroupReport> read_reports(const IpPacket& packet);

}  // namespace ibpmd::ipoib
