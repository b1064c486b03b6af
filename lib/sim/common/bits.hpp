// Big-endian bit fields, numbered from the first bit on the wire as InfiniBand does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include "ibpmd/base/bytes.hpp"

namespace ibpmd::sim {

// Lies within 8 consecutive bytes.
struct Field {
  unsigned offset;
  unsigned width;

  [[nodiscard]] constexpr uint64_t max() const { return ~uint64_t{0} >> (64 - width); }
  [[nodiscard]] constexpr unsigned first_byte() const { return offset / 8; }
  [[nodiscard]] constexpr unsigned end_byte() const { return (offset + width + 7) / 8; }
  [[nodiscard]] constexpr unsigned shift() const { return end_byte() * 8 - offset - width; }
};

template <class T = uint64_t>
T get(ByteView bytes, Field field) {
  uint64_t value = 0;
  for (unsigned at = field.first_byte(); at < field.end_byte(); ++at)
    value = value << 8 | bytes[at];
  return static_cast<T>(value >> field.shift() & field.max());
}

template <class T>
void put(ByteSpan bytes, Field field, T new_value) {
  uint64_t mask = field.max() << field.shift();
  uint64_t value = static_cast<uint64_t>(new_value) << field.shift() & mask;
  for (unsigned at = field.end_byte(); at-- > field.first_byte(); value >>= 8, mask >>= 8)
    bytes[at] = static_cast<uint8_t>((bytes[at] & ~mask) | value);
}

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Inlined, this draws false overflow warnings from GCC 12.
[[gnu::noinline]] inline void append(Bytes& to, ByteView more) {
  to.insert(to.end(), more.begin(), more.end());
}

inline Bytes to_bytes(ByteView view) { return {view.begin(), view.end()}; }

template <class T>
ByteView bytes_of(const T& object) {
  return {reinterpret_cast<const uint8_t*>(&object), sizeof object};
}

inline ByteView text_bytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

inline std::string_view as_text(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// The host-order object at the front of `bytes`. What is missing reads as zero.
template <class T>
T object_from(ByteView bytes) {
  T object{};
  std::copy_n(bytes.begin(), std::min(sizeof object, bytes.size()),
              reinterpret_cast<uint8_t*>(&object));
  return object;
}

}  // namespace ibpmd::sim
