// Where each attribute's fields lie on the wire: in this order, with these widths in bits.
#include "codec.hpp"

namespace ibpmd::mad {
namespace {

void lay_out(Codec& codec, NodeDescription& value) { codec.block("text", value.text); }

void lay_out(Codec& codec, NodeInfo& value) {
  codec.number("base_version", value.base_version, 8);
  codec.number("class_version", value.class_version, 8);
  codec.number("node_type", value.node_type, 8);
  codec.number("num_ports", value.num_ports, 8);
  codec.hex("system_guid", value.system_guid, 64);
  codec.hex("node_guid", value.node_guid, 64);
  codec.hex("port_guid", value.port_guid, 64);
  codec.number("partition_cap", value.partition_cap, 16);
  codec.hex("device_id", value.device_id, 16);
  codec.hex("revision", value.revision, 32);
  codec.number("local_port", value.local_port, 8);
  codec.hex("vendor_id", value.vendor_id, 24);
}

void lay_out(Codec& codec, SwitchInfo& value) {
  codec.number("linear_fdb_cap", value.linear_fdb_cap, 16);
  codec.number("random_fdb_cap", value.random_fdb_cap, 16);
  codec.number("multicast_fdb_cap", value.multicast_fdb_cap, 16);
  codec.number("linear_fdb_top", value.linear_fdb_top, 16);
  codec.number("default_port", value.default_port, 8);
  codec.number("default_multicast_primary_port", value.default_multicast_primary_port, 8);
  codec.number("default_multicast_other_port", value.default_multicast_other_port, 8);
  codec.number("life_time", value.life_time, 5);
  codec.number("port_state_change", value.port_state_change, 1);
  codec.number("optimized_sl_to_vl", value.optimized_sl_to_vl, 2);
  codec.number("lids_per_port", value.lids_per_port, 16);
  codec.number("partition_enforcement_cap", value.partition_enforcement_cap, 16);
  codec.number("inbound_enforcement_cap", value.inbound_enforcement_cap, 1);
  codec.number("outbound_enforcement_cap", value.outbound_enforcement_cap, 1);
  codec.number("filter_raw_inbound_cap", value.filter_raw_inbound_cap, 1);
  codec.number("filter_raw_outbound_cap", value.filter_raw_outbound_cap, 1);
  codec.number("enhanced_port0", value.enhanced_port0, 1);
  codec.reserved(11);
  codec.hex("multicast_fdb_top", value.multicast_fdb_top, 16);
}

void lay_out(Codec& codec, PortInfo& value) {
  codec.hex("m_key", value.m_key, 64);
  codec.hex("gid_prefix", value.gid_prefix, 64);
  codec.number("lid", value.lid, 16);
  codec.number("sm_lid", value.sm_lid, 16);
  codec.hex("capability_mask", value.capability_mask, 32);
  codec.hex("diag_code", value.diag_code, 16);
  codec.number("m_key_lease_period", value.m_key_lease_period, 16);
  codec.number("local_port", value.local_port, 8);
  codec.number("link_width_enabled", value.link_width_enabled, 8);
  codec.number("link_width_supported", value.link_width_supported, 8);
  codec.number("link_width_active", value.link_width_active, 8);
  codec.number("link_speed_supported", value.link_speed_supported, 4);
  codec.number("state", value.state, 4);
  codec.number("physical_state", value.physical_state, 4);
  codec.number("link_down_default_state", value.link_down_default_state, 4);
  codec.number("m_key_protect_bits", value.m_key_protect_bits, 2);
  codec.reserved(3);
  codec.number("lmc", value.lmc, 3);
  codec.number("link_speed_active", value.link_speed_active, 4);
  codec.number("link_speed_enabled", value.link_speed_enabled, 4);
  codec.number("neighbor_mtu", value.neighbor_mtu, 4);
  codec.number("sm_sl", value.sm_sl, 4);
  codec.number("vl_cap", value.vl_cap, 4);
  codec.number("init_type", value.init_type, 4);
  codec.number("vl_high_limit", value.vl_high_limit, 8);
  codec.number("vl_arbitration_high_cap", value.vl_arbitration_high_cap, 8);
  codec.number("vl_arbitration_low_cap", value.vl_arbitration_low_cap, 8);
  codec.number("init_type_reply", value.init_type_reply, 4);
  codec.number("mtu_cap", value.mtu_cap, 4);
  codec.number("vl_stall_count", value.vl_stall_count, 3);
  codec.number("hoq_life", value.hoq_life, 5);
  codec.number("operational_vls", value.operational_vls, 4);
  codec.number("partition_enforcement_inbound", value.partition_enforcement_inbound, 1);
  codec.number("partition_enforcement_outbound", value.partition_enforcement_outbound, 1);
  codec.number("filter_raw_inbound", value.filter_raw_inbound, 1);
  codec.number("filter_raw_outbound", value.filter_raw_outbound, 1);
  codec.number("m_key_violations", value.m_key_violations, 16);
  codec.number("p_key_violations", value.p_key_violations, 16);
  codec.number("q_key_violations", value.q_key_violations, 16);
  codec.number("guid_cap", value.guid_cap, 8);
  codec.number("client_reregister", value.client_reregister, 1);
  codec.number("multicast_pkey_trap_suppression", value.multicast_pkey_trap_suppression, 2);
  codec.number("subnet_timeout", value.subnet_timeout, 5);
  codec.reserved(3);
  codec.number("response_time", value.response_time, 5);
  codec.number("local_phy_errors", value.local_phy_errors, 4);
  codec.number("overrun_errors", value.overrun_errors, 4);
  codec.number("max_credit_hint", value.max_credit_hint, 16);
  codec.reserved(1);
  codec.number("link_speed_ext2_active", value.link_speed_ext2_active, 2);
  codec.number("link_speed_ext2_supported", value.link_speed_ext2_supported, 2);
  codec.number("link_speed_ext2_enabled", value.link_speed_ext2_enabled, 3);
  codec.number("link_round_trip_latency", value.link_round_trip_latency, 24);
  codec.hex("capability_mask2", value.capability_mask2, 16);
  codec.number("link_speed_ext_active", value.link_speed_ext_active, 4);
  codec.number("link_speed_ext_supported", value.link_speed_ext_supported, 4);
  codec.reserved(3);
  codec.number("link_speed_ext_enabled", value.link_speed_ext_enabled, 5);
}

void lay_out(Codec& codec, PKeyTable& value) { codec.block("keys", value.keys); }

void lay_out(Codec& codec, LinearForwardingTable& value) { codec.block("ports", value.ports); }

void lay_out(Codec& codec, SmInfo& value) {
  codec.hex("guid", value.guid, 64);
  codec.hex("sm_key", value.sm_key, 64);
  codec.number("activity_count", value.activity_count, 32);
  codec.number("priority", value.priority, 4);
  codec.number("state", value.state, 4);
}

void lay_out(Codec& codec, ClassPortInfo& value) {
  codec.number("base_version", value.base_version, 8);
  codec.number("class_version", value.class_version, 8);
  codec.hex("capability_mask", value.capability_mask, 16);
  codec.hex("capability_mask2", value.capability_mask2, 27);
  codec.number("response_time", value.response_time, 5);
  codec.block("redirect_gid", value.redirect_gid);
  codec.number("redirect_traffic_class", value.redirect_traffic_class, 8);
  codec.number("redirect_sl", value.redirect_sl, 4);
  codec.number("redirect_flow_label", value.redirect_flow_label, 20);
  codec.number("redirect_lid", value.redirect_lid, 16);
  codec.hex("redirect_pkey", value.redirect_pkey, 16);
  codec.reserved(8);
  codec.hex("redirect_qpn", value.redirect_qpn, 24);
  codec.hex("redirect_qkey", value.redirect_qkey, 32);
  codec.block("trap_gid", value.trap_gid);
  codec.number("trap_traffic_class", value.trap_traffic_class, 8);
  codec.number("trap_sl", value.trap_sl, 4);
  codec.number("trap_flow_label", value.trap_flow_label, 20);
  codec.number("trap_lid", value.trap_lid, 16);
  codec.hex("trap_pkey", value.trap_pkey, 16);
  codec.number("trap_hop_limit", value.trap_hop_limit, 8);
  codec.hex("trap_qpn", value.trap_qpn, 24);
  codec.hex("trap_qkey", value.trap_qkey, 32);
}

void lay_out(Codec& codec, Notice& value) {
  codec.number("generic", value.generic, 1);
  codec.number("type", value.type, 7);
  codec.number("producer", value.producer, 24);
  codec.number("trap", value.trap, 16);
  codec.number("issuer_lid", value.issuer_lid, 16);
  codec.number("toggle", value.toggle, 1);
  codec.number("count", value.count, 15);
  codec.block("details", value.details);
  codec.block("issuer_gid", value.issuer_gid);
}

void lay_out(Codec& codec, InformInfo& value) {
  codec.block("gid", value.gid);
  codec.number("first_lid", value.first_lid, 16);
  codec.number("last_lid", value.last_lid, 16);
  codec.reserved(16);
  codec.number("generic", value.generic, 8);
  codec.number("subscribe", value.subscribe, 8);
  codec.hex("type", value.type, 16);
  codec.number("trap", value.trap, 16);
  codec.hex("qpn", value.qpn, 24);
  codec.reserved(3);
  codec.number("response_time", value.response_time, 5);
  codec.reserved(8);
  codec.hex("producer", value.producer, 24);
}

void lay_out(Codec& codec, NodeRecord& value) {
  codec.number("lid", value.lid, 16);
  codec.reserved(16);
  lay_out(codec, value.info);
  codec.block("description", value.description);
}

void lay_out(Codec& codec, PortInfoRecord& value) {
  codec.number("end_port_lid", value.end_port_lid, 16);
  codec.number("port", value.port, 8);
  codec.hex("options", value.options, 8);
  lay_out(codec, value.info);
}

void lay_out(Codec& codec, LinkRecord& value) {
  codec.number("from_lid", value.from_lid, 16);
  codec.number("from_port", value.from_port, 8);
  codec.number("to_port", value.to_port, 8);
  codec.number("to_lid", value.to_lid, 16);
}

void lay_out(Codec& codec, ServiceRecord& value) {
  codec.hex("service_id", value.service_id, 64);
  codec.block("gid", value.gid);
  codec.hex("pkey", value.pkey, 16);
  codec.reserved(16);
  codec.number("lease", value.lease, 32);
  codec.block("key", value.key);
  codec.block("name", value.name);
  codec.block("data", value.data);
}

void lay_out(Codec& codec, PKeyTableRecord& value) {
  codec.number("lid", value.lid, 16);
  codec.number("block", value.block, 16);
  // OpenSM sends this one in its own byte order. No port has 256 blocks, so that shows.
  if (value.block % 256 == 0) value.block /= 256;
  codec.number("port", value.port, 8);
  codec.reserved(24);
  lay_out(codec, value.table);
}

void lay_out(Codec& codec, PathRecord& value) {
  codec.hex("service_id", value.service_id, 64);
  codec.block("dgid", value.dgid);
  codec.block("sgid", value.sgid);
  codec.number("dlid", value.dlid, 16);
  codec.number("slid", value.slid, 16);
  codec.number("raw_traffic", value.raw_traffic, 1);
  codec.reserved(3);
  codec.number("flow_label", value.flow_label, 20);
  codec.number("hop_limit", value.hop_limit, 8);
  codec.number("traffic_class", value.traffic_class, 8);
  codec.number("reversible", value.reversible, 1);
  codec.number("num_paths", value.num_paths, 7);
  codec.hex("pkey", value.pkey, 16);
  codec.number("qos_class", value.qos_class, 12);
  codec.number("sl", value.sl, 4);
  codec.number("mtu_selector", value.mtu_selector, 2);
  codec.number("mtu", value.mtu, 6);
  codec.number("rate_selector", value.rate_selector, 2);
  codec.number("rate", value.rate, 6);
  codec.number("lifetime_selector", value.lifetime_selector, 2);
  codec.number("lifetime", value.lifetime, 6);
  codec.number("preference", value.preference, 8);
}

void lay_out(Codec& codec, McMemberRecord& value) {
  codec.block("mgid", value.mgid);
  codec.block("port_gid", value.port_gid);
  codec.hex("qkey", value.qkey, 32);
  codec.hex("mlid", value.mlid, 16);
  codec.number("mtu_selector", value.mtu_selector, 2);
  codec.number("mtu", value.mtu, 6);
  codec.number("traffic_class", value.traffic_class, 8);
  codec.hex("pkey", value.pkey, 16);
  codec.number("rate_selector", value.rate_selector, 2);
  codec.number("rate", value.rate, 6);
  codec.number("lifetime_selector", value.lifetime_selector, 2);
  codec.number("lifetime", value.lifetime, 6);
  codec.number("sl", value.sl, 4);
  codec.number("flow_label", value.flow_label, 20);
  codec.number("hop_limit", value.hop_limit, 8);
  codec.number("scope", value.scope, 4);
  codec.hex("join_state", value.join_state, 4);
  codec.number("proxy_join", value.proxy_join, 1);
  codec.reserved(7);
}

void lay_out(Codec& codec, PortCounters& value) {
  codec.reserved(8);
  codec.number("port", value.port, 8);
  codec.hex("counter_select", value.counter_select, 16);
  codec.number("symbol_errors", value.symbol_errors, 16);
  codec.number("link_error_recoveries", value.link_error_recoveries, 8);
  codec.number("link_downed", value.link_downed, 8);
  codec.number("rcv_errors", value.rcv_errors, 16);
  codec.number("rcv_remote_physical_errors", value.rcv_remote_physical_errors, 16);
  codec.number("rcv_switch_relay_errors", value.rcv_switch_relay_errors, 16);
  codec.number("xmit_discards", value.xmit_discards, 16);
  codec.number("xmit_constraint_errors", value.xmit_constraint_errors, 8);
  codec.number("rcv_constraint_errors", value.rcv_constraint_errors, 8);
  codec.hex("counter_select2", value.counter_select2, 8);
  codec.number("local_link_integrity_errors", value.local_link_integrity_errors, 4);
  codec.number("excessive_buffer_overruns", value.excessive_buffer_overruns, 4);
  codec.number("qp1_dropped", value.qp1_dropped, 16);
  codec.number("vl15_dropped", value.vl15_dropped, 16);
  codec.number("xmit_data", value.xmit_data, 32);
  codec.number("rcv_data", value.rcv_data, 32);
  codec.number("xmit_packets", value.xmit_packets, 32);
  codec.number("rcv_packets", value.rcv_packets, 32);
  codec.number("xmit_wait", value.xmit_wait, 32);
}

void lay_out(Codec& codec, PortCountersExtended& value) {
  codec.reserved(8);
  codec.number("port", value.port, 8);
  codec.hex("counter_select", value.counter_select, 16);
  codec.reserved(32);
  codec.number("xmit_data", value.xmit_data, 64);
  codec.number("rcv_data", value.rcv_data, 64);
  codec.number("xmit_packets", value.xmit_packets, 64);
  codec.number("rcv_packets", value.rcv_packets, 64);
  codec.number("unicast_xmit_packets", value.unicast_xmit_packets, 64);
  codec.number("unicast_rcv_packets", value.unicast_rcv_packets, 64);
  codec.number("multicast_xmit_packets", value.multicast_xmit_packets, 64);
  codec.number("multicast_rcv_packets", value.multicast_rcv_packets, 64);
}

}  // namespace

template <class Attribute>
Bytes encode(const Attribute& attribute) {
  Attribute copy = attribute;
  Encoder encoder;
  lay_out(encoder, copy);
  return std::move(encoder.bytes);
}

template <class Attribute>
std::optional<Attribute> decode(ByteView bytes) {
  Attribute attribute;
  Decoder decoder{bytes};
  lay_out(decoder, attribute);
  return decoder.ran_short() ? std::nullopt : std::optional{std::move(attribute)};
}

template <class Attribute>
std::vector<Field> describe(const Attribute& attribute) {
  Attribute copy = attribute;
  Describer describer;
  lay_out(describer, copy);
  return std::move(describer.fields);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define IBPMD_ATTRIBUTE(Type)                    \
  template Bytes encode(const Type&);            \
  template std::optional<Type> decode(ByteView); \
  template std::vector<Field> describe(const Type&)
// NOLINTEND(bugprone-macro-parentheses)

IBPMD_ATTRIBUTE(NodeDescription);
IBPMD_ATTRIBUTE(NodeInfo);
IBPMD_ATTRIBUTE(SwitchInfo);
IBPMD_ATTRIBUTE(PortInfo);
IBPMD_ATTRIBUTE(PKeyTable);
IBPMD_ATTRIBUTE(LinearForwardingTable);
IBPMD_ATTRIBUTE(SmInfo);
IBPMD_ATTRIBUTE(ClassPortInfo);
IBPMD_ATTRIBUTE(Notice);
IBPMD_ATTRIBUTE(InformInfo);
IBPMD_ATTRIBUTE(NodeRecord);
IBPMD_ATTRIBUTE(PortInfoRecord);
IBPMD_ATTRIBUTE(LinkRecord);
IBPMD_ATTRIBUTE(ServiceRecord);
IBPMD_ATTRIBUTE(PKeyTableRecord);
IBPMD_ATTRIBUTE(PathRecord);
IBPMD_ATTRIBUTE(McMemberRecord);
IBPMD_ATTRIBUTE(PortCounters);
IBPMD_ATTRIBUTE(PortCountersExtended);

}  // namespace ibpmd::mad
