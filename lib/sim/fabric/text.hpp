// Reading what people type and edit.
#pragma once

#include "ibpmd/cli/files.hpp"
#include "ibpmd/cli/numbers.hpp"
#include "ibpmd/cli/words.hpp"

namespace ibpmd::sim {

using cli::Words;

// Ends the command with a message for the user, which may have several lines.
template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw std::runtime_error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

// Keeps empty pieces, except the last.
Words split(std::string_view text, char separator);

// These fail with a message that names `what`.
inline uint64_t parse_count(std::string_view what, std::string_view text, uint64_t low,
                            uint64_t high) {
  return cli::to_number(text, what, low, high);
}
inline double parse_decimal(std::string_view what, std::string_view text, double high) {
  return cli::to_real(text, what, 0, high);
}

// For the files that we and OpenSM write. Those of users go through cli::load_text().
std::string read_text(const std::string& path);
void write_text(const std::string& path, std::string_view text);

}  // namespace ibpmd::sim
