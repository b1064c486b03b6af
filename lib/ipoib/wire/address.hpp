// The addresses that meet in IPoIB: IP, Ethernet, the 20-byte link address and multicast GIDs.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/ib/types.hpp"

namespace ibpmd::ipoib {

// An Ethernet address as a number: its first byte is bits 47 to 40.
enum class Mac : std::uint64_t {};

inline constexpr std::size_t kMacSize = 6;
inline constexpr Mac kNoMac{0};
inline constexpr Mac kBroadcastMac{0xffff'ffff'ffff};

[[nodiscard]] inline Mac load_mac(const std::uint8_t* from) noexcept {
  return Mac{std::uint64_t{load_be<std::uint16_t>(from)} << 32 | load_be<std::uint32_t>(from + 2)};
}

inline void store_mac(std::uint8_t* to, Mac mac) noexcept {
  store_be<std::uint16_t>(to, static_cast<std::uint16_t>(raw(mac) >> 32));
  store_be<std::uint32_t>(to + 2, static_cast<std::uint32_t>(raw(mac)));
}

[[nodiscard]] constexpr bool is_multicast(Mac mac) noexcept { return (raw(mac) >> 40 & 1) != 0; }

enum class Family : std::uint8_t { ipv4, ipv6 };

// IPv4 is held in its mapped form, ::ffff:a.b.c.d.
struct IpAddress {
  std::array<std::uint8_t, 16> bytes{};

  [[nodiscard]] static IpAddress ipv4(std::uint32_t number) noexcept {
    IpAddress address;
    address.bytes[10] = address.bytes[11] = 0xff;
    store_be<std::uint32_t>(&address.bytes[12], number);
    return address;
  }
  // From 4 or 16 bytes of a packet.
  [[nodiscard]] static IpAddress read(Family family, const std::uint8_t* from) noexcept {
    return family == Family::ipv4 ? ipv4(load_be<std::uint32_t>(from)) : load<IpAddress>(from);
  }

  [[nodiscard]] std::uint64_t high() const noexcept { return load_be<std::uint64_t>(&bytes[0]); }
  [[nodiscard]] std::uint64_t low() const noexcept { return load_be<std::uint64_t>(&bytes[8]); }
  [[nodiscard]] std::uint32_t low32() const noexcept { return load_be<std::uint32_t>(&bytes[12]); }
  [[nodiscard]] bool is_ipv4() const noexcept { return high() == 0 && low() >> 32 == 0xffff; }
  [[nodiscard]] Family family() const noexcept { return is_ipv4() ? Family::ipv4 : Family::ipv6; }
  [[nodiscard]] bool is_unspecified() const noexcept {
    return is_ipv4() ? low32() == 0 : (high() | low()) == 0;
  }
  [[nodiscard]] bool is_multicast() const noexcept {
    return is_ipv4() ? bytes[12] >> 4 == 0xe : bytes[0] == 0xff;
  }
  [[nodiscard]] bool is_broadcast() const noexcept { return is_ipv4() && low32() == UINT32_MAX; }
  [[nodiscard]] bool is_unicast() const noexcept {
    return !is_unspecified() && !is_multicast() && !is_broadcast();
  }
  [[nodiscard]] bool is_link_local() const noexcept {
    return is_ipv4() ? low32() >> 16 == 0xa9fe : high() >> 54 == 0xfe80 >> 6;
  }

  auto operator<=>(const IpAddress&) const = default;
};

// An address of ours, and the length of its subnet's prefix (at most 32 for IPv4).
struct IpPrefix {
  IpAddress address;
  std::uint8_t length = 0;

  [[nodiscard]] bool contains(const IpAddress& other) const noexcept;
  [[nodiscard]] bool has_broadcast_address(const IpAddress& other) const noexcept;

  bool operator==(const IpPrefix&) const = default;
};

// The first of the 20 bytes holds flags. Ours are zero. A peer's do not identify it, but it expects
// to see them again in a reply.
struct LinkAddress {
  static constexpr std::size_t kSize = 20;

