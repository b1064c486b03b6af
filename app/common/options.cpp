#include "common/options.hpp"

#include <algorithm>

namespace ibpmd::app {

CommandLine split_command_line(const Words& arguments) {
  const auto divider = std::ranges::find(arguments, "--");
  if (divider != arguments.end()) {
    return {{arguments.begin(), divider}, {divider + 1, arguments.end()}};
  }
  if (!arguments.empty() && !arguments.front().starts_with('-')) return {{}, arguments};
  return {arguments, {}};
}

Words parse_options(const Words& arguments, const Options& options) {
  return cli::parse_options(arguments, options, "see --help. EAL's options go before '--'");
}

}  // namespace ibpmd::app
