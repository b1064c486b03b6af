#include "shell/script.hpp"

#include <algorithm>

#include "common/failure.hpp"

namespace ibpmd::shell {
namespace {

constexpr std::string_view kBlanks = " \t";

// The length of the quotation that `text` starts with, or 0. It must end on the same line.
std::size_t quotation_length(std::string_view text) {
  if (!text.starts_with('"')) return 0;
  const std::size_t end = text.find_first_of("\"\n", 1);
  return end != std::string_view::npos && text[end] == '"' ? end + 1 : 0;
}

app::Words words_of(std::string_view command) {
  app::Words words;
  for (std::size_t at = 0;
       (at = command.find_first_not_of(kBlanks, at)) != std::string_view::npos;) {
    const std::size_t quoted = quotation_length(command.substr(at));
    const std::size_t end = quoted != 0 ? at + quoted : command.find_first_of(kBlanks, at);
    words.emplace_back(quoted != 0 ? command.substr(at + 1, quoted - 2)
                                   : command.substr(at, end - at));
    at = end;
  }
  return words;
}

// Also takes what ends the command: a ';', or the rest of its line.
std::string_view take_command(std::string_view& rest, std::size_t& line) {
  const auto* end = rest.begin();
  while (end != rest.end() && *end != ';' && *end != '#' && *end != '\n') {
    end += *end == '"' ? std::max<std::size_t>(quotation_length({end, rest.end()}), 1) : 1;
  }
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
    current_.words = words_of(take_command(rest_, line_));
  }
  return *this;
}

Statements::Statements(std::string text, std::string_view name) : text_{std::move(text)} {
  std::string_view rest = text_;
  for (std::size_t next = 1; !rest.empty();) {
    const std::size_t line = next;
    const std::string_view command = take_command(rest, next);
    const bool has_quotes = command.find('"') != std::string_view::npos;  // Blanks then count.
    const std::size_t bytes = std::ranges::count_if(
        command, [=](char c) { return has_quotes || (c != ' ' && c != '\t'); });
    if (bytes <= kLongestCommand) continue;
    app::fail("{}the command '{}' has {} bytes, and the limit is {}",
              name.empty() ? "" : fmt::format("{}:{}: ", name, line),
              app::excerpt(command.substr(command.find_first_not_of(kBlanks))), bytes,
              kLongestCommand);
  }
}

Statements parse_script(std::string_view bytes) { return {cli::decode_text(bytes), ""}; }

}  // namespace ibpmd::shell
