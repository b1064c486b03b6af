// The burst loops are compiled once for each set of vector instructions, and one is chosen at run
// time. All give the same results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "ibpmd/base/lanes.hpp"

// DPDK needs SSE4.2 of every x86 processor, so only AVX2 takes a target of its own.
#if defined(__x86_64__) && defined(__SSE4_2__)
#define IBPMD_X86_VECTORS 1
#elif defined(__aarch64__) && defined(__ARM_NEON) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define IBPMD_ARM_VECTORS 1
#endif

namespace ibpmd::driver {

// kAvx2 also uses BMI1, BMI2 and MOVBE, which came with it.
enum class Simd : std::uint8_t { kPortable, kSse42, kAvx2, kNeon };

// The widest that the processor has and EAL's --force-max-simd-bitwidth allows.
[[nodiscard]] Simd choose_simd() noexcept;
[[nodiscard]] const char* name_of(Simd level) noexcept;

// For moves only. Code with and without AVX2 would disagree on how to pass or return it.
using Any32Bytes [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = std::uint64_t;

namespace simd_detail {

template <Simd Level>
using Constant = std::integral_constant<Simd, Level>;

template <Simd Level, class Work>
[[gnu::noinline, gnu::flatten]] auto run(Work work) noexcept {
  return work(Constant<Level>{});
}

#ifdef IBPMD_X86_VECTORS
// A target attribute, not a file built with -mavx2, whose copy of a shared inline function the
// linker might keep for everybody.
template <class Work>
[[gnu::noinline, gnu::flatten, gnu::target("avx2,bmi,bmi2,movbe")]] auto run_avx2(
    Work work) noexcept {
  return work(Constant<Simd::kAvx2>{});
}
#endif

}  // namespace simd_detail

// Calls `work` with the level as a constant, in a function of its own. Everything that it calls is
// inlined and compiled for that level, so rare paths should be marked noinline.
template <class Work>
[[gnu::always_inline]] inline auto with_simd([[maybe_unused]] Simd level, Work work) noexcept {
#ifdef IBPMD_X86_VECTORS
  if (level == Simd::kAvx2) [[likely]] {
    return simd_detail::run_avx2(work);
  }
  if (level == Simd::kSse42) return simd_detail::run<Simd::kSse42>(work);
#elif defined(IBPMD_ARM_VECTORS)
  if (level == Simd::kNeon) [[likely]] {
    return simd_detail::run<Simd::kNeon>(work);
  }
#endif
  return simd_detail::run<Simd::kPortable>(work);
}

// The same within such a function, so that a loop has all the registers to itself. It does not copy
// the captures: reading them in wider pieces than were just written would stall.
template <Simd Level, class Work>
[[gnu::always_inline]] inline auto with_simd(const Work& work) noexcept {
#ifdef IBPMD_X86_VECTORS
  if constexpr (Level == Simd::kAvx2) {
    return simd_detail::run_avx2<const Work&>(work);
  } else
#endif
  {
    return simd_detail::run<Level, const Work&>(work);
  }
}

// Copies 32 bytes with the level's widest moves.
template <Simd Level>
[[gnu::always_inline]] inline void copy_32(void* to, const void* from) noexcept {
  if constexpr (Level == Simd::kAvx2) {
    *static_cast<Any32Bytes*>(to) = *static_cast<const Any32Bytes*>(from);
  } else {
    std::memcpy(to, from, 32);
  }
}

template <Simd Level>
[[gnu::always_inline]] inline void copy_64(std::uint8_t* to, const std::uint8_t* from) noexcept {
  copy_32<Level>(to, from);
  copy_32<Level>(to + 32, from + 32);
}

template <Simd Level, class T>
[[gnu::always_inline]] inline void copy_pointers(T** to, T* const* from,
                                                 std::size_t count) noexcept {
  constexpr std::size_t kAtOnce = 32 / sizeof(T*);
  if (count < kAtOnce) {
    for (std::size_t index = 0; index < count; ++index) to[index] = from[index];
    return;
  }
  // The last move overlaps the one before it.
  for (std::size_t index = 0; index < count - kAtOnce; index += kAtOnce) {
    copy_32<Level>(to + index, from + index);
  }
  copy_32<Level>(to + count - kAtOnce, from + count - kAtOnce);
}

template <Simd Level>
[[gnu::always_inline]] inline void clear_32(void* to) noexcept {
  if constexpr (Level == Simd::kAvx2) {
    *static_cast<Any32Bytes*>(to) = Any32Bytes{};
  } else {
    std::memset(to, 0, 32);
  }
}

}  // namespace ibpmd::driver
