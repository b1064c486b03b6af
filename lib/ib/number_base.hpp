// Numbers that could be hexadecimal or decimal. It is not installed.
#pragma once

#include "ibpmd/ib/text.hpp"

namespace ibpmd {

// How tools show a kind of number when they leave out "0x": keys in hexadecimal, and most others so
// only when they pad them with zeros.
enum class UsualBase : std::uint8_t { kDecimal, kHexadecimal };

// Advice for text that may be meant as hexadecimal, but that parse_number() would not read so.
[[nodiscard]] inline std::optional<std::string> unclear_base(std::string_view text,
                                                             std::uint64_t limit, UsualBase usual) {
  constexpr std::size_t kLongest = 32;
  if (text.size() > kLongest || (usual == UsualBase::kDecimal && !text.starts_with('0'))) {
    return std::nullopt;
  }
  const std::string typed{text}, prefixed = "0x" + typed;
  const auto hexadecimal = parse_number(prefixed, limit), decimal = parse_number(text, limit);
  if (!hexadecimal || hexadecimal == decimal) return std::nullopt;
  if (!decimal) return typed + " lacks the prefix of a hexadecimal number: write " + prefixed;
  std::array<char, 21> other{};
  std::snprintf(other.data(), other.size(),
                usual == UsualBase::kDecimal ? "%" PRIu64 : "0x%" PRIx64, *decimal);
  return typed + " could be hexadecimal or decimal: write " + prefixed +
         " if it is hexadecimal, or " + other.data() + " if it is decimal";
}

}  // namespace ibpmd
