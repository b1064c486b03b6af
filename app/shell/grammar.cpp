#include "shell/grammar.hpp"

#include <algorithm>

#include "common/failure.hpp"

namespace ibpmd::shell {
namespace {

bool names_a_value(const std::string& word) { return word.front() >= 'A' && word.front() <= 'Z'; }

bool contains(const Words& words, const std::string& word) {
  return std::ranges::find(words, word) != words.end();
}

bool fits(const Words& choices, const std::string& word) {
  if (!names_a_value(choices.front())) return contains(choices, word);
  return word == "all" || (!word.empty() && word.front() >= '0' && word.front() <= '9');
}

void add_once(Words& words, const Words& more) {
  for (const std::string& word : more) {
    if (!contains(words, word)) words.push_back(word);
  }
}

Words first_words(const Words& words, std::size_t count) {
  return {words.begin(), words.begin() + static_cast<std::ptrdiff_t>(count)};
}

}  // namespace

std::uint64_t Arguments::number(const std::string& name, std::uint64_t lowest,
                                std::uint64_t highest, std::uint64_t otherwise) const {
  return has(name) ? app::to_count((*this)[name], name, lowest, highest) : otherwise;
}

Duration Arguments::duration(const std::string& name, Duration otherwise) const {
  return has(name) ? app::to_duration((*this)[name], name) : otherwise;
}

void Grammar::add(Command command) {
  Entry entry;
  const Words words = app::split(command.syntax, " ");
  for (auto word = words.begin(); word != words.end(); ++word) {
    const bool optional = word->starts_with('[');
    const std::string name = app::split(*word, "[]").front();
    if (names_a_value(name)) {
      entry.values.push_back(name);
      entry.required_values += optional ? 0 : 1;
    } else if (!optional) {
      for (const std::string& value : std::exchange(entry.values, {}))
        entry.keywords.push_back({value});
      entry.required_values = 0;
      entry.keywords.push_back(app::split(name, "|"));
    } else {
      entry.options[name] = word->ends_with(']') ? "" : app::split(*++word, "]").front();
    }
  }
  entry.command = std::move(command);
  entries_.push_back(std::move(entry));
}

std::size_t Grammar::Entry::matched_keywords(const Words& words) const {
  std::size_t count = 0;
  while (count < std::min(words.size(), keywords.size()) && fits(keywords[count], words[count])) {
    ++count;
  }
  return count;
}

Arguments Grammar::Entry::bind(const Words& words) const {
  Arguments arguments;
  std::size_t at = 0;
  for (; at < keywords.size(); ++at) {
    if (keywords[at].size() > 1) arguments.set("choice", words[at]);
    if (names_a_value(keywords[at].front())) arguments.set(keywords[at].front(), words[at]);
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (at < words.size() && !options.contains(words[at])) {
      arguments.set(values[i], words[at++]);
    } else if (i < required_values) {
      app::fail("{} is missing; usage: {}", values[i], command.syntax);
    }
  }
  while (at < words.size()) {
    const auto option = options.find(words[at]);
    if (option == options.end() || arguments.has(option->first)) {
      app::fail("unexpected '{}'; usage: {}", words[at], command.syntax);
    }
    const bool has_value = !option->second.empty();
    if (has_value && ++at == words.size()) {
      app::fail("'{}' needs a value; usage: {}", option->first, command.syntax);
    }
    arguments.set(option->first, has_value ? words[at] : "");
    ++at;
  }
  return arguments;
}

void Grammar::refer(Words first_words, std::string advice) {
  referred_ = std::move(first_words);
  referral_ = std::move(advice);
}

// The one with the most keywords, so that "start tx_first" is not "start" with a word too many.
const Grammar::Entry* Grammar::find(const Words& words) const {
  const Entry* best = nullptr;
  for (const Entry& entry : entries_) {
    if (entry.matched_keywords(words) == entry.keywords.size() &&
        (best == nullptr || entry.keywords.size() > best->keywords.size())) {
      best = &entry;
    }
  }
  return best;
}

Grammar::Match Grammar::match(const Words& words) const {
  if (const Entry* entry = find(words)) return {entry->command, entry->bind(words)};
  std::size_t understood = 0;
  for (const Entry& entry : entries_)
    understood = std::max(understood, entry.matched_keywords(words));
  if (understood == words.size() || !spellings_.contains(words[understood]))
    reject(words, understood);
  Words respelt = words;
  respelt[understood] = spellings_.at(words[understood]);
  return match(respelt);
}

Words Grammar::next_keywords(const Words& words) const {
  Words next;
  for (const Entry& entry : entries_) {
    if (words.size() < entry.keywords.size() && entry.matched_keywords(words) == words.size()) {
      add_once(next, entry.keywords[words.size()]);
    }
  }
  return next;
}

void Grammar::reject(const Words& words, std::size_t understood) const {
  const Words start = first_words(words, understood);
  const std::string choices = app::join(next_keywords(start), ", ");
  const std::string line = app::join(words, " ");
  if (understood == words.size()) app::fail("'{}' needs one of: {}", line, choices);

  const bool referred = contains(referred_, words.front());
  if (referred && understood == 0) app::fail("unknown command '{}'; {}", line, referral_);
  const std::string advice = referred ? " (" + referral_ + ")" : "";
  Words mended = words;
  for (std::size_t at = understood; at < mended.size(); ++at) {
    Words next = next_keywords(first_words(mended, at));
    if (std::ranges::any_of(next, [&](const auto& word) { return fits({word}, mended[at]); }))
      continue;
    std::erase_if(next, names_a_value);
    const auto meant = app::nearest(mended[at], next);
    if (!meant) break;
    mended[at] = *meant;
  }
  if (mended != words) {
    app::fail("unknown command '{}'; did you mean '{}'?{}", line, app::join(mended, " "), advice);
  }
  if (understood == 0) app::fail("unknown command '{}'; 'help' lists them", line);
  app::fail("unknown command '{}'; after '{}' comes one of: {}{}", line, app::join(start, " "),
            choices, advice);
}

Words Grammar::continuations(const Words& words) const {
  Words next;
  const auto add_value = [&](const std::string& name) {
    const auto offered = offers_.find(name);
    add_once(next, offered == offers_.end() ? Words{"<" + name + ">"} : offered->second);
  };
  for (const std::string& word : next_keywords(words)) {
    if (names_a_value(word)) {
      add_value(word);
    } else {
      add_once(next, {word});
    }
  }
  for (const Entry& entry : entries_) {
    if (entry.matched_keywords(words) < entry.keywords.size()) continue;
    const auto last = entry.options.find(words.back());
    if (last != entry.options.end() && !last->second.empty()) {
      add_value(last->second);
      continue;
    }
    const std::size_t given = words.size() - entry.keywords.size();
    if (given < entry.values.size() && last == entry.options.end()) add_value(entry.values[given]);
    if (given < entry.required_values) continue;
    for (const auto& option : entry.options) {
      if (!contains(words, option.first)) add_once(next, {option.first});
    }
  }
  return next;
}

std::string Grammar::help(const Words& topics) const {
  constexpr std::size_t kHelpColumn = 38;
  std::string text;
  for (const Entry& entry : entries_) {
    const auto starts_it = [&](const std::string& topic) {
      return fits(entry.keywords.front(), topic);
    };
    if (!topics.empty() && std::ranges::none_of(topics, starts_it)) continue;
    const std::string& syntax = entry.command.syntax;
    if (syntax.size() >= kHelpColumn) text += syntax + "\n";
    text += fmt::format("{:{}}{}\n", syntax.size() < kHelpColumn ? syntax : "", kHelpColumn,
                        entry.command.help);
  }
  if (text.empty()) reject(topics, 0);
  return text;
}

}  // namespace ibpmd::shell
