#include "ibpmd/sim/fabric/pma.hpp"

#include <algorithm>

namespace ibpmd::sim {
namespace {

enum PerformanceAttribute : unsigned {
  kClassPortInfo = 0x01,
  kPortCounters = 0x12,
  kPortCountersExtended = 0x1d
};

constexpr Field kVersions{0, 16}, kPerformanceCapabilities{16, 16}, kPortSelect{8, 8},
    kCounterSelect{16, 16};
constexpr unsigned kHasExtendedCounters = 1U << 9;

struct Slot {
  Counter counter;
  Field field;
  unsigned select_bit;
};

constexpr Slot kBasicSlots[] = {
    {kLinkDowned, {56, 8}, 2},           {kRelayErrors, {96, 16}, 5},
    {kXmitDiscards, {112, 16}, 6},       {kXmitConstraintErrors, {128, 8}, 7},
    {kRcvConstraintErrors, {136, 8}, 8}, {kXmitWords, {192, 32}, 12},
    {kRcvWords, {224, 32}, 13},          {kXmitPackets, {256, 32}, 14},
    {kRcvPackets, {288, 32}, 15},
};

constexpr Slot kExtendedSlots[] = {
    {kXmitWords, {64, 64}, 0},      {kRcvWords, {128, 64}, 1},     {kXmitPackets, {192, 64}, 2},
    {kRcvPackets, {256, 64}, 3},    {kUnicastXmit, {320, 64}, 4},  {kUnicastRcv, {384, 64}, 5},
    {kMulticastXmit, {448, 64}, 6}, {kMulticastRcv, {512, 64}, 7},
};

mad::Status serve_counters(Port& arrival, std::span<const Slot> slots, bool is_set, ByteSpan data) {
  const auto number = get(data, kPortSelect);  // Tools ask an adapter for port 0 by default.
  Port* port = number == 0 ? &arrival : arrival.node.port(number);
  if (!port) return mad::kInvalidField;
  const auto to_clear = is_set ? get(data, kCounterSelect) : 0;
  std::ranges::fill(data.subspan(4), 0);
  for (const Slot& slot : slots) {
    if (to_clear >> slot.select_bit & 1) port->counters[slot.counter] = 0;
    put(data, slot.field,
        std::min(port->counters[slot.counter], slot.field.max()));  // counters saturate
  }
  return mad::kOk;
}

}  // namespace

mad::Status serve_performance_request(Port& arrival, ByteSpan mad) {
  const ByteSpan data = mad.subspan(64);
  const bool is_set = get(mad, mad::kMethod) == mad::kSet;
  switch (get(mad, mad::kAttribute)) {
    case kClassPortInfo:
      std::ranges::fill(data, 0);
      put(data, kVersions, 0x0101);
      put(data, kPerformanceCapabilities, kHasExtendedCounters);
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
