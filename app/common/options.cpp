#include "common/options.hpp"

#include <algorithm>

#include "common/failure.hpp"

namespace ibpmd::app {
namespace {

const Option& find_option(const std::string& flag, const Options& options) {
  Words names;
  for (const Option& option : options) {
    names.push_back("--" + option.name);
    if (flag == names.back() || flag == std::string{'-', option.letter}) return option;
  }
  if (const auto meant = nearest(flag, names)) {
    fail("unknown option '{}'; did you mean '{}'?", flag, *meant);
  }
  fail("unknown option '{}'; see --help. EAL's options go before '--'", flag);
}

}  // namespace

CommandLine split_command_line(const Words& arguments) {
  const auto divider = std::ranges::find(arguments, "--");
  if (divider != arguments.end()) {
    return {{arguments.begin(), divider}, {divider + 1, arguments.end()}};
  }
  if (!arguments.empty() && !arguments.front().starts_with('-')) return {{}, arguments};
  return {arguments, {}};
}

// Not getopt_long: it takes any unique prefix, which a later option would break.
Words parse_options(const Words& arguments, const Options& options) {
  Words others;
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (!word->starts_with('-')) {
      others.push_back(*word);
      continue;
    }
    const auto equals = word->find('=');
    const Option& option = find_option(word->substr(0, equals), options);
    if (option.value.empty()) {
      if (equals != std::string::npos) fail("--{} takes no value", option.name);
      option.take("");
    } else if (equals != std::string::npos) {
      option.take(word->substr(equals + 1));
    } else {
      if (++word == arguments.end()) fail("--{} needs a value: {}", option.name, option.value);
      option.take(*word);
    }
  }
  return others;
}

std::string describe_options(const Options& options) {
  std::string text;
  for (const Option& option : options) {
    const std::string letter = option.letter == 0 ? "" : fmt::format("-{},", option.letter);
    text +=
        fmt::format("  {:3} --{:20} {}\n", letter, option.name + " " + option.value, option.help);
  }
  return text;
}

}  // namespace ibpmd::app
