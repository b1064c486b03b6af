// The text that ibnetdiscover prints, and ibsim's short form of it, as records.
#pragma once

#include <vector>

#include "ibpmd/sim/fabric/changes.hpp"
#include "ibpmd/sim/fabric/model.hpp"

namespace ibpmd::sim {

// What one line says of a port.
struct PortRecord {
  uint64_t number = 0;
  std::optional<Guid> guid;
  std::optional<uint64_t> lid, lmc;
};

struct CableRecord {
  unsigned line = 0;
  PortRecord near, far;
  std::string_view far_id;
  LinkRate rate{};  // Either part may be missing.
};

struct NodeRecord {
  unsigned line = 0;
  std::optional<NodeType> type;  // Nothing for a router.
  unsigned port_count = 0;
  std::string_view id;
  std::optional<std::string_view> description;
  std::optional<Guid> guid, system_guid;
  std::optional<uint32_t> vendor_id, device_id;
  PortRecord port0;  // Of a switch.
  bool enhanced_port0 = true;
  std::vector<CableRecord> cables;
};

// The records point into `text`. A file past the limits of topology.hpp fails here, before anything
// large is built. `file_name` is for messages.
std::vector<NodeRecord> read_records(std::string_view text, const std::string& file_name,
                                     Changes& changes);

}  // namespace ibpmd::sim
