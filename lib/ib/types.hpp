// InfiniBand's vocabulary. Numbers are in host order, and one kind does not convert to another.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <type_traits>

#include "ibpmd/base/bytes.hpp"

namespace ibpmd {

enum class Lid : std::uint16_t {};
enum class Qpn : std::uint32_t {};
enum class PKey : std::uint16_t {};
enum class QKey : std::uint32_t {};
enum class Guid : std::uint64_t {};

// The codes that management datagrams and verbs both use.
enum class Mtu : std::uint8_t { k256 = 1, k512, k1024, k2048, k4096 };

template <class Enum>
[[nodiscard]] constexpr std::underlying_type_t<Enum> raw(Enum value) noexcept {
  return static_cast<std::underlying_type_t<Enum>>(value);
}

inline constexpr Lid kFirstMulticastLid{0xc000};
inline constexpr Lid kPermissiveLid{0xffff};
inline constexpr Qpn kMulticastQpn{0xffffff};
inline constexpr PKey kDefaultPKey{0xffff};
inline constexpr std::size_t kGrhSize = 40;

[[nodiscard]] constexpr bool is_unicast(Lid lid) noexcept {
  return lid != Lid{0} && lid < kFirstMulticastLid;
}
[[nodiscard]] constexpr bool is_multicast(Lid lid) noexcept {
  return lid >= kFirstMulticastLid && lid != kPermissiveLid;
}

// A P_Key is 15 bits that name a partition, and one that marks a full member.
[[nodiscard]] constexpr std::uint16_t partition_of(PKey key) noexcept { return raw(key) & 0x7fffU; }
[[nodiscard]] constexpr bool is_full_member(PKey key) noexcept { return (raw(key) & 0x8000U) != 0; }
[[nodiscard]] constexpr PKey as_full_member(PKey key) noexcept {
  return PKey{static_cast<std::uint16_t>(raw(key) | 0x8000U)};
}

// 0 for a code that names no MTU.
[[nodiscard]] constexpr unsigned bytes_in(Mtu mtu) noexcept {
  return mtu >= Mtu::k256 && mtu <= Mtu::k4096 ? 128U << raw(mtu) : 0;
}

struct Gid {
  std::array<std::uint8_t, 16> bytes{};

  [[nodiscard]] static Gid from(std::uint64_t prefix, Guid guid) noexcept {
    Gid gid;
    store_be<std::uint64_t>(gid.bytes.data(), prefix);
    store_be<std::uint64_t>(gid.bytes.data() + 8, raw(guid));
    return gid;
  }

  [[nodiscard]] std::uint64_t prefix() const noexcept {
    return load_be<std::uint64_t>(bytes.data());
  }
  [[nodiscard]] Guid guid() const noexcept {
    return Guid{load_be<std::uint64_t>(bytes.data() + 8)};
  }
  [[nodiscard]] constexpr bool is_multicast() const noexcept { return bytes[0] == 0xff; }

  auto operator<=>(const Gid&) const = default;
};

// How to reach a port or a multicast group: what an address handle is made from.
struct Path {
  Gid dgid;
  Lid dlid{};
  Mtu mtu{};
  std::uint8_t sl = 0;
  std::uint8_t rate = 0;  // The SA's code, which is also that of enum ibv_rate.
  std::uint8_t traffic_class = 0;
  std::uint8_t hop_limit = 0;
  std::uint32_t flow_label = 0;

  bool operator==(const Path&) const = default;
};

}  // namespace ibpmd
