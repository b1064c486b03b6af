// Views of bytes, and big-endian numbers at any alignment.
#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

namespace ibpmd {

using Bytes = std::vector<std::uint8_t>;
using ByteView = std::span<const std::uint8_t>;
using ByteSpan = std::span<std::uint8_t>;

// Converts between host and network order, in either direction.
template <std::unsigned_integral T>
[[nodiscard]] constexpr T big_endian(T value) noexcept {
  if constexpr (std::endian::native == std::endian::big || sizeof(T) == 1) {
    return value;
  } else if constexpr (sizeof(T) == 2) {
    return __builtin_bswap16(value);
  } else if constexpr (sizeof(T) == 4) {
    return __builtin_bswap32(value);
  } else {
    return __builtin_bswap64(value);
  }
}

// load() and store() copy the bytes as they are. The caller has checked the length.
template <class T>
[[nodiscard]] T load(const void* from) noexcept {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, const T& value) noexcept {
  std::memcpy(to, &value, sizeof value);
}

template <std::unsigned_integral T>
[[nodiscard]] T load_be(const void* from) noexcept {
  return big_endian(load<T>(from));
}

template <std::unsigned_integral T>
void store_be(void* to, std::type_identity_t<T> value) noexcept {
  store(to, big_endian(value));
}

}  // namespace ibpmd
