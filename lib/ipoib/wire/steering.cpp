#include "ibpmd/ipoib/wire/steering.hpp"

#include <algorithm>

namespace ibpmd::ipoib {
namespace {

constexpr std::array<std::uint8_t, 4> kSteeringMagic{'I', 'B', 'Q', 'S'};
constexpr std::uint8_t kSteeringVersion = 1;

constexpr std::size_t kVersionAt = 4;
constexpr std::size_t kQpCountAt = 5;
constexpr std::size_t kHashTypesAt = 6;
constexpr std::size_t kPatternSizeAt = 8;
constexpr std::size_t kKeyAt = 10;
constexpr std::size_t kQpnsAt = kKeyAt + Steering::kKeySize;
constexpr std::size_t kQpnSize = 3;

}  // namespace

bool Steering::is_at(ByteView bytes) noexcept {
  return bytes.size() >= kSteeringMagic.size() &&
         std::ranges::equal(bytes.first(kSteeringMagic.size()), kSteeringMagic);
}

std::optional<Steering> Steering::parse(ByteView bytes) {
  if (bytes.size() < kQpnsAt || !is_at(bytes) || bytes[kVersionAt] != kSteeringVersion) {
    return std::nullopt;
  }
  const std::size_t qps = bytes[kQpCountAt];
  const std::size_t entries = load_be<std::uint16_t>(&bytes[kPatternSizeAt]);
  const std::size_t pattern_at = kQpnsAt + qps * kQpnSize;
  if (qps == 0 || qps > kMostQps || entries == 0 || entries > kTableSize ||
      bytes.size() < pattern_at + entries) {
    return std::nullopt;
  }
  Steering steering;
  steering.hash_types = load_be<std::uint16_t>(&bytes[kHashTypesAt]) & kKnownHashTypes;
  std::copy_n(&bytes[kKeyAt], kKeySize, steering.key.begin());
  for (std::size_t at = kQpnsAt; at != pattern_at; at += kQpnSize) {
    const Qpn qpn{std::uint32_t{bytes[at]} << 16 | load_be<std::uint16_t>(&bytes[at + 1])};
    // QPs 0 and 1 are for management.
    if (raw(qpn) <= 1 || qpn == kMulticastQpn) return std::nullopt;
    steering.qpns.push_back(qpn);
  }
  const ByteView pattern = bytes.subspan(pattern_at, entries);
  if (std::ranges::max(pattern) >= qps) return std::nullopt;
  steering.pattern.assign(pattern.begin(), pattern.end());
  return steering;
}

Bytes Steering::to_bytes() const {
  Bytes bytes(kQpnsAt + qpns.size() * kQpnSize + pattern.size());
  store(bytes.data(), kSteeringMagic);
  bytes[kVersionAt] = kSteeringVersion;
  bytes[kQpCountAt] = static_cast<std::uint8_t>(qpns.size());
  store_be<std::uint16_t>(&bytes[kHashTypesAt], hash_types);
  store_be<std::uint16_t>(&bytes[kPatternSizeAt], pattern.size());
  store(&bytes[kKeyAt], key);
  std::size_t at = kQpnsAt;
  for (const Qpn qpn : qpns) {
    bytes[at] = static_cast<std::uint8_t>(raw(qpn) >> 16);
    store_be<std::uint16_t>(&bytes[at + 1], raw(qpn));
    at += kQpnSize;
  }
  std::ranges::copy(pattern, &bytes[at]);
  return bytes;
}

void Steering::set_table(const Table& table) {
  const auto* end = table.begin() + 1;
  while (!std::equal(end, table.end(), table.begin())) ++end;
  pattern.assign(table.begin(), end);
}

Steering::Table Steering::table() const noexcept {
  Table entries{};
  for (std::size_t at = 0; at < kTableSize; ++at) entries[at] = pattern[at % pattern.size()];
  return entries;
}

}  // namespace ibpmd::ipoib
