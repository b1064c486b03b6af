#include "ibpmd/cli/options.hpp"

#include <map>

namespace ibpmd::cli {
namespace {

const Option& find_option(const std::string& flag, const Options& options, std::string_view hint) {
  Words names;
  for (const Option& option : options) {
    names.push_back("--" + option.name);
    if (flag == names.back() || flag == std::string{'-', option.letter}) return option;
  }
  if (const auto meant = nearest(flag, names)) {
    fail("unknown option '{}'; did you mean '{}'?", excerpt(flag), *meant);
  }
  fail("unknown option '{}'; {}", excerpt(flag), hint);
}

}  // namespace

// Not getopt_long: it takes any unique prefix, which a later option would break.
Words parse_options(const Words& arguments, const Options& options, std::string_view hint) {
  Words others;
  std::map<const Option*, std::string> given;
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (!word->starts_with('-') || *word == "-") {
      others.push_back(*word);
      continue;
    }
    const auto equals = word->find('=');
    const std::string name = word->substr(0, equals);
    const Option& option = find_option(name, options, hint);
    std::string value;
    if (option.value.empty()) {
      if (equals != std::string::npos) fail("--{} takes no value", option.name);
    } else {
      // An empty value is mostly a variable that was not set, and "--x" the next option.
      const bool follows = word + 1 != arguments.end() && !word[1].starts_with("--");
      const bool attached = equals != std::string::npos;
      if (attached || follows) value = attached ? word->substr(equals + 1) : *++word;
      if (!(attached || follows) || (value.empty() && !option.repeats)) {
        fail("--{} needs a value: {}", option.name, option.value);
      }
    }
    const std::string& first = given.try_emplace(&option, value).first->second;
    if (first != value && !option.repeats) {
      fail("--{} is given twice, as '{}' and '{}'; keep one", option.name, excerpt(first),
           excerpt(value));
    }
    option.take(value);
  }
  return others;
}

std::string describe_options(const Options& options) {
  std::string text;
  for (const Option& option : options) {
    const std::string letter = option.letter == 0 ? "" : fmt::format("-{},", option.letter);
    text += fmt::format("  {:3} --{:20} {}\n", letter, option.name + " " + option.value,
                        join(split(option.help, "\n"), fmt::format("\n{:29}", "")));
  }
  return text;
}

}  // namespace ibpmd::cli
