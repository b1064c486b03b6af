// Numbers that people type. Each function fails with a message that names `what`.
#pragma once

#include <cstdint>
#include <string_view>

#include "ibpmd/base/time.hpp"
#include "ibpmd/ib/types.hpp"

namespace ibpmd::cli {

// Decimal, or hexadecimal after "0x". 0010 could be either, as tools pad LIDs in hexadecimal, so
// it is refused.
[[nodiscard]] std::uint64_t to_number(std::string_view text, std::string_view what,
                                      std::uint64_t lowest, std::uint64_t highest);
// For what tools pad in decimal, such as a switch's port 010.
[[nodiscard]] std::uint64_t to_count(std::string_view text, std::string_view what,
                                     std::uint64_t lowest, std::uint64_t highest);
// An M_Key, SA_Key or Q_Key. Keys are often shown in hexadecimal without "0x", so 10 is refused
// too.
[[nodiscard]] std::uint64_t to_key(std::string_view text, std::string_view what,
                                   std::uint64_t highest = UINT64_MAX);
[[nodiscard]] PKey to_pkey(std::string_view text, std::string_view what);

[[nodiscard]] double to_real(std::string_view text, std::string_view what, double lowest,
                             double highest);
[[nodiscard]] Duration to_duration(std::string_view seconds, std::string_view what);

}  // namespace ibpmd::cli
