#include "rx/toeplitz.hpp"

#include <bit>

#include "ibpmd/base/bytes.hpp"

namespace ibpmd::driver {

Toeplitz::Method Toeplitz::best_method() noexcept {
#ifdef IBPMD_X86_VECTORS
  if (__builtin_cpu_supports("pclmul")) return Method::carryless;
#endif
  return Method::tables;
}

void Toeplitz::set_key(std::span<const std::uint8_t, kKeySize> key) noexcept {
#ifdef IBPMD_X86_VECTORS
  if (method_ == Method::carryless) {
    const auto reversed_window = [&](std::size_t start) {
      const auto window = load_be<std::uint64_t>(&key[start]);
      std::uint64_t reversed = 0;
      for (unsigned bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (window >> bit & 1);
      return reversed;
    };
    for (std::size_t word = 0; word < kInputSize / 4; ++word) {
      windows_[word / 2].halves[word % 2].store(reversed_window(4 * word) << 1,
                                                std::memory_order_relaxed);
    }
    key_start_.halves[0].store(reversed_window(0), std::memory_order_relaxed);
    key_start_.halves[1].store(reversed_window(8), std::memory_order_relaxed);
    return;
  }
#endif
  for (std::size_t position = 0; position < kInputSize; ++position) {
    const std::uint64_t window =
        std::uint64_t{load_be<std::uint32_t>(&key[position])} << 8 | key[position + 4];
    auto& shares = shares_[position];
    for (unsigned value = 1; value < shares.size(); ++value) {
      const auto lowest_bit = static_cast<std::uint32_t>(window >> (std::countr_zero(value) + 1));
      const std::uint32_t other_bits = shares[value & (value - 1)].load(std::memory_order_relaxed);
      shares[value].store(lowest_bit ^ other_bits, std::memory_order_relaxed);
    }
  }
}

std::uint32_t Toeplitz::look_up(const std::uint8_t* addresses, unsigned length,
                                std::uint32_t ports) const noexcept {
  std::uint32_t sum = 0;
  const auto add_word = [&](unsigned position, const std::uint8_t* word) {
#pragma GCC unroll 4
    for (unsigned i = 0; i < 4; ++i) {
      sum ^= shares_[position + i][word[i]].load(std::memory_order_relaxed);
    }
  };
  for (unsigned position = 0; position < length; position += 4) {
    add_word(position, addresses + position);
  }
  add_word(length, reinterpret_cast<const std::uint8_t*>(&ports));
  return sum;
}

}  // namespace ibpmd::driver
