// Management attributes and SA records, as plain values in host order.
#pragma once

#include <array>
#include <string_view>

#include "ibpmd/mad/message.hpp"

// encode() and its kin are exported only for types that are.
#pragma GCC visibility push(default)

namespace ibpmd::mad {

struct NodeDescription {
  static constexpr std::uint16_t kId = 0x0010;
  std::string text;  // As the node sent it. describe() gives a form that is safe to print.
};

enum class NodeType : std::uint8_t { kAdapter = 1, kSwitch, kRouter };

struct NodeInfo {
  static constexpr std::uint16_t kId = 0x0011;
  std::uint8_t base_version{}, class_version{};
  NodeType node_type{};
  std::uint8_t num_ports{};
  Guid system_guid{}, node_guid{}, port_guid{};
  std::uint16_t partition_cap{}, device_id{};
  std::uint32_t revision{};
  std::uint8_t local_port{};
  std::uint32_t vendor_id{};
};

struct SwitchInfo {
  static constexpr std::uint16_t kId = 0x0012;
  std::uint16_t linear_fdb_cap{}, random_fdb_cap{}, multicast_fdb_cap{}, linear_fdb_top{};
  std::uint8_t default_port{}, default_multicast_primary_port{}, default_multicast_other_port{};
  std::uint8_t life_time{};
  bool port_state_change{};
  std::uint8_t optimized_sl_to_vl{};
  std::uint16_t lids_per_port{}, partition_enforcement_cap{};
  bool inbound_enforcement_cap{}, outbound_enforcement_cap{};
  bool filter_raw_inbound_cap{}, filter_raw_outbound_cap{}, enhanced_port0{};
  std::uint16_t multicast_fdb_top{};
};

enum class PortState : std::uint8_t { kDown = 1, kInit, kArmed, kActive };

struct PortInfo {
  static constexpr std::uint16_t kId = 0x0015;
  std::uint64_t m_key{}, gid_prefix{};
  Lid lid{}, sm_lid{};
  std::uint32_t capability_mask{};
  std::uint16_t diag_code{}, m_key_lease_period{};
  std::uint8_t local_port{}, link_width_enabled{}, link_width_supported{}, link_width_active{};
  std::uint8_t link_speed_supported{};
  PortState state{};
  std::uint8_t physical_state{}, link_down_default_state{}, m_key_protect_bits{}, lmc{};
  std::uint8_t link_speed_active{}, link_speed_enabled{};
  Mtu neighbor_mtu{};
  std::uint8_t sm_sl{}, vl_cap{}, init_type{}, vl_high_limit{};
  std::uint8_t vl_arbitration_high_cap{}, vl_arbitration_low_cap{}, init_type_reply{};
  Mtu mtu_cap{};
  std::uint8_t vl_stall_count{}, hoq_life{}, operational_vls{};
  bool partition_enforcement_inbound{}, partition_enforcement_outbound{};
  bool filter_raw_inbound{}, filter_raw_outbound{};
  std::uint16_t m_key_violations{}, p_key_violations{}, q_key_violations{};
  std::uint8_t guid_cap{};
  bool client_reregister{};
  std::uint8_t multicast_pkey_trap_suppression{}, subnet_timeout{}, response_time{};
  std::uint8_t local_phy_errors{}, overrun_errors{};
  std::uint16_t max_credit_hint{};
  std::uint32_t link_round_trip_latency{};
  std::uint16_t capability_mask2{};
  std::uint8_t link_speed_ext_active{}, link_speed_ext_supported{}, link_speed_ext_enabled{};
  std::uint8_t link_speed_ext2_active{}, link_speed_ext2_supported{}, link_speed_ext2_enabled{};
};

// One block of a port's table.
struct PKeyTable {
  static constexpr std::uint16_t kId = 0x0016;
  std::array<PKey, 32> keys{};
};

// One block of a switch's table: the port that each of 64 LIDs leaves by, or 255 for none.
struct LinearForwardingTable {
  static constexpr std::uint16_t kId = 0x0019;
  std::array<std::uint8_t, 64> ports{};
};

struct SmInfo {
  static constexpr std::uint16_t kId = 0x0020;
  Guid guid{};
  std::uint64_t sm_key{};
  std::uint32_t activity_count{};
  std::uint8_t priority{}, state{};  // State: 0 not active, 1 discovering, 2 standby, 3 master.
};

struct ClassPortInfo {
  static constexpr std::uint16_t kId = 0x0001;
  std::uint8_t base_version{}, class_version{};
  std::uint16_t capability_mask{};
  std::uint32_t capability_mask2{};
  std::uint8_t response_time{};
  Gid redirect_gid{};
  std::uint8_t redirect_traffic_class{}, redirect_sl{};
  std::uint32_t redirect_flow_label{};
  Lid redirect_lid{};
  PKey redirect_pkey{};
  Qpn redirect_qpn{};
  QKey redirect_qkey{};
  Gid trap_gid{};
  std::uint8_t trap_traffic_class{}, trap_sl{};
  std::uint32_t trap_flow_label{};
  Lid trap_lid{};
  PKey trap_pkey{};
  std::uint8_t trap_hop_limit{};
  Qpn trap_qpn{};
  QKey trap_qkey{};
};

enum class Trap : std::uint16_t {
  kGidInService = 64,
  kGidOutOfService = 65,
  kGroupCreated = 66,
  kGroupDeleted = 67,
  kAll = 0xffff,
};

struct Notice {
  static constexpr std::uint16_t kId = 0x0002;
  bool generic{};
  std::uint8_t type{};
  std::uint32_t producer{};
  Trap trap{};
  Lid issuer_lid{};
  bool toggle{};
  std::uint16_t count{};
  std::array<std::uint8_t, 54> details{};
  Gid issuer_gid{};

