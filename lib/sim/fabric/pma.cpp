#include "ibpmd/sim/fabric/pma.hpp"

#include <algorithm>

#include "ibpmd/sim/fabric/text.hpp"

namespace ibpmd::sim {
namespace {

enum PerformanceAttribute : unsigned {
  kClassPortInfo = 0x01,
  kPortCounters = 0x12,
  kPortCountersExtended = 0x1d
};

constexpr Field kVersions{0, 16}, kPerformanceCapabilities{16, 16}, kPortSelect{8, 8},
    kCounterSelect{16, 16}, kCounterSelect2{144, 8};
constexpr unsigned kHasAllPortSelect = 1U << 8, kHasExtendedCounters = 1U << 9,
                   kHasXmitWait = 1U << 12, kAllPorts = 0xff;

struct Slot {
  Counter counter;
  Field field;
  unsigned select_bit;  // From 16 on, of CounterSelect2.
  std::string_view error_name{};
};

constexpr Slot kBasicSlots[] = {
    {kSymbolErrors, {32, 16}, 0, "SymbolErrorCounter"},
    {kLinkErrorRecoveries, {48, 8}, 1, "LinkErrorRecoveryCounter"},
    {kLinkDowned, {56, 8}, 2, "LinkDownedCounter"},
    {kRcvErrors, {64, 16}, 3, "PortRcvErrors"},
    {kRcvRemotePhysicalErrors, {80, 16}, 4, "PortRcvRemotePhysicalErrors"},
    {kRelayErrors, {96, 16}, 5, "PortRcvSwitchRelayErrors"},
    {kXmitDiscards, {112, 16}, 6, "PortXmitDiscards"},
    {kXmitConstraintErrors, {128, 8}, 7, "PortXmitConstraintErrors"},
    {kRcvConstraintErrors, {136, 8}, 8, "PortRcvConstraintErrors"},
    {kLinkIntegrityErrors, {152, 4}, 9, "LocalLinkIntegrityErrors"},
    {kBufferOverruns, {156, 4}, 10, "ExcessiveBufferOverrunErrors"},
    {kVl15Dropped, {176, 16}, 11, "VL15Dropped"},
    {kXmitWords, {192, 32}, 12},
    {kRcvWords, {224, 32}, 13},
    {kXmitPackets, {256, 32}, 14},
    {kRcvPackets, {288, 32}, 15},
    {kXmitWait, {320, 32}, 16, "PortXmitWait"},
};

constexpr Slot kExtendedSlots[] = {
    {kXmitWords, {64, 64}, 0},      {kRcvWords, {128, 64}, 1},     {kXmitPackets, {192, 64}, 2},
    {kRcvPackets, {256, 64}, 3},    {kUnicastXmit, {320, 64}, 4},  {kUnicastRcv, {384, 64}, 5},
    {kMulticastXmit, {448, 64}, 6}, {kMulticastRcv, {512, 64}, 7},
};

std::vector<Port*> selected_ports(Port& arrival, uint64_t number) {
  std::vector<Port*> ports;
  if (number == 0) return {&arrival};  // Tools ask an adapter for port 0 by default.
  for (Port& port : arrival.node.ports)
    if (port.number == number || (number == kAllPorts && port.node.is_switch()))
      ports.push_back(&port);
  return ports;
}

mad::Status serve_counters(Port& arrival, std::span<const Slot> slots, bool is_set, ByteSpan data) {
  const std::vector<Port*> ports = selected_ports(arrival, get(data, kPortSelect));
  if (ports.empty()) return mad::kInvalidField;
  const auto to_clear = is_set ? get(data, kCounterSelect) | get(data, kCounterSelect2) << 16 : 0;
  std::ranges::fill(data.subspan(4), 0);
  for (const Slot& slot : slots) {
    uint64_t sum = 0;
    for (Port* port : ports) {
      if (to_clear >> slot.select_bit & 1) port->counters[slot.counter] = 0;
      sum += port->counters[slot.counter];
    }
    put(data, slot.field, std::min(sum, slot.field.max()));  // counters saturate
  }
  return mad::kOk;
}

}  // namespace

Counter error_counter_named(const std::string& name) {
  Words names;
  for (const Slot& slot : kBasicSlots) {
    if (slot.error_name.empty()) continue;
    if (cli::lower_case(slot.error_name) == cli::lower_case(name)) return slot.counter;
    names.emplace_back(slot.error_name);
  }
  fail("there is no error counter '{}'; there are {}", cli::excerpt(name), cli::join(names, ", "));
}

mad::Status serve_performance_request(Port& arrival, ByteSpan mad) {
  const ByteSpan data = mad.subspan(64);
  const bool is_set = get(mad, mad::kMethod) == mad::kSet;
  switch (get(mad, mad::kAttribute)) {
    case kClassPortInfo:
      std::ranges::fill(data, 0);
      put(data, kVersions, 0x0101);
      put(data, kPerformanceCapabilities,
          kHasExtendedCounters | kHasXmitWait | (arrival.node.is_switch() ? kHasAllPortSelect : 0));
      return mad::kOk;
    case kPortCounters:
      return serve_counters(arrival, kBasicSlots, is_set, data);
    case kPortCountersExtended:
      return serve_counters(arrival, kExtendedSlots, is_set, data);
    default:
      return mad::kUnsupportedAttribute;
  }
}

}  // namespace ibpmd::sim
