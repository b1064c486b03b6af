// A DPDK program's command line: EAL's arguments, "--", and its own.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/text.hpp"

namespace ibpmd::app {

struct CommandLine {
  Words eal;
  Words own;
};

// Without "--" all is EAL's, unless the first argument is a plain word.
[[nodiscard]] CommandLine split_command_line(const Words& arguments);

struct Option {
  std::string name;   // Without its dashes.
  std::string value;  // What --help calls its argument. Empty if it takes none.
  std::string help;
  std::function<void(const std::string&)> take;
  char letter = 0;
};
using Options = std::vector<Option>;

// Calls each option's take(), and returns the words that belong to none.
Words parse_options(const Words& arguments, const Options& options);

// The lines for --help.
[[nodiscard]] std::string describe_options(const Options& options);

}  // namespace ibpmd::app
