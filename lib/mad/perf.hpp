// Queries for a node's performance management agent.
#pragma once

#include "ibpmd/mad/attributes.hpp"

namespace ibpmd::mad::perf {

// Bits of the agent's ClassPortInfo::capability_mask, and the last of its capability_mask2.
inline constexpr std::uint16_t kHasAllPortSelect = 1U << 8, kHasExtendedCounters = 3U << 9,
                               kHasXmitWait = 1U << 12;
inline constexpr std::uint32_t kHasExtendedErrors = 1U << 1;

// With kHasAllPortSelect, the sum over a switch's ports.
inline constexpr std::uint8_t kAllPorts = 0xff;

enum class Counters : std::uint8_t { kErrors, kAll };

// For PortCounters and PortCountersExtended; and ClassPortInfo, which takes no port.
template <class Attribute>
[[nodiscard]] Query<Attribute> get(const Address& node, std::uint8_t port = 0) {
  return {
      {.to = node, .mgmt_class = Class::kPerf, .attribute = Attribute::kId, .payload = {0, port}},
      read_attribute<Attribute>};
}

// The requests that set a port's counters to zero: one for each width that the agent has.
[[nodiscard]] inline std::vector<Query<std::monostate>> clear(const Address& node,
                                                              std::uint8_t port,
                                                              const ClassPortInfo& agent,
                                                              Counters which) {
  constexpr std::size_t kSelectAt = 2, kSelect2At = 18, kExtendedSelect2At = 4;
  const bool traffic = which == Counters::kAll;
  const bool waits = (agent.capability_mask & kHasXmitWait) != 0;
  const bool wide_errors = (agent.capability_mask2 & kHasExtendedErrors) != 0;
  std::vector<Query<std::monostate>> queries;
  const auto add = [&](Request request, std::uint16_t select) -> Bytes& {
    request.method = Method::kSet;
    request.payload.resize(kSelect2At + 1);
    store_be<std::uint16_t>(&request.payload[kSelectAt], select);
    queries.push_back({std::move(request), [](const Response&) { return std::monostate{}; }});
    return queries.back().request.payload;
  };
  add(get<PortCounters>(node, port).request, traffic ? 0xffff : 0x0fff)[kSelect2At] = waits ? 1 : 0;
  if ((agent.capability_mask & kHasExtendedCounters) != 0 && (traffic || wide_errors)) {
    const bool has_multicast = (agent.capability_mask & 1U << 9) != 0;
    Bytes& payload = add(get<PortCountersExtended>(node, port).request,
                         traffic ? (has_multicast ? 0xff : 0x0f) : 0);
    if (wide_errors) store_be<std::uint32_t>(&payload[kExtendedSelect2At], waits ? 0x1fff : 0x0fff);
  }
  return queries;
}

}  // namespace ibpmd::mad::perf
