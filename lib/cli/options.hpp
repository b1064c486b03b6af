// The option parser of every program.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ibpmd/cli/words.hpp"

namespace ibpmd::cli {

struct Option {
  std::string name;   // Without its dashes.
  std::string value;  // What --help calls its argument. Empty if it takes none.
  std::string help;   // May have several lines.
  std::function<void(const std::string&)> take;
  char letter = 0;
  bool repeats = false;  // Each value adds to those before. Otherwise a second is refused.
};
using Options = std::vector<Option>;

// Calls each option's take(), and returns the words that belong to none. `hint` ends the message
// about an option that is unlike any.
Words parse_options(const Words& arguments, const Options& options, std::string_view hint);

// The lines for --help.
[[nodiscard]] std::string describe_options(const Options& options);

}  // namespace ibpmd::cli
