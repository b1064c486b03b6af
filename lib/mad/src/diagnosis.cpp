#include "ibpmd/mad/diagnosis.hpp"

#include <fmt/core.h>

#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/sa.hpp"

namespace ibpmd::mad {
namespace {

// The SA's rate codes are in no order. 0 for a code that is not known.
std::uint32_t mbps_of_rate_code(std::uint8_t code) {
  constexpr auto kMbps = std::to_array<std::uint32_t>(
      {0,       0,       2'500,  10'000,  30'000,  5'000,   20'000,   40'000,  60'000,
       80'000,  120'000, 14'000, 56'000,  112'000, 168'000, 25'000,   100'000, 200'000,
       300'000, 28'000,  50'000, 400'000, 600'000, 800'000, 1'200'000});
  return code < kMbps.size() ? kMbps[code] : 0;
}

// Of a group that exists.
std::optional<Diagnosis> find_mismatch(const McMemberRecord& group, const McMemberRecord& asked,
                                       std::uint64_t mask, const LinkLimits& link) {
  if (bytes_in(group.mtu) > bytes_in(link.mtu)) {
    return Diagnosis{fmt::format("the group's MTU is {}, and the port's link has only {}",
                                 bytes_in(group.mtu), bytes_in(link.mtu)),
                     fmt::format("raise the link's MTU, or set mtu={} for the partition in the "
                                 "subnet manager and restart that",
                                 raw(link.mtu))};
  }
  if (const std::uint32_t needed = mbps_of_rate_code(group.rate); needed > link.mbps) {
    return Diagnosis{fmt::format("the group's rate is {} Gb/s, and the port's link has only {}",
                                 needed / 1000.0, link.mbps / 1000.0),
                     "check the link's width and speed, or lower rate= for the partition in the "
                     "subnet manager and restart that"};
  }
  struct Parameter {
    std::string_view name;
    std::uint64_t bits;
    std::uint32_t of_group, as_asked;
  };
  using Member = McMemberRecord;
  for (const Parameter& each : std::to_array<Parameter>({
           {"Q_Key", Member::kQKey, raw(group.qkey), raw(asked.qkey)},
           {"MTU", Member::kMtu, bytes_in(group.mtu), bytes_in(asked.mtu)},
           {"rate code", Member::kRate, group.rate, asked.rate},
           {"SL", Member::kSl, group.sl, asked.sl},
           {"traffic class", Member::kTrafficClass, group.traffic_class, asked.traffic_class},
           {"flow label", Member::kFlowLabel, group.flow_label, asked.flow_label},
           {"hop limit", Member::kHopLimit, group.hop_limit, asked.hop_limit},
       })) {
    if ((mask & each.bits) == 0 || each.of_group == each.as_asked) continue;
    return Diagnosis{fmt::format("the group exists with {} {}, and the join asks for {}", each.name,
                                 each.of_group, each.as_asked),
                     "have whoever made the group give it the broadcast group's parameters"};
  }
  return std::nullopt;
}

bool is_ipoib_broadcast(const Gid& mgid) {
  return (mgid.prefix() >> 32 & 0xffff) == 0x401b && mgid.guid() == Guid{0xffff'ffff};
}

}  // namespace

std::optional<Diagnosis> diagnose_port(PortState state, std::uint8_t physical_state) {
  constexpr std::uint8_t kDisabled = 3, kTraining = 4, kErrorRecovery = 6;
  if (state >= PortState::kActive) return std::nullopt;
  if (state == PortState::kArmed) {
    return Diagnosis{"a subnet manager has configured the InfiniBand port, but not activated it",
                     "see that manager's log"};
  }
  if (state == PortState::kInit) {
    return Diagnosis{"no subnet manager has configured the InfiniBand port",
                     "start opensm on one host, or enable a switch's subnet manager"};
  }
  if (physical_state == kDisabled) {
    return Diagnosis{"the InfiniBand port is down, because it is disabled",
                     "enable it with 'ibportstate -D 0 PORT enable'"};
  }
  if (physical_state == kTraining || physical_state == kErrorRecovery) {
    return Diagnosis{"the InfiniBand port is down, and its link does not finish training",
                     "try another cable, and check that both ends allow a common speed and width"};
  }
  return Diagnosis{"the InfiniBand port is down, and finds no port at the far end",
                   "check its cable, and that the switch port is on and enabled"};
}

Diagnosis diagnose_partition(PKey wanted, Guid port, std::span<const PKey> pkey_table) {
  constexpr unsigned kMostNamed = 6;
  std::string present;
  unsigned count = 0;
  for (const PKey key : pkey_table) {
    if (partition_of(key) == 0 || ++count > kMostNamed) continue;
    present += (present.empty() ? "" : ", ") + to_string(key);
  }
  if (count > kMostNamed) present += fmt::format(" and {} more", count - kMostNamed);
  return {fmt::format("the port is not in partition {}: its P_Key table has {}", to_string(wanted),
                      count == 0 ? "no entry" : present),
          fmt::format("use one of those, or add GUID {} to the partition in the subnet manager's "
                      "partitions.conf",
                      to_string(port))};
}

std::optional<Query<McMemberRecord>> question_after(const Request& join, const Failure& failure) {
  const auto asked = decode<McMemberRecord>(join.payload);
  if (!asked || failure.kind != Failure::Kind::kRefused ||
      (failure.status != kSaInvalidRequest && failure.status != kSaTooFewComponents)) {
    return std::nullopt;
  }
  // Not a table query, which some SAs drop.
  return sa::get(McMemberRecord{.mgid = asked->mgid}, McMemberRecord::kMgid);
}

Diagnosis diagnose_join(const Request& join, const Failure& failure, const LinkLimits& link,
                        const std::optional<Reply<McMemberRecord>>& group) {
  if (failure.kind == Failure::Kind::kTimeout) {
    return {failure.message, "see with sminfo whether a subnet manager runs, and restart it"};
  }
  if (failure.kind != Failure::Kind::kRefused) {
    return {failure.message, "if that lasts, see the subnet manager's log"};
  }
  if (failure.status == kSaNoResources) {
    return {failure.message, "use fewer groups, or have the subnet manager give them shared MLIDs"};
  }
  if (failure.status == kSaDenied) {
    return {failure.message, "allow this port to join and create groups in the subnet manager"};
  }
  const McMemberRecord asked = decode<McMemberRecord>(join.payload).value_or(McMemberRecord{});
  if (group && *group) {
    if (auto mismatch = find_mismatch(**group, asked, join.component_mask, link)) return *mismatch;
  }
  const bool absent = group && !*group && group->error().status == kSaNoRecords;
  if (absent && is_ipoib_broadcast(asked.mgid)) {
    return {fmt::format("partition {} has no IPoIB broadcast group", to_string(asked.pkey)),
            "mark the partition 'ipoib' in the subnet manager's partitions.conf"};
  }
  if (absent) {
    return {"the group does not exist, and the SA does not create it: " + failure.message,
            "see the subnet manager's log"};
  }
  return {failure.message, "the subnet manager's log gives the reason"};
}

}  // namespace ibpmd::mad
