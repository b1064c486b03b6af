// Text, however it was saved, as commands.
#pragma once

#include "common/text.hpp"

namespace ibpmd::shell {

struct Statement {
  std::size_t line = 0;  // From 1.
  app::Words words;
};

// Takes UTF-8 and UTF-16, and any kind of line end. "#" starts a comment, and ";" a new command.
[[nodiscard]] std::vector<Statement> parse_script(std::string text);

}  // namespace ibpmd::shell
