// Commands as `help` shows them. That one text also drives parsing, completion and suggestions.
#pragma once

#include <functional>
#include <map>

#include "common/json.hpp"

namespace ibpmd::shell {

using app::Words;

// The words of a line, under the names that its command's syntax gives them.
class Arguments {
 public:
  void set(const std::string& name, std::string value) { values_[name] = std::move(value); }

  [[nodiscard]] bool has(const std::string& name) const { return values_.contains(name); }
  [[nodiscard]] const std::string& operator[](const std::string& name) const {
    return values_.at(name);
  }
  [[nodiscard]] std::uint64_t number(const std::string& name, std::uint64_t lowest,
                                     std::uint64_t highest, std::uint64_t otherwise = 0) const;
  [[nodiscard]] Duration duration(const std::string& name, Duration otherwise) const;
  [[nodiscard]] std::optional<Duration> duration(const std::string& name) const {
    return has(name) ? std::optional{duration(name, {})} : std::nullopt;
  }

 private:
  std::map<std::string, std::string> values_;
};

// What a command has to say. `json` on its line picks the data.
struct Output {
  app::Json data{};
  std::string text{};
  std::string failure{};  // The command fails with this, after the rest is shown.
};

struct Command {
  // "word" and "one|other" are typed as they stand; the latter is passed as "choice".
  // "NAME" is a value, "[NAME]" one that may be left out, "[word]" a flag and "[word NAME]" a
  // value that is passed as "word". The last two come last, and are typed in any order. A value
  // that has a keyword after it, as in "show port PORT macs", is a number or "all".
  std::string syntax;
  std::string help;
  std::function<Output(const Arguments&)> run;
};

class Grammar {
 public:
  struct Match {
    const Command& command;
    Arguments arguments;
  };

  void add(Command command);
  // What completion offers for a value such as PORT.
  void offer(const std::string& name, Words values) { offers_[name] = std::move(values); }
  // Another spelling of a keyword, which `help` and completion leave out.
  void spell(const std::string& other, const std::string& keyword) { spellings_[other] = keyword; }
  // An unknown command that starts with one of these may be another program's, as `advice` says.
  void refer(Words first_words, std::string advice);

  // Fails with the nearest command, or with the usage of the right one.
  [[nodiscard]] Match match(const Words& words) const;

  // What may follow `words`. Values that cannot be offered are shown as <NAME>.
  [[nodiscard]] Words continuations(const Words& words) const;

  // Of the commands that start with one of `topics`; of all if there is none.
  [[nodiscard]] std::string help(const Words& topics) const;

 private:
  struct Entry {
    Command command;
    std::vector<Words> keywords;                 // The choices for each leading word, or a NAME.
    Words values;                                // After them, by position,
    std::size_t required_values = 0;             // of which these must be there.
    std::map<std::string, std::string> options;  // Each word, and its value's name or nothing.

    [[nodiscard]] std::size_t matched_keywords(const Words& words) const;
    [[nodiscard]] Arguments bind(const Words& words) const;
  };

  [[nodiscard]] const Entry* find(const Words& words) const;
  [[nodiscard]] Words next_keywords(const Words& words) const;
  [[noreturn]] void reject(const Words& words, std::size_t understood) const;

  std::vector<Entry> entries_;
  std::map<std::string, Words> offers_;
  std::map<std::string, std::string> spellings_;
  Words referred_;
  std::string referral_;
};

}  // namespace ibpmd::shell
