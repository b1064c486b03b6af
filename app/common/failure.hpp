// How a program gives up: a message for the user travels to the prompt, or to main().
#pragma once

#include <cstring>
#include <string_view>

#include "common/text.hpp"

namespace ibpmd::app {

using cli::fail;

// For calls that return a negative errno. `step` completes "cannot ...".
inline int check(int result, std::string_view step) {
  if (result < 0) fail("cannot {}: {}", step, std::strerror(-result));
  return result;
}

}  // namespace ibpmd::app
