#include "ibpmd/sim/fabric/sma.hpp"

#include <algorithm>

namespace ibpmd::sim {
namespace {

enum Attribute : unsigned {
  kNodeDescription = 0x10,
  kNodeInfo = 0x11,
  kSwitchInfo = 0x12,
  kGuidInfo = 0x14,
  kPortInfo = 0x15,
  kPKeyTable = 0x16,
  kSlToVlTable = 0x17,
  kVlArbitrationTable = 0x18,
  kLinearTable = 0x19,
  kMulticastTable = 0x1b,
  kSmInfo = 0x20,
  kMellanoxPortInfo = 0xff90,
};

constexpr Field kSmpKey{24 * 8, 64};

void copy_field(ByteSpan to, ByteView from, Field field) { put(to, field, get(from, field)); }

// Empty if the table has no such block.
ByteSpan block_of(ByteSpan table, size_t index, size_t size = kBlockSize) {
  return index < table.size() / size ? table.subspan(index * size, size) : ByteSpan();
}

// A switch takes the port from the modifier. An adapter ignores that and uses the port the SMP came
// to.
Port* addressed_port(Port& arrival, unsigned number) {
  return arrival.node.is_switch() ? arrival.node.port(number) : &arrival;
}

ByteSpan find_block(Port& arrival, unsigned attribute, uint32_t modifier) {
  Node& node = arrival.node;
  switch (attribute) {
    case kGuidInfo:
      return block_of(arrival.end_port().guids, modifier);
    case kPKeyTable: {
      Port* port = addressed_port(arrival, modifier >> 16);
      return port ? block_of(port->pkeys, modifier & 0xffff) : ByteSpan();
    }
    case kSlToVlTable: {
      Port* out = addressed_port(arrival, modifier & 0xff);
      return out ? block_of(out->sl_to_vl, node.is_switch() ? modifier >> 8 & 0xff : 0, 8)
                 : ByteSpan();
    }
    case kVlArbitrationTable: {
      Port* port = addressed_port(arrival, modifier & 0xff);
      return port ? block_of(port->vl_arbitration, (modifier >> 16) - 1) : ByteSpan();
    }
    case kLinearTable:
      return block_of(node.linear_table, modifier);
    default: {
      const size_t position = modifier >> 28;
      if (position >= node.multicast_table.size()) return {};
      return block_of(node.multicast_table[position], modifier & 0x1ff);
    }
  }
}

mad::Status access_block(ByteSpan block, bool is_set, ByteSpan data) {
  if (block.empty()) return mad::kInvalidField;
  if (is_set) std::ranges::copy(data.first(block.size()), block.begin());
  std::ranges::copy(block, data.begin());
  return mad::kOk;
}

void describe_node(Port& arrival, ByteSpan data) {
  using namespace node_info;
  const Node& node = arrival.node;
  put(data, kBaseVersion, 1);
  put(data, kClassVersion, 1);
  put(data, kType, node.type);
  put(data, kPortCount, node.port_count);
  put(data, kSystemGuid, node.system_guid);
  put(data, kDeviceId, node.device_id);
  put(data, kVendorId, node.vendor_id);
  put(data, kNodeGuid, node.guid);
  put(data, kPortGuid, arrival.end_port().guid());
  put(data, kPartitionCap, arrival.end_port().pkey_count());
  put(data, kLocalPort, arrival.number);
}

// PortInfo shows FDR10 as QDR. Only Mellanox's own attribute tells them apart.
void describe_fdr10(const Port* port, ByteSpan data) {
  constexpr Field kSupported{56, 8}, kEnabled{88, 8}, kActive{120, 8};
  std::ranges::fill(data, 0);
  if (!port || port->rate.speed->name != "FDR10") return;
  for (const Field field : {kSupported, kEnabled, kActive}) put(data, field, 1);
}

void set_switch_info(Node& node, ByteView wanted) {
  using namespace switch_info;
  for (const Field field : {kLinearTop, kDefaultPorts, kLifeTime, kMulticastTop})
    copy_field(node.switch_info, wanted, field);
  if (get(wanted, kPortStateChange)) put(node.switch_info, kPortStateChange, 0);  // a one clears it
}

// The lease never runs out, and no trap is sent.
bool m_key_admits(Port& port, uint64_t key, bool is_set) {
  using namespace port_info;
  const uint64_t own = get(port.info, kMKey);
  if (own == 0 || key == own || (!is_set && get(port.info, kMKeyProtect) < 2)) return true;
  put(port.info, kMKeyViolations,
      std::min(get(port.info, kMKeyViolations) + 1, kMKeyViolations.max()));
  return false;
}

bool may_enter(PortState now, PortState wanted) {
  return wanted == PortState::kNoChange || wanted == PortState::kDown ||
         (wanted == PortState::kArmed && now == PortState::kInit) ||
         (wanted == PortState::kActive && now == PortState::kArmed);
}

}  // namespace

bool SubnetAgent::answer(Port& arrival, Packet& smp) {
  const auto attribute = get<unsigned>(smp.payload, mad::kAttribute);
  if (!mad::is_get_or_set(smp.payload) || attribute == kSmInfo) return false;

  const Request request{arrival, get(smp.payload, mad::kMethod) == mad::kSet,
                        get<uint32_t>(smp.payload, mad::kModifier),
                        ByteSpan(smp.payload).subspan(64, kBlockSize)};
  Port& end_port = arrival.end_port();
  const uint64_t key = get(smp.payload, kSmpKey);
  if (!m_key_admits(end_port, key, request.is_set)) return true;
  const bool hides_key =
      key != get(end_port.info, port_info::kMKey) && get(end_port.info, port_info::kMKeyProtect);
  if (!request.is_set) std::ranges::fill(request.data, 0);
  const bool reregister = attribute == kPortInfo && get(request.data, port_info::kClientReregister);
  const auto status =
      get(smp.payload, mad::kClassVersion) == 1 ? dispatch(attribute, request) : mad::kBadVersion;
  if (request.is_set && status == mad::kOk) on_set(end_port, reregister);
  if (attribute == kPortInfo && hides_key) put(request.data, port_info::kMKey, 0);

  mad::turn_into_response(smp.payload, status);
  fabric_.reply(end_port, std::move(smp));
  return true;
}

mad::Status SubnetAgent::dispatch(unsigned attribute, const Request& request) {
  Node& node = request.arrival.node;
  const bool read_only = attribute == kNodeDescription || attribute == kNodeInfo;
  const bool switch_only =
      attribute == kSwitchInfo || attribute == kLinearTable || attribute == kMulticastTable;
  if ((read_only && request.is_set) || (switch_only && !node.is_switch()))
    return mad::kUnsupportedAttribute;

  switch (attribute) {
    case kNodeDescription:
      std::copy_n(node.name.begin(), std::min(node.name.size(), kBlockSize), request.data.begin());
      return mad::kOk;
    case kNodeInfo:
      describe_node(request.arrival, request.data);
      return mad::kOk;
    case kSwitchInfo:
      if (request.is_set) set_switch_info(node, request.data);
      std::ranges::copy(node.switch_info, request.data.begin());
      return mad::kOk;
    case kPortInfo:
      return port_info(request);
    case kMellanoxPortInfo:
      describe_fdr10(addressed_port(request.arrival, request.modifier & 0xff), request.data);
      return mad::kOk;
    case kGuidInfo:
      put(request.data, {0, 64}, request.arrival.end_port().guid());  // the first GUID is read-only
      [[fallthrough]];
    case kPKeyTable:
    case kSlToVlTable:
    case kVlArbitrationTable:
    case kLinearTable:
    case kMulticastTable:
      return access_block(find_block(request.arrival, attribute, request.modifier), request.is_set,
                          request.data);
    default:
      return mad::kUnsupportedAttribute;
  }
}

mad::Status SubnetAgent::port_info(const Request& request) {
  const unsigned number =
      request.modifier & 0x7fffffff;  // the top bit says that the SM knows extended speeds
  Port* port = number == 0 ? &request.arrival.end_port() : request.arrival.node.port(number);
  if (!port) return mad::kInvalidField;
  const mad::Status status = request.is_set ? set_port_info(*port, request.data) : mad::kOk;
  std::ranges::copy(port->info, request.data.begin());
  put(request.data, port_info::kLocalPort, request.arrival.number);
  return status;
}

mad::Status SubnetAgent::set_port_info(Port& port, ByteView wanted) {
  using namespace port_info;
  const auto state = get<PortState>(wanted, kState);
  const auto physical = get<PhysicalState>(wanted, kPhysicalState);
  if (!may_enter(port.state(), state) || physical > PhysicalState::kDisabled)
    return mad::kInvalidField;

  if (&port == &port.end_port())
    for (const Field field :
         {kMKey, kGidPrefix, kLid, kSmLid, kMKeyLease, kMKeyProtect, kLmc, kSmSl, kMKeyViolations,
          kPKeyViolations, kQKeyViolations, kSubnetTimeout})
      copy_field(port.info, wanted, field);
  for (const Field field : {kVlHighLimit, kVlStallCount, kHeadOfQueueLife, kEnforceInbound,
                            kEnforceOutbound, kErrorThresholds})
    copy_field(port.info, wanted, field);
  for (const Field field : {kLinkDownDefault, kNeighborMtu, kOperationalVls})
    if (get(wanted, field) != 0) copy_field(port.info, wanted, field);  // zero asks for no change
  constexpr unsigned kNoExtendedSpeeds = 30;
  for (const auto& [enabled, supported] : {std::pair{kWidthEnabled, kWidthSupported},
                                           {kSpeedEnabled, kSpeedSupported},
                                           {kExtendedSpeedEnabled, kExtendedSpeedSupported}})
    if (get(wanted, enabled) != 0)
      put(port.info, enabled, get(wanted, enabled) & get(port.info, supported));
  if (get(wanted, kExtendedSpeedEnabled) == kNoExtendedSpeeds)
    put(port.info, kExtendedSpeedEnabled, 0);

  if (get(port.info, kNeighborMtu) > get(port.info, kMtuCap))
    put(port.info, kNeighborMtu, get(port.info, kMtuCap));

  if (state > PortState::kDown) put(port.info, kState, state);
  if (port.number == 0) return mad::kOk;
  if (physical != PhysicalState::kNoChange) put(port.info, kPhysicalState, physical);
  if (physical != PhysicalState::kNoChange || state == PortState::kDown) fabric_.retrain(port);
  return mad::kOk;
}

}  // namespace ibpmd::sim
