// Text as commands.
#pragma once

#include <iterator>

#include "common/text.hpp"

namespace ibpmd::shell {

inline constexpr std::size_t kLongestCommand = 1024;  // Bytes in its words.

struct Statement {
  std::size_t line = 0;  // From 1.
  app::Words words;
};

// "#" starts a comment, and ";" a new command, except in a word in double quotes. A command becomes
// words only when its turn comes, so a script takes no more memory than its text.
class Statements {
 public:
  class Iterator {
   public:
    explicit Iterator(std::string_view text) : rest_{text} { ++*this; }

    const Statement& operator*() const { return current_; }
    Iterator& operator++();
    bool operator==(std::default_sentinel_t) const { return current_.words.empty(); }

   private:
    std::string_view rest_;
    std::size_t line_ = 1;
    Statement current_;
  };

  // Takes decoded text. If any command is too long it fails, so that none has run by then.
  Statements(std::string text, std::string_view name);

  [[nodiscard]] Iterator begin() const { return Iterator{text_}; }
  [[nodiscard]] static std::default_sentinel_t end() { return {}; }

 private:
  std::string text_;
};

// For what was typed at the prompt or after -c.
[[nodiscard]] Statements parse_script(std::string_view bytes);

}  // namespace ibpmd::shell
