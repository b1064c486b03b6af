// Text that people type, and text that is shown to them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ibpmd/base/time.hpp"

namespace ibpmd::app {

using Words = std::vector<std::string>;

// Empty pieces are left out.
[[nodiscard]] Words split(std::string_view text, std::string_view separators);
[[nodiscard]] std::string join(const Words& words, std::string_view separator);
[[nodiscard]] std::string lower_case(std::string_view text);

// Every byte that is not printable ASCII becomes \xNN, so that no name can steer a terminal.
[[nodiscard]] std::string printable(std::string_view text);

// The candidate that `word` is a slip of the fingers for, if there is one.
[[nodiscard]] std::optional<std::string> nearest(std::string_view word, const Words& candidates);

// These fail with a message that names `what`.
[[nodiscard]] std::uint64_t to_number(std::string_view text, std::string_view what,
                                      std::uint64_t lowest, std::uint64_t highest);
[[nodiscard]] double to_real(std::string_view text, std::string_view what, double lowest,
                             double highest);
[[nodiscard]] Duration to_duration(std::string_view seconds, std::string_view what);

[[nodiscard]] inline double in_seconds(Duration duration) {
  return std::chrono::duration<double>{duration}.count();
}

// "1.25 Mpps" for 1250000 and "pps".
[[nodiscard]] std::string with_prefix(double value, std::string_view unit);

// Nothing, with errno set, if it cannot be read.
[[nodiscard]] std::optional<std::string> read_file(const std::string& path);
[[nodiscard]] std::optional<std::string> read_all(int fd);

}  // namespace ibpmd::app