  // The port or group that traps 64 to 67 are about.
  [[nodiscard]] Gid subject() const noexcept { return load<Gid>(&details[6]); }
};

struct InformInfo {
  static constexpr std::uint16_t kId = 0x0003;
  Gid gid{};
  Lid first_lid{}, last_lid{};
  bool generic{}, subscribe{};
  std::uint16_t type{};
  Trap trap{};
  Qpn qpn{};
  std::uint8_t response_time{};
  std::uint32_t producer{};
};

// An SA record's other constants are bits of the component mask: the fields that a query matches.

struct NodeRecord {
  static constexpr std::uint16_t kId = 0x0011;
  static constexpr std::uint64_t kLid = 1U << 0, kNodeType = 1U << 4, kNodeGuid = 1U << 7,
                                 kPortGuid = 1U << 8, kDescription = 1U << 14;
  Lid lid{};
  NodeInfo info{};
  std::string description{};
};

struct PortInfoRecord {
  static constexpr std::uint16_t kId = 0x0012;
  static constexpr std::uint64_t kLid = 1U << 0, kPort = 1U << 1, kCapabilityMask = 1U << 7;
  Lid end_port_lid{};
  std::uint8_t port{}, options{};
  PortInfo info{};
};

struct LinkRecord {
  static constexpr std::uint16_t kId = 0x0020;
  static constexpr std::uint64_t kFromLid = 1U << 0, kFromPort = 1U << 1, kToPort = 1U << 2,
                                 kToLid = 1U << 3;
  Lid from_lid{};
  std::uint8_t from_port{}, to_port{};
  Lid to_lid{};
};

struct ServiceRecord {
  static constexpr std::uint16_t kId = 0x0031;
  static constexpr std::uint64_t kServiceId = 1U << 0, kGid = 1U << 1, kPKey = 1U << 2,
                                 kLease = 1U << 4, kKey = 1U << 5, kName = 1U << 6;
  std::uint64_t service_id{};
  Gid gid{};
  PKey pkey{};
  std::uint32_t lease{};  // In seconds; all ones for ever.
  std::array<std::uint8_t, 16> key{};
  std::string name{};
  std::array<std::uint8_t, 64> data{};
};

// OpenSM gives these only to a request with its SA key in Request::key.
struct PKeyTableRecord {
  static constexpr std::uint16_t kId = 0x0033;
  static constexpr std::uint64_t kLid = 1U << 0, kBlock = 1U << 1, kPort = 1U << 2;
  Lid lid{};
  std::uint16_t block{};
  std::uint8_t port{};
  PKeyTable table{};
};

struct PathRecord {
  static constexpr std::uint16_t kId = 0x0035;
  static constexpr std::uint64_t kDgid = 1U << 2, kSgid = 1U << 3, kDlid = 1U << 4, kSlid = 1U << 5,
                                 kTrafficClass = 1U << 10, kReversible = 1U << 11,
                                 kNumPaths = 1U << 12, kPKey = 1U << 13, kSl = 1U << 15;
  std::uint64_t service_id{};
  Gid dgid{}, sgid{};
  Lid dlid{}, slid{};
  bool raw_traffic{};
  std::uint32_t flow_label{};
  std::uint8_t hop_limit{}, traffic_class{};
  bool reversible{};
  std::uint8_t num_paths{};
  PKey pkey{};
  std::uint16_t qos_class{};
  std::uint8_t sl{}, mtu_selector{};
  Mtu mtu{};
  std::uint8_t rate_selector{}, rate{}, lifetime_selector{}, lifetime{}, preference{};

