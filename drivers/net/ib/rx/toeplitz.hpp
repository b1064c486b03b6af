// The Toeplitz hash of an address pair and, optionally, a port pair.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "simd.hpp"

namespace ibpmd::driver {

// One thread may set the key while others hash. As on a NIC, a packet that is hashed at that
// moment may see state of both keys.
class Toeplitz {
 public:
  static constexpr std::size_t kKeySize = 40;

  enum class Method : std::uint8_t { tables, carryless };
  [[nodiscard]] static Method best_method() noexcept;

  explicit Toeplitz(Method method = best_method()) noexcept : method_{method} {}

  void set_key(std::span<const std::uint8_t, kKeySize> key) noexcept;

  // `addresses` has Length bytes: 8 or 32. `ports` is the next four bytes of input as they lie in
  // memory; 0 gives the hash of the addresses alone.
  template <unsigned Length>
  [[nodiscard]] std::uint32_t hash(const std::uint8_t* addresses,
                                   std::uint32_t ports) const noexcept {
    static_assert(Length % 8 == 0 && Length + sizeof ports <= kInputSize);
#ifdef IBPMD_X86_VECTORS
    if (method_ == Method::carryless) [[likely]] {
      return multiply<Length>(addresses, ports);
    }
#endif
    return look_up(addresses, Length, ports);
  }

  [[nodiscard]] Method method() const noexcept { return method_; }

#ifdef IBPMD_X86_VECTORS
  // For Method::carryless: the hashes of 12 bytes at `offset` in each of four packets, which have
  // 4 more to read. Two multiplications cover an input, at the price of shifts that the four share.
  template <Simd Level>
  [[nodiscard, gnu::always_inline]] __m128i hash_four(const Four<const std::uint8_t*>& packets,
                                                      unsigned offset) const noexcept {
    const auto reversed_hash = [&](unsigned index) {  // In bits 31 to 62.
      const __m128i words = _mm_shuffle_epi8(
          _mm_loadu_si128(reinterpret_cast<const __m128i*>(packets[index] + offset)),
          _mm_setr_epi8(7, 6, 5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 5, 4));
      const __m128i first = product<0x00, Level>(words, key_start_);
      return _mm_srli_si128(first, 4) ^ product<0x11, Level>(words, key_start_);
    };
    const auto pair = [&](unsigned first) {
      return _mm_castsi128_ps(
          _mm_slli_epi64(_mm_unpacklo_epi64(reversed_hash(first), reversed_hash(first + 1)), 1));
    };
    const __m128i all = _mm_castps_si128(_mm_shuffle_ps(pair(0), pair(2), _MM_SHUFFLE(3, 1, 3, 1)));
    return _mm_shuffle_epi8(mirror_each_byte(all),
                            _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12));
  }
#endif

 private:
  static constexpr std::size_t kInputSize = kKeySize - 4;

  [[nodiscard, gnu::pure]] std::uint32_t look_up(const std::uint8_t* addresses, unsigned length,
                                                 std::uint32_t ports) const noexcept;

#ifdef IBPMD_X86_VECTORS
  struct alignas(16) WindowPair {
    std::array<std::atomic<std::uint64_t>, 2> halves{};
  };

  // Assembly, because the intrinsic cannot be inlined into code built for CPUs that lack it.
  // Some processors stall when an instruction's old encoding comes among those of AVX.
  template <int Halves, Simd Level = Simd::kSse42>
  [[nodiscard]] static __m128i product(__m128i words, const WindowPair& windows) noexcept {
#ifdef __AVX__
    constexpr bool kAvxEncoding = true;
#else
    constexpr bool kAvxEncoding = Level == Simd::kAvx2;
#endif
    if constexpr (kAvxEncoding) {
      asm("vpclmulqdq %3, %2, %1, %0" : "=x"(words) : "x"(words), "m"(windows), "i"(Halves));
    } else {
      asm("pclmulqdq %2, %1, %0" : "+x"(words) : "m"(windows), "i"(Halves));
    }
    return words;
  }

  [[nodiscard]] static __m128i mirror_each_byte(__m128i bytes) noexcept {
    const __m128i nibble = std::bit_cast<__m128i>(kEach<0x0f0f'0f0f>);
    const __m128i reversed = _mm_setr_epi8(0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15);
    return _mm_shuffle_epi8(_mm_slli_epi16(reversed, 4), bytes & nibble) |
           _mm_shuffle_epi8(reversed, _mm_srli_epi16(bytes, 4) & nibble);
  }

  // A big-endian input word times its window of the key, bit-reversed, has that word's share of
  // the hash in bits 32 to 63, also bit-reversed.
  template <unsigned Length>
  [[nodiscard]] std::uint32_t multiply(const std::uint8_t* addresses,
                                       std::uint32_t ports) const noexcept {
    const __m128i spread = _mm_setr_epi8(3, 2, 1, 0, -1, -1, -1, -1, 7, 6, 5, 4, -1, -1, -1, -1);
    __m128i sum = product<0x00>(_mm_cvtsi32_si128(static_cast<int>(__builtin_bswap32(ports))),
                                windows_[Length / 8]);
    for (unsigned pair = 0; pair < Length / 8; ++pair) {
      const __m128i words = _mm_shuffle_epi8(_mm_loadu_si64(addresses + 8 * pair), spread);
      sum ^= product<0x00>(words, windows_[pair]) ^ product<0x11>(words, windows_[pair]);
    }
    return static_cast<std::uint32_t>(__builtin_bswap64(_mm_cvtsi128_si64(mirror_each_byte(sum))));
  }

  std::array<WindowPair, kKeySize / 8> windows_{};
  WindowPair key_start_;  // The first 16 bytes, each half bit-reversed.
#endif

  Method method_;
  // The share of each value of each input byte. Filled only for Method::tables.
  std::array<std::array<std::atomic<std::uint32_t>, 256>, kInputSize> shares_{};
};

}  // namespace ibpmd::driver
