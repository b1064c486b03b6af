#pragma once

#include <exception>
#include <string>

// The message that `action` fails with.
template <class Action>
std::string failure_of(const Action& action) {
  try {
    (void)action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no failure";
}
