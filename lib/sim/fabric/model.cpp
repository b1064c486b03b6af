#include "ibpmd/sim/fabric/model.hpp"

#include <strings.h>

#include <charconv>

#include "ibpmd/sim/common/shared.hpp"

namespace ibpmd::sim {
namespace {

constexpr unsigned kSwitchPKeys = 32, kSwitchMlids = 1024, kEightVls = 4;
constexpr unsigned kCan2x = 1U << 4, kCanHdr = 1U << 5, kCanNdr = 1U << 10,
                   kHasExtendedSpeeds2 = 1U << 11, kCanXdr = 1U << 12;

constexpr Speed kSpeeds[] = {
    {"SDR", 2.5, 1, 0, 1},  {"DDR", 5, 2, 0, 2},     {"QDR", 10, 4, 0, 4},
    {"FDR10", 10, 4, 0, 8}, {"FDR", 14, 4, 1, 16},   {"EDR", 25, 4, 2, 32},
    {"HDR", 50, 4, 4, 64},  {"NDR", 100, 4, 8, 128}, {"XDR", 200, 4, 8, 128, 1},
};

// The codes are single bits, and a port supports all that are slower than its own.
unsigned and_slower(unsigned code) { return code == 0 ? 0 : code * 2 - 1; }

constexpr std::array kWidestFirst{12U, 8U, 4U, 2U, 1U};

unsigned widths_up_to(unsigned most_lanes) {
  unsigned codes = 0;
  for (const unsigned lanes : kWidestFirst)
    if (lanes <= most_lanes) codes |= LinkRate{lanes, nullptr}.width_code();
  return codes;
}

void show_rate(Port& port) {
  put(port.info, port_info::kWidthActive, port.rate.width_code());
  put(port.info, port_info::kSpeedActive, port.rate.speed->code);
  put(port.info, port_info::kExtendedSpeedActive, port.rate.speed->extended_code);
  put(port.info, port_info::kExtendedSpeed2Active, port.rate.speed->extended2_code);
}

}  // namespace

std::optional<LinkRate> LinkRate::parse(std::string_view text) {
  LinkRate rate{4, nullptr};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), rate.lanes);
  if (error == std::errc()) {
    if (end == text.end() || (*end != 'x' && *end != 'X')) return std::nullopt;
    text = {end + 1, text.end()};
  }
  for (const Speed& speed : kSpeeds)
    if (strcasecmp(speed.name.data(), std::string(text).c_str()) == 0) rate.speed = &speed;
  return rate.speed && rate.width_code() ? std::optional(rate) : std::nullopt;
}

uint8_t LinkRate::width_code() const {
  constexpr std::array kLanesOfBit{1U, 4U, 8U, 12U, 2U};
  const auto* found = std::ranges::find(kLanesOfBit, lanes);
  return found == kLanesOfBit.end() ? 0 : 1U << (found - kLanesOfBit.begin());
}

Port::Port(Node& owner, unsigned port_number)
    : node(owner),
      number(port_number),
      pkeys(2 * (owner.is_switch() ? kSwitchPKeys : kPKeysPerPort)),
      sl_to_vl(8 * (owner.is_switch() ? owner.port_count + 1 : 1)) {
  set_guid(Guid{raw(node.guid) + number - (node.is_switch() ? 0 : 1)});
}

void Port::power_on() {
  using namespace port_info;
  info = {};
  std::fill(guids.begin() + sizeof(Guid), guids.end(), 0);
  std::ranges::fill(pkeys, 0);
  put(pkeys, {0, 16}, kDefaultPKey);
  put(info, kState, number == 0 ? PortState::kInit : PortState::kDown);
  // A subnet manager activates only an enhanced port 0.
  if (number == 0 && !get(node.switch_info, switch_info::kEnhancedPort0))
    put(info, kState, PortState::kActive);
  put(info, kPhysicalState, number == 0 ? PhysicalState::kLinkUp : PhysicalState::kPolling);
  put(info, kLinkDownDefault, PhysicalState::kPolling);
  for (const Field field : {kWidthSupported, kWidthEnabled})
    put(info, field, widths_up_to(best_rate.lanes));
  for (const Field field : {kSpeedSupported, kSpeedEnabled})
    put(info, field, and_slower(best_rate.speed->code));
  for (const Field field : {kExtendedSpeedSupported, kExtendedSpeedEnabled})
    put(info, field, and_slower(best_rate.speed->extended_code));
  for (const Field field : {kExtendedSpeed2Supported, kExtendedSpeed2Enabled})
    put(info, field, best_rate.speed->extended2_code);
  show_rate(*this);
  put(info, kMtuCap, mtu_cap);
  put(info, kNeighborMtu, mtu_cap);
  put(info, kVlCap, kEightVls);
  put(info, kOperationalVls, kEightVls);  // OpenSM would retrain the link to change it.
  put(info, kVlArbHighCap, 8);
  put(info, kVlArbLowCap, 8);
  if (this != &end_port()) return;

  put(info, kGidPrefix, 0xfe80ULL << 48);
  put(info, kGuidCap, kGidsPerPort);
  put(info, kResponseTime, 16);
  put(info, kCapabilities,
      kHasTraps | kHasSlMapping | kHasSystemImageGuid | kHasExtendedSpeeds | kHasCapabilities2 |
          (node.is_switch() ? kHasMulticastTop : kHasCapabilityNotice | kHasClientReregister));
  put(info, kCapabilities2, kCan2x | kCanHdr | kCanNdr | kHasExtendedSpeeds2 | kCanXdr);
}

