#include "ibpmd/ipoib/wire/address.hpp"

#include <fmt/core.h>

#include "ibpmd/ib/text.hpp"

namespace ibpmd::ipoib {
namespace {

constexpr std::uint64_t kLinkScope = 0xff02ULL << 48;
constexpr std::uint64_t kSolicitedNodes = 0x1'ff00'0000;

IpAddress from_halves(std::uint64_t high, std::uint64_t low) noexcept {
  IpAddress address;
  store_be<std::uint64_t>(&address.bytes[0], high);
  store_be<std::uint64_t>(&address.bytes[8], low);
  return address;
}

// ff12:SSSS:PPPP, then 80 bits of the group (RFC 4391, section 4).
Gid make_mgid(Family family, PKey pkey, std::uint64_t high, std::uint64_t low) noexcept {
  const std::uint64_t signature = family == Family::ipv4 ? 0xff12'401b : 0xff12'601b;
  const std::uint64_t key = raw(as_full_member(pkey));
  return Gid::from(signature << 32 | key << 16 | (high & 0xffff), Guid{low});
}

std::string with_colons(ByteView bytes) {
  std::string text;
  for (const std::uint8_t byte : bytes) text += fmt::format(":{:02x}", byte);
  return text.substr(1);
}

}  // namespace

bool IpPrefix::contains(const IpAddress& other) const noexcept {
  if (address.family() != other.family()) return false;
  const std::uint64_t high = address.high() ^ other.high();
  const int equal_bits =
      high != 0 ? std::countl_zero(high) : 64 + std::countl_zero(address.low() ^ other.low());
  return equal_bits >= length + (address.is_ipv4() ? 96 : 0);
}

bool IpPrefix::has_broadcast_address(const IpAddress& other) const noexcept {
  // Subnets of one or two addresses have none (RFC 3021).
  return address.is_ipv4() && other.is_ipv4() && length < 31 &&
         other.low32() == (address.low32() | UINT32_MAX >> length);
}

Mac default_mac(Guid port, PKey pkey, std::uint8_t id) noexcept {
  const std::uint64_t hash = hash_words(raw(port), std::uint64_t{partition_of(pkey)} << 8 | id);
  return Mac{0x0200'0000'0000U | hash >> 24};
}

Mac group_mac(const IpAddress& group) noexcept {
  if (!group.is_multicast()) return kBroadcastMac;
  return group.is_ipv4() ? Mac{0x0100'5e00'0000U | (group.low32() & 0x7f'ffffU)}
                         : Mac{0x3333'0000'0000U | group.low32()};
}

std::vector<IpAddress> guess_groups(Mac mac) {
  const auto low = static_cast<std::uint32_t>(raw(mac));
  if (raw(mac) >> 23 == 0x0100'5e00'0000U >> 23) {
    const std::uint32_t bits = low & 0x7f'ffffU;
    return {IpAddress::ipv4(0xe000'0000 | bits), IpAddress::ipv4(0xef00'0000 | bits),
            IpAddress::ipv4(0xef80'0000 | bits)};
  }
  if (raw(mac) >> 32 != 0x3333) return {};
  return {from_halves(kLinkScope, low >> 24 == 0xff ? kSolicitedNodes | low : low)};
}

Gid broadcast_mgid(PKey pkey) noexcept { return make_mgid(Family::ipv4, pkey, 0, UINT32_MAX); }

Gid mgid_of(const IpAddress& group, PKey pkey) noexcept {
  if (!group.is_multicast()) return broadcast_mgid(pkey);
  return group.is_ipv4() ? make_mgid(Family::ipv4, pkey, 0, group.low32() & 0x0fff'ffffU)
                         : make_mgid(Family::ipv6, pkey, group.high(), group.low());
}

IpAddress all_nodes(Family family) noexcept {
  return family == Family::ipv4 ? IpAddress::ipv4(0xe000'0001) : from_halves(kLinkScope, 1);
}

IpAddress solicited_node(const IpAddress& address) noexcept {
  return from_halves(kLinkScope, kSolicitedNodes | address.low32());
}

std::string to_string(Mac mac) {
  std::array<std::uint8_t, kMacSize> bytes{};
  store_mac(bytes.data(), mac);
  return with_colons(bytes);
}

std::string to_string(const IpAddress& address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return address.is_ipv4() ? inet_ntop(AF_INET, &address.bytes[12], text.data(), text.size())
                           : inet_ntop(AF_INET6, address.bytes.data(), text.data(), text.size());
}

std::string to_string(const IpPrefix& prefix) {
  return fmt::format("{}/{}", to_string(prefix.address), prefix.length);
}

std::string to_string(const LinkAddress& address) {
  std::array<std::uint8_t, LinkAddress::kSize> bytes{};
  address.write(bytes.data());
  return with_colons(bytes);
}

std::optional<IpAddress> parse_ip(std::string_view text) {
  const std::string terminated{text};
  IpAddress address = IpAddress::ipv4(0);
  if (inet_pton(AF_INET, terminated.c_str(), &address.bytes[12]) == 1) return address;
  if (inet_pton(AF_INET6, terminated.c_str(), address.bytes.data()) == 1 && !address.is_ipv4()) {
    return address;
  }
  return std::nullopt;
}

std::optional<IpPrefix> parse_prefix(std::string_view text) {
  const std::size_t slash = text.find('/');
  if (slash == std::string_view::npos) return std::nullopt;
  const auto address = parse_ip(text.substr(0, slash));
  if (!address || !address->is_unicast()) return std::nullopt;
  const auto length = parse_number(text.substr(slash + 1), address->is_ipv4() ? 32 : 128);
  if (!length) return std::nullopt;
  return IpPrefix{*address, static_cast<std::uint8_t>(*length)};
}

}  // namespace ibpmd::ipoib
