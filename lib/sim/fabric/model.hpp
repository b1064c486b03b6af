// The state of nodes and ports. Tables are kept as the bytes that the subnet manager wrote.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string>

#include "ibpmd/sim/common/mad.hpp"
#include "ibpmd/sim/fabric/attributes.hpp"

namespace ibpmd::sim {

inline constexpr size_t kBlockSize = 64;  // The data of one SMP.
inline constexpr unsigned kMellanoxOui = 0x02c9;

struct Node;
struct Port;

struct Packet {
  Header header;
  Bytes payload;
  Port* origin = nullptr;
  unsigned switches_passed = 0;

  [[nodiscard]] bool is_smp() const { return header.destination_qp == mad::kSmiQp; }
  [[nodiscard]] bool is_mad() const { return header.destination_qp <= mad::kGsiQp; }
  [[nodiscard]] bool is_multicast() const { return ibpmd::is_multicast(header.dlid); }
};

enum Counter {
  kSymbolErrors,
  kLinkErrorRecoveries,
  kLinkDowned,
  kRcvErrors,
  kRcvRemotePhysicalErrors,
  kRelayErrors,
  kXmitDiscards,
  kXmitConstraintErrors,
  kRcvConstraintErrors,
  kLinkIntegrityErrors,
  kBufferOverruns,
  kVl15Dropped,
  kXmitWait,
  kXmitWords,
  kRcvWords,
  kXmitPackets,
  kRcvPackets,
  kUnicastXmit,
  kUnicastRcv,
  kMulticastXmit,
  kMulticastRcv,
  kCounterCount,
};

struct Speed {
  std::string_view name;
  double lane_gbps;
  uint8_t code;                // PortInfo's LinkSpeedActive.
  uint8_t extended_code;       // PortInfo's LinkSpeedExtActive.
  uint8_t verbs_code;          // ibv_port_attr's active_speed, which stops at NDR.
  uint8_t extended2_code = 0;  // PortInfo's LinkSpeedExtActive2.
};

struct LinkRate {
  unsigned lanes;
  const Speed* speed;

  // From "4xEDR", or "EDR" for four lanes.
  static std::optional<LinkRate> parse(std::string_view text);
  // PortInfo's LinkWidthActive, which verbs use too. 0 if no link has that many lanes.
  [[nodiscard]] uint8_t width_code() const;
  [[nodiscard]] double gbps() const { return lanes * speed->lane_gbps; }
};

struct Port {
  Port(Node& owner, unsigned port_number);

  Node& node;
  const unsigned number;
  Port* peer = nullptr;
  bool unplugged = false;
  bool powered = true;
  Lid planned_lid{};  // What the subnet manager is told to give it.
  std::optional<uint8_t> planned_lmc;
  LinkRate rate{};       // The link's, as it last trained. The fabric starts from the planned one.
  LinkRate best_rate{};  // What the port supports.
  LinkRate cable_rate{};
  std::optional<LinkRate> degraded_rate;  // Takes the cable's place during a fault.
  Mtu mtu_cap = Mtu::k4096;
  std::array<uint8_t, kBlockSize> info{};
  std::array<uint8_t, kBlockSize> guids{};
  std::array<uint8_t, 4 * kBlockSize> vl_arbitration{};
  Bytes pkeys;
  Bytes sl_to_vl;  // 8 bytes for each input port.
  std::array<uint64_t, kCounterCount> counters{};

  // Forgets all that a subnet manager has set.
  void power_on();
  // Takes the best rate that the cable carries and both ends have enabled.
  void negotiate_rate();

  [[nodiscard]] unsigned planned_lid_count() const { return 1U << planned_lmc.value_or(0); }
  [[nodiscard]] Guid guid() const { return get<Guid>(guids, {0, 64}); }
  void set_guid(Guid guid) { put(guids, {0, 64}, guid); }
  [[nodiscard]] Gid gid(unsigned index) const {
    return Gid::from(get(info, port_info::kGidPrefix), get<Guid>(guids, {index * 64, 64}));
  }
  [[nodiscard]] std::optional<uint8_t> find_gid(const Gid& wanted) const;
  [[nodiscard]] Lid lid() const { return get<Lid>(info, port_info::kLid); }
  [[nodiscard]] uint16_t path_mask() const { return (1U << get(info, port_info::kLmc)) - 1; }
  [[nodiscard]] bool owns(Lid dlid) const {
    return lid() != Lid{} && (raw(dlid) & ~path_mask()) == raw(lid());
  }
  [[nodiscard]] Mtu mtu() const { return get<Mtu>(info, port_info::kNeighborMtu); }
  [[nodiscard]] PortState state() const { return get<PortState>(info, port_info::kState); }
  [[nodiscard]] PhysicalState physical_state() const {
    return get<PhysicalState>(info, port_info::kPhysicalState);
  }

  [[nodiscard]] unsigned pkey_count() const { return pkeys.size() / 2; }
  [[nodiscard]] PKey pkey(unsigned index) const { return get<PKey>(pkeys, {index * 16, 16}); }
  // The entry that admits a packet with this P_Key.
  [[nodiscard]] std::optional<uint16_t> match_pkey(PKey packet_pkey) const;

  [[nodiscard]] Header reply_header(const Header& request) const;

  // Where packets for the node end when they arrive here: port 0 on a switch, else this port.
  Port& end_port();
};

enum class NodeType : uint8_t { kAdapter = 1, kSwitch = 2 };

struct Node {
  Node(NodeType node_type, std::string node_name, Guid node_guid, unsigned external_ports);
  Node(const Node&) = delete;

  const NodeType type;
  const std::string name;
  const Guid guid;
  const unsigned port_count;
  Guid system_guid;
  uint32_t vendor_id = kMellanoxOui;
  uint16_t device_id = 0;
  bool has_device_id = false;  // From a topology file, where it may be 0.
  std::deque<Port> ports;      // From port 0 on a switch, and from port 1 on an adapter.

  std::array<uint8_t, kBlockSize> switch_info{};
  Bytes linear_table;
  std::vector<Bytes> multicast_table;  // For each 16 ports, a 16-bit mask for each MLID.

  [[nodiscard]] bool is_switch() const { return type == NodeType::kSwitch; }
  Port* port(uint64_t number);
  void set_multicast_capacity(unsigned mlids);
};

using Topology = std::deque<Node>;

}  // namespace ibpmd::sim
