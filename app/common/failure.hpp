// How a program gives up: a message for the user travels to the prompt, or to main().
#pragma once

#include <fmt/core.h>

#include <cstring>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "common/text.hpp"

namespace ibpmd::app {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error{printable(fmt::format(format, std::forward<Args>(args)...))};
}

// For calls that return a negative errno. `step` completes "cannot ...".
inline int check(int result, std::string_view step) {
  if (result < 0) fail("cannot {}: {}", step, std::strerror(-result));
  return result;
}

}  // namespace ibpmd::app
