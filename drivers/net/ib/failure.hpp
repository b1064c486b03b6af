// How the control path gives up on a step. Destructors undo what it had built.
#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "ibpmd/base/result.hpp"

namespace ibpmd::driver {

class Failure : public std::runtime_error {
 public:
  Failure(int code, const std::string& message) : runtime_error{message}, code_{code} {}
  explicit Failure(const Error& error) : Failure{error.code, error.message} {}

  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

template <class... Arguments>
[[noreturn]] void fail(int code, fmt::format_string<Arguments...> format,
                       Arguments&&... arguments) {
  throw Failure{code, fmt::format(format, std::forward<Arguments>(arguments)...)};
}

[[nodiscard]] inline std::string errno_text(int code) {
  return std::generic_category().message(code);
}

template <class T>
T value_or_throw(Result<T> result) {
  if (!result) throw Failure{result.error()};
  return std::move(*result);
}

// Call it in a catch block.
[[nodiscard]] inline Error current_error() noexcept {
  try {
    try {
      throw;
    } catch (const Failure& failure) {
      return {failure.code(), failure.what()};
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& other) {
      return {EIO, other.what()};
    }
  } catch (const std::bad_alloc&) {
    return {ENOMEM, "out of memory"};  // Short enough to need no allocation.
  }
}

}  // namespace ibpmd::driver
