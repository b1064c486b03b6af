// Why a packet was not sent or delivered.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ibpmd::ipoib {

enum class Drop : std::uint8_t {
  too_short,        // It ends inside its headers.
  malformed,        // A wrong IP version or length; ARP or ND that breaks its format.
  ether_type,       // Not IPv4, IPv6 or ARP.
  own_echo,         // Our own multicast, which the adapter loops back.
  not_subscribed,   // Multicast for a group that we did not ask for.
  answered,         // No loss: a request for an address of ours, which the driver answers.
  over_path_mtu,    // Longer than the path or the group carries.
  reflected,        // Addressed to ourselves, or a received broadcast being sent back.
  link_down,        // The broadcast group is not joined.
  unresolved,       // Nobody answered for the next hop.
  no_path,          // The SA gave no path to the next hop.
  no_listeners,     // The group does not exist.
  no_group,         // The group could not be joined, or there is no room for it.
  backlog_full,     // Too much is already waiting for resolution.
  neighbours_full,  // Too many neighbours are known, or being resolved.
};

struct DropInfo {
  std::string_view name;  // Stable: counters are named after it.
  bool inbound;           // The directions in which it can happen.
  bool outbound;
};

// Indexed by Drop.
inline constexpr auto kDrops = std::to_array<DropInfo>({
    {"too_short", true, true},
    {"malformed", true, true},
    {"ether_type", true, true},
    {"own_echo", true, false},
    {"not_subscribed", true, false},
    {"answered", true, false},
    {"over_path_mtu", false, true},
    {"reflected", false, true},
    {"link_down", false, true},
    {"unresolved", false, true},
    {"no_path", false, true},
    {"no_listeners", false, true},
    {"no_group", false, true},
    {"backlog_full", false, true},
    {"neighbours_full", false, true},
});
static_assert(kDrops.size() == static_cast<std::size_t>(Drop::neighbours_full) + 1);

[[nodiscard]] constexpr std::string_view name_of(Drop reason) noexcept {
  return kDrops[static_cast<std::size_t>(reason)].name;
}

}  // namespace ibpmd::ipoib
