// Words that people type, and messages about them.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ibpmd::cli {

using Words = std::vector<std::string>;

// Empty pieces are left out.
[[nodiscard]] Words split(std::string_view text, std::string_view separators);
[[nodiscard]] std::string join(const Words& words, std::string_view separator);
[[nodiscard]] std::string lower_case(std::string_view text);

// Every byte that is not printable ASCII becomes \xNN, so that no name can steer a terminal.
[[nodiscard]] std::string printable(std::string_view text);
// Enough of the text to recognise it in a message.
[[nodiscard]] std::string excerpt(std::string_view text);

// The candidate that `word` is a slip of the fingers for, if there is one.
[[nodiscard]] std::optional<std::string> nearest(std::string_view word, const Words& candidates);

// How a program gives up: a message for the user travels to the prompt, or to main().
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error{printable(fmt::format(format, std::forward<Args>(args)...))};
}

}  // namespace ibpmd::cli
