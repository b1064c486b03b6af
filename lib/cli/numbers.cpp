#include "ibpmd/cli/numbers.hpp"

#include <charconv>

#include "ibpmd/cli/words.hpp"
#include "ibpmd/ib/number_base.hpp"

namespace ibpmd::cli {
namespace {

void refuse_unclear_base(std::string_view text, std::string_view what, std::uint64_t highest,
                         UsualBase usual) {
  if (const auto advice = unclear_base(text, highest, usual)) fail("{}: {}", what, *advice);
}

}  // namespace

std::uint64_t to_number(std::string_view text, std::string_view what, std::uint64_t lowest,
                        std::uint64_t highest) {
  refuse_unclear_base(text, what, highest, UsualBase::kDecimal);
  return to_count(text, what, lowest, highest);
}

std::uint64_t to_count(std::string_view text, std::string_view what, std::uint64_t lowest,
                       std::uint64_t highest) {
  const auto number = parse_number(text, highest);
  if (!number || *number < lowest) {
    fail("{} must be a whole number from {} to {}, not '{}'", what, lowest, highest, excerpt(text));
  }
  return *number;
}

std::uint64_t to_key(std::string_view text, std::string_view what, std::uint64_t highest) {
  refuse_unclear_base(text, what, highest, UsualBase::kHexadecimal);
  const auto key = parse_number(text, highest);
  if (!key) fail("{} must be a key from 0x0 to {:#x}, not '{}'", what, highest, excerpt(text));
  return *key;
}

PKey to_pkey(std::string_view text, std::string_view what) {
  refuse_unclear_base(text, what, UINT16_MAX, UsualBase::kHexadecimal);
  const PKey key{static_cast<std::uint16_t>(parse_number(text, UINT16_MAX).value_or(0))};
  if (partition_of(key) == 0) {
    fail("{} must be a P_Key from 0x0001 to 0xffff, other than 0x8000, not '{}'", what,
         excerpt(text));
  }
  return key;
}

double to_real(std::string_view text, std::string_view what, double lowest, double highest) {
  double value = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc{} || parsed.ptr != end || !(value >= lowest && value <= highest)) {
    fail("{} must be a number from {} to {}, not '{}'", what, lowest, highest, excerpt(text));
  }
  return value;
}

Duration to_duration(std::string_view seconds, std::string_view what) {
  const double value = to_real(seconds, fmt::format("{}, in seconds,", what), 0.001, 1e7);
  return std::chrono::round<Duration>(std::chrono::duration<double>{value});
}

}  // namespace ibpmd::cli