  [[nodiscard]] Path path() const noexcept {
    return {dgid, dlid, mtu, sl, rate, traffic_class, hop_limit, flow_label};
  }
};

// Bits, which the SA keeps together for each port.
enum class JoinState : std::uint8_t {
  kFull = 1,
  kNonMember = 2,
  kSendOnlyNonMember = 4,
  kSendOnlyFull = 8,
};

struct McMemberRecord {
  static constexpr std::uint16_t kId = 0x0038;
  static constexpr std::uint64_t kMgid = 1U << 0, kPortGid = 1U << 1, kQKey = 1U << 2,
                                 kMlid = 1U << 3, kMtu = 3U << 4, kTrafficClass = 1U << 6,
                                 kPKey = 1U << 7, kRate = 3U << 8, kSl = 1U << 12,
                                 kFlowLabel = 1U << 13, kHopLimit = 1U << 14, kJoinState = 1U << 16;
  Gid mgid{}, port_gid{};
  QKey qkey{};
  Lid mlid{};
  std::uint8_t mtu_selector{};
  Mtu mtu{};
  std::uint8_t traffic_class{};
  PKey pkey{};
  std::uint8_t rate_selector{}, rate{}, lifetime_selector{}, lifetime{}, sl{};
  std::uint32_t flow_label{};
  std::uint8_t hop_limit{}, scope{};
  JoinState join_state{};
  bool proxy_join{};

  [[nodiscard]] Path path() const noexcept {
    return {mgid, mlid, mtu, sl, rate, traffic_class, hop_limit, flow_label};
  }
};

// Each stops at its largest value. Data is counted in units of four bytes.
struct PortCounters {
  static constexpr std::uint16_t kId = 0x0012;
  std::uint8_t port{};
  std::uint16_t counter_select{}, symbol_errors{};
  std::uint8_t link_error_recoveries{}, link_downed{};
  std::uint16_t rcv_errors{}, rcv_remote_physical_errors{}, rcv_switch_relay_errors{};
  std::uint16_t xmit_discards{};
  std::uint8_t xmit_constraint_errors{}, rcv_constraint_errors{}, counter_select2{};
  std::uint8_t local_link_integrity_errors{}, excessive_buffer_overruns{};
  std::uint16_t qp1_dropped{}, vl15_dropped{};
  std::uint32_t xmit_data{}, rcv_data{}, xmit_packets{}, rcv_packets{}, xmit_wait{};
};

struct PortCountersExtended {
  static constexpr std::uint16_t kId = 0x001d;
  std::uint8_t port{};
  std::uint16_t counter_select{};
  std::uint64_t xmit_data{}, rcv_data{}, xmit_packets{}, rcv_packets{};
  std::uint64_t unicast_xmit_packets{}, unicast_rcv_packets{};
  std::uint64_t multicast_xmit_packets{}, multicast_rcv_packets{};
};

struct Field {
  std::string_view name;                // The member's.
  std::string text;                     // Printable ASCII, whatever the fabric sent.
  std::optional<std::uint64_t> number;  // Unless it is a GID, a text or an array.
};

// These three exist for each type above.

template <class Attribute>
[[nodiscard]] IBPMD_MAD_API Bytes encode(const Attribute& attribute);

// Nothing if `bytes` is too short.
template <class Attribute>
[[nodiscard]] IBPMD_MAD_API std::optional<Attribute> decode(ByteView bytes);

// Every field, in the order of the wire.
template <class Attribute>
[[nodiscard]] IBPMD_MAD_API std::vector<Field> describe(const Attribute& attribute);

// For Query::read.
template <class Attribute>
[[nodiscard]] Reply<Attribute> read_attribute(const Response& response) {
  if (auto attribute = decode<Attribute>(response.payload)) return std::move(*attribute);
  return Failure{Failure::Kind::kMalformed, 0, "the answer is too short for its attribute"};
}

}  // namespace ibpmd::mad

#pragma GCC visibility pop
