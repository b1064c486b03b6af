// Reading what people type and edit.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace ibpmd::sim {

using Words = std::vector<std::string>;

// Ends the command with a message for the user.
template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw std::runtime_error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

Words split(std::string_view text, char separator);

// These fail with a message that names `what`.
uint64_t parse_count(std::string_view what, std::string_view text, uint64_t low, uint64_t high);
double parse_decimal(std::string_view what, std::string_view text, double high);

// A file's text with plain line ends and no byte-order mark, even if it was saved as UTF-16.
std::string read_text(const std::string& path);
void write_text(const std::string& path, std::string_view text);

// With a '?' for each byte that is not printable ASCII.
std::string printable(std::string_view text);

}  // namespace ibpmd::sim
