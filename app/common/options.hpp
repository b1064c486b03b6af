// A DPDK program's command line: EAL's arguments, "--", and its own.
#pragma once

#include "common/text.hpp"
#include "ibpmd/cli/options.hpp"

namespace ibpmd::app {

using cli::describe_options;
using cli::Option;
using cli::Options;

struct CommandLine {
  Words eal;
  Words own;
};

// Without "--" all is EAL's, unless the first argument is a plain word.
[[nodiscard]] CommandLine split_command_line(const Words& arguments);

// Calls each option's take(), and returns the words that belong to none.
Words parse_options(const Words& arguments, const Options& options);

}  // namespace ibpmd::app