void Port::negotiate_rate() {
  using namespace port_info;
  const auto both_enable = [this](Field field, unsigned code) {
    return (get(info, field) & get(peer->info, field) & code) != 0;
  };
  const LinkRate limit = degraded_rate.value_or(cable_rate);
  rate = {1, &kSpeeds[0]};
  for (const unsigned lanes : kWidestFirst) {
    if (lanes <= limit.lanes && both_enable(kWidthEnabled, LinkRate{lanes, nullptr}.width_code()))
      rate.lanes = std::max(rate.lanes, lanes);
  }
  for (const Speed& speed : kSpeeds) {
    if (&speed <= limit.speed &&
        (speed.extended_code ? both_enable(kExtendedSpeedEnabled, speed.extended_code)
                             : both_enable(kSpeedEnabled, speed.code)))
      rate.speed = &speed;
  }
  show_rate(*this);
}

std::optional<uint8_t> Port::find_gid(const Gid& wanted) const {
  for (uint8_t index = 0; index < kGidsPerPort && wanted.guid() != Guid{}; ++index)
    if (gid(index) == wanted) return index;
  return std::nullopt;
}

std::optional<uint16_t> Port::match_pkey(PKey packet_pkey) const {
  for (unsigned index = 0; index < pkey_count(); ++index)
    if (pkeys_match(pkey(index), packet_pkey)) return index;
  return std::nullopt;
}

Header Port::reply_header(const Header& request) const {
  Header reply = request;
  std::swap(reply.slid, reply.dlid);
  std::swap(reply.source_qp, reply.destination_qp);
  if (const auto index = match_pkey(request.pkey)) reply.pkey = pkey(*index);
  if (request.has_grh) {
    reply.grh.dgid = request.grh.sgid;
    reply.grh.sgid = gid(find_gid(request.grh.dgid).value_or(0));
    reply.grh.hop_limit = 0xff;
  }
  return reply;
}

Port& Port::end_port() { return node.is_switch() ? node.ports.front() : *this; }

Node::Node(NodeType node_type, std::string node_name, Guid node_guid, unsigned external_ports)
    : type(node_type),
      name(std::move(node_name)),
      guid(node_guid),
      port_count(external_ports),
      system_guid(node_guid) {
  for (unsigned number = is_switch() ? 0 : 1; number <= port_count; ++number)
    ports.emplace_back(*this, number);
  if (!is_switch()) return;

  linear_table.assign(raw(kFirstMulticastLid), 0xff);
  set_multicast_capacity(kSwitchMlids);
  put(switch_info, switch_info::kLinearCap, linear_table.size());
  put(switch_info, switch_info::kEnforcementCap, kSwitchPKeys);
  put(switch_info, switch_info::kCanEnforceInbound, 1);
  put(switch_info, switch_info::kCanEnforceOutbound, 1);
  put(switch_info, switch_info::kEnhancedPort0, 1);
}

Port* Node::port(uint64_t number) {
  const unsigned first = ports.front().number;
  return number >= first && number <= port_count ? &ports[number - first] : nullptr;
}

void Node::set_multicast_capacity(unsigned mlids) {
  multicast_table.assign(port_count / 16 + 1, Bytes(round_up(2 * mlids, kBlockSize)));
  put(switch_info, switch_info::kMulticastCap, mlids);
}

}  // namespace ibpmd::sim
