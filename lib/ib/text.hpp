// InfiniBand's numbers as people write them.
#pragma once

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>

#include "ibpmd/ib/types.hpp"

namespace ibpmd {

[[nodiscard]] inline std::string to_string(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, gid.bytes.data(), text.data(), text.size());
}

[[nodiscard]] inline std::string to_string(Guid guid) {
  std::array<char, 19> text{};
  std::snprintf(text.data(), text.size(), "0x%016" PRIx64, raw(guid));
  return text.data();
}

[[nodiscard]] inline std::string to_string(PKey key) {
  std::array<char, 7> text{};
  std::snprintf(text.data(), text.size(), "0x%04x", unsigned{raw(key)});
  return text.data();
}

// Decimal, or hexadecimal after "0x". Nothing unless all of the text is a number up to `limit`.
[[nodiscard]] inline std::optional<std::uint64_t> parse_number(std::string_view text,
                                                               std::uint64_t limit = UINT64_MAX) {
  const bool hexadecimal = text.starts_with("0x") || text.starts_with("0X");
  if (hexadecimal) text.remove_prefix(2);
  std::uint64_t value = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value, hexadecimal ? 16 : 10);
  if (parsed.ec != std::errc{} || parsed.ptr != end || value > limit) return std::nullopt;
  return value;
}

// As ibstat prints it (0x0002c90300001234), or as sysfs and ibv_devices do (16 digits, with or
// without colons).
[[nodiscard]] inline std::optional<Guid> parse_guid(std::string_view text) {
  std::string digits{text};
  if (!text.starts_with("0x") && !text.starts_with("0X")) {
    std::erase(digits, ':');
    if (digits.size() != 16) return std::nullopt;
    digits.insert(0, "0x");
  }
  const auto number = parse_number(digits);
  return number ? std::optional{Guid{*number}} : std::nullopt;
}

[[nodiscard]] inline std::optional<Gid> parse_gid(const std::string& text) {
  Gid gid;
  if (inet_pton(AF_INET6, text.c_str(), gid.bytes.data()) != 1) return std::nullopt;
  return gid;
}

}  // namespace ibpmd
