// A value, or why there is none.
#pragma once

#include <string>
#include <utility>
#include <variant>

namespace ibpmd {

struct Error {
  int code = 0;         // A positive errno.
  std::string message;  // For the user: the step, the cause and, where there is one, the fix.
};

template <class T = std::monostate, class E = Error>
class [[nodiscard]] Result {
 public:
  Result() = default;
  Result(T value) : state_{std::in_place_index<0>, std::move(value)} {}
  Result(E error) : state_{std::in_place_index<1>, std::move(error)} {}

  explicit operator bool() const noexcept { return state_.index() == 0; }

  // These throw std::bad_variant_access when asked for what is not there.
  T& operator*() { return std::get<0>(state_); }
  const T& operator*() const { return std::get<0>(state_); }
  T* operator->() { return &**this; }
  const T* operator->() const { return &**this; }
  [[nodiscard]] const E& error() const { return std::get<1>(state_); }

 private:
  std::variant<T, E> state_;
};

// Success is `return {};`.
using Status = Result<>;

}  // namespace ibpmd
