// Vectors of 16 bytes, for working on four packets at once. The compiler lowers them to whatever
// the processor has.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "ibpmd/base/bytes.hpp"

#ifdef __SSE4_1__
#include <smmintrin.h>
#endif

namespace ibpmd {

using U8x16 [[gnu::vector_size(16)]] = std::uint8_t;
using U32x4 [[gnu::vector_size(16)]] = std::uint32_t;
using U64x2 [[gnu::vector_size(16)]] = std::uint64_t;

// A constant in each lane. It is not const, or GCC 12 would build it anew, in three instructions,
// wherever a loop is short of registers.
template <std::uint32_t Value>
[[gnu::visibility("hidden")]] inline constinit U32x4 kEach{Value, Value, Value, Value};

template <class T>
using Four = std::array<T, 4>;

// The values of `lane_of` for 0 to 3.
template <class LaneOf>
[[nodiscard, gnu::always_inline]] inline auto four_of(const LaneOf& lane_of) noexcept {
  return std::array{lane_of(0), lane_of(1), lane_of(2), lane_of(3)};
}

// Picks lanes by number. Those of `second` come after those of `first`.
template <int... Lanes, class Vector>
[[nodiscard, gnu::always_inline]] inline Vector shuffle(Vector first, Vector second) noexcept {
#ifdef __clang__
  return __builtin_shufflevector(first, second, Lanes...);
#else
  return __builtin_shuffle(first, second, Vector{Lanes...});
#endif
}

[[nodiscard, gnu::always_inline]] inline Four<U32x4> transposed(const Four<U32x4>& rows) noexcept {
  const U32x4 top_left = shuffle<0, 4, 1, 5>(rows[0], rows[1]);
  const U32x4 top_right = shuffle<2, 6, 3, 7>(rows[0], rows[1]);
  const U32x4 bottom_left = shuffle<0, 4, 1, 5>(rows[2], rows[3]);
  const U32x4 bottom_right = shuffle<2, 6, 3, 7>(rows[2], rows[3]);
  return {shuffle<0, 1, 4, 5>(top_left, bottom_left), shuffle<2, 3, 6, 7>(top_left, bottom_left),
          shuffle<0, 1, 4, 5>(top_right, bottom_right),
          shuffle<2, 3, 6, 7>(top_right, bottom_right)};
}

// Converts each lane between host and network order.
[[nodiscard, gnu::always_inline]] inline U32x4 big_endian(U32x4 words) noexcept {
  if constexpr (std::endian::native == std::endian::big) return words;
  const auto bytes = std::bit_cast<U8x16>(words);
  return std::bit_cast<U32x4>(
      shuffle<3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12>(bytes, bytes));
}

template <class T>
[[nodiscard, gnu::always_inline]] inline const std::uint8_t* byte_at(
    const T* start, std::ptrdiff_t offset) noexcept {
  return reinterpret_cast<const std::uint8_t*>(start) + offset;
}

// The four bytes at an offset from each pointer, as they lie in memory.
template <class T>
[[nodiscard, gnu::always_inline]] inline U32x4 words_at(const Four<T*>& starts,
                                                        std::ptrdiff_t offset) noexcept {
  return U32x4{load<std::uint32_t>(byte_at(starts[0], offset)),
               load<std::uint32_t>(byte_at(starts[1], offset)),
               load<std::uint32_t>(byte_at(starts[2], offset)),
               load<std::uint32_t>(byte_at(starts[3], offset))};
}

// The same for two words in a row, with half as many loads.
template <class T>
[[nodiscard, gnu::always_inline]] inline std::array<U32x4, 2> word_pairs_at(
    const Four<T*>& starts, std::ptrdiff_t offset) noexcept {
  const auto pair = [&](std::size_t lane) {
    return load<std::uint64_t>(byte_at(starts[lane], offset));
  };
  const auto low = std::bit_cast<U32x4>(U64x2{pair(0), pair(1)});
  const auto high = std::bit_cast<U32x4>(U64x2{pair(2), pair(3)});
  return {shuffle<0, 2, 4, 6>(low, high), shuffle<1, 3, 5, 7>(low, high)};
}

// The same for four words in a row.
template <class T>
[[nodiscard, gnu::always_inline]] inline Four<U32x4> word_quads_at(const Four<T*>& starts,
                                                                   std::ptrdiff_t offset) noexcept {
  return transposed(four_of([&](int lane) { return load<U32x4>(byte_at(starts[lane], offset)); }));
}

// What follows finds faults: a lane that is not zero has failed. So `|` joins checks.

[[nodiscard, gnu::always_inline]] inline U32x4 where_equal(U32x4 left, U32x4 right) noexcept {
  return std::bit_cast<U32x4>(left == right);
}

// For numbers below 2^31.
[[nodiscard, gnu::always_inline]] inline U32x4 where_greater(U32x4 values, U32x4 most) noexcept {
  using Signed [[gnu::vector_size(16)]] = std::int32_t;
  return std::bit_cast<U32x4>(std::bit_cast<Signed>(values) > std::bit_cast<Signed>(most));
}

// `where` comes from one of those two.
[[nodiscard, gnu::always_inline]] inline U32x4 pick(U32x4 where, U32x4 there,
                                                    U32x4 elsewhere) noexcept {
  using Signed [[gnu::vector_size(16)]] = std::int32_t;
  return std::bit_cast<Signed>(where) < 0 ? there : elsewhere;
}

[[nodiscard, gnu::always_inline]] inline U32x4 in_each_lane(std::uint32_t value) noexcept {
  return U32x4{} + value;
}

template <class Vector>
[[nodiscard, gnu::always_inline]] inline bool is_zero(Vector lanes) noexcept {
#ifdef __SSE4_1__
  return _mm_testz_si128(std::bit_cast<__m128i>(lanes), std::bit_cast<__m128i>(lanes)) != 0;
#else
  const auto halves = std::bit_cast<U64x2>(lanes);
  return (halves[0] | halves[1]) == 0;
#endif
}

[[nodiscard, gnu::always_inline]] inline U32x4 larger_of(U32x4 left, U32x4 right) noexcept {
  return left > right ? left : right;
}

[[nodiscard, gnu::always_inline]] inline std::uint32_t largest_of(U32x4 lanes) noexcept {
  const U32x4 halves = larger_of(lanes, shuffle<2, 3, 0, 1>(lanes, lanes));
  return larger_of(halves, shuffle<1, 0, 3, 2>(halves, halves))[0];
}

[[nodiscard, gnu::always_inline]] inline std::uint32_t sum_of(U32x4 lanes) noexcept {
  const U32x4 halves = lanes + shuffle<2, 3, 0, 1>(lanes, lanes);
  return (halves + shuffle<1, 0, 3, 2>(halves, halves))[0];
}

}  // namespace ibpmd