  Qpn qpn{};
  Gid gid;
  std::uint8_t flags = 0;

  [[nodiscard]] static LinkAddress read(const std::uint8_t* from) noexcept {
    return {Qpn{load_be<std::uint32_t>(from) & 0xffffffU}, load<Gid>(from + 4), from[0]};
  }
  void write(std::uint8_t* to) const noexcept {
    store_be<std::uint32_t>(to, std::uint32_t{flags} << 24 | raw(qpn));
    store(to + 4, gid);
  }

  bool operator==(const LinkAddress& other) const noexcept {
    return qpn == other.qpn && gid == other.gid;
  }
};

// The same in every process and release, because MAC addresses are made from it.
[[nodiscard]] constexpr std::uint64_t hash_words(std::uint64_t high, std::uint64_t low) noexcept {
  const auto mix = [](std::uint64_t word) {
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    return word ^ word >> 32;
  };
  return mix(mix(high + 1) ^ low);
}
[[nodiscard]] inline std::uint64_t hash_of(const IpAddress& address) noexcept {
  return hash_words(address.high(), address.low());
}

// 02:…, the MAC that a port has until it is given another.
[[nodiscard]] Mac default_mac(Guid port, PKey pkey, std::uint8_t id) noexcept;

// 06:00:a:b:c:d.
[[nodiscard]] constexpr Mac ipv4_neighbour_mac(std::uint32_t address) noexcept {
  return Mac{0x0600'0000'0000U | address};
}
// 0a:…, from 40 bits of a hash of the address.
[[nodiscard]] constexpr Mac ipv6_neighbour_mac(std::uint64_t hash) noexcept {
  return Mac{0x0a00'0000'0000U | (hash & 0xff'ffff'ffffU)};
}
// 0e:PP:PP:01:LL:LL, a sender of which only the LID is known. The 01 keeps these away from the
// table slots that the commonest IPv4 subnets take.
[[nodiscard]] constexpr Mac stranger_mac(PKey pkey, Lid lid) noexcept {
  return Mac{0x0e00'0001'0000U | std::uint64_t{partition_of(pkey)} << 24 | raw(lid)};
}
[[nodiscard]] constexpr bool is_ipv4_neighbour(Mac mac) noexcept { return raw(mac) >> 32 == 0x600; }
[[nodiscard]] constexpr bool is_ipv6_neighbour(Mac mac) noexcept { return raw(mac) >> 40 == 0x0a; }
[[nodiscard]] constexpr bool is_stranger(Mac mac, PKey pkey) noexcept {
  return raw(mac) >> 16 == raw(stranger_mac(pkey, Lid{})) >> 16;
}

// What Ethernet would use for a multicast address. The broadcast MAC for any other.
[[nodiscard]] Mac group_mac(const IpAddress& group) noexcept;
// The likeliest groups behind a multicast MAC, which holds too few bits to tell.
[[nodiscard]] std::vector<IpAddress> guess_groups(Mac mac);

[[nodiscard]] Gid broadcast_mgid(PKey pkey) noexcept;
// The broadcast group's, for an address that is not multicast.
[[nodiscard]] Gid mgid_of(const IpAddress& group, PKey pkey) noexcept;

// 224.0.0.1 or ff02::1.
[[nodiscard]] IpAddress all_nodes(Family family) noexcept;
[[nodiscard]] IpAddress solicited_node(const IpAddress& address) noexcept;

[[nodiscard]] std::string to_string(Mac mac);
[[nodiscard]] std::string to_string(const IpAddress& address);
[[nodiscard]] std::string to_string(const IpPrefix& prefix);
// All 20 bytes, as `ip link` shows them.
[[nodiscard]] std::string to_string(const LinkAddress& address);

[[nodiscard]] std::optional<IpAddress> parse_ip(std::string_view text);
// ADDRESS/LENGTH, with a unicast address.
[[nodiscard]] std::optional<IpPrefix> parse_prefix(std::string_view text);

}  // namespace ibpmd::ipoib
