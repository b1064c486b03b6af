#include "shell/script.hpp"

#include <algorithm>

#include "common/failure.hpp"

namespace ibpmd::shell {
namespace {

constexpr std::string_view kBlanks = " \t";

// Also takes what ends the command: a ';', or the rest of its line.
std::string_view take_command(std::string_view& rest, std::size_t& line) {
  const auto* end =
      std::ranges::find_if(rest, [](char c) { return c == ';' || c == '#' || c == '\n'; });
  const std::string_view command{rest.begin(), end};
  if (end != rest.end() && *end != ';') {
    end = std::find(end, rest.end(), '\n');
    ++line;
  }
  rest = {end == rest.end() ? end : end + 1, rest.end()};
  return command;
}

}  // namespace

Statements::Iterator& Statements::Iterator::operator++() {
  current_.words.clear();
  while (current_.words.empty() && !rest_.empty()) {
    current_.line = line_;
    current_.words = app::split(take_command(rest_, line_), kBlanks);
  }
  return *this;
}

Statements::Statements(std::string text, std::string_view name) : text_{std::move(text)} {
  std::string_view rest = text_;
  for (std::size_t next = 1; !rest.empty();) {
    const std::size_t line = next;
    const std::string_view command = take_command(rest, next);
    const std::size_t bytes =
        std::ranges::count_if(command, [](char c) { return c != ' ' && c != '\t'; });
    if (bytes <= kLongestCommand) continue;
    app::fail("{}the command '{}' has {} bytes, and the limit is {}",
              name.empty() ? "" : fmt::format("{}:{}: ", name, line),
              app::excerpt(command.substr(command.find_first_not_of(kBlanks))), bytes,
              kLongestCommand);
  }
}

Statements parse_script(std::string_view bytes) { return {cli::decode_text(bytes), ""}; }

}  // namespace ibpmd::shell
