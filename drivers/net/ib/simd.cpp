#include "simd.hpp"

#include <rte_cpuflags.h>

#include <algorithm>
#include <array>

// In DPDK 22.11 this header has C linkage only if another has included it.
extern "C" {
#include <rte_vect.h>
}

namespace ibpmd::driver {

Simd choose_simd() noexcept {
#ifdef IBPMD_X86_VECTORS
  constexpr std::array kAvx2Flags{RTE_CPUFLAG_AVX2, RTE_CPUFLAG_BMI1, RTE_CPUFLAG_BMI2,
                                  RTE_CPUFLAG_MOVBE};
  const auto has = [](rte_cpu_flag_t flag) { return rte_cpu_get_flag_enabled(flag) == 1; };
  const std::uint16_t allowed = rte_vect_get_max_simd_bitwidth();
  // The compiler's test also asks whether the kernel saves the wide registers.
  if (allowed >= RTE_VECT_SIMD_256 && std::ranges::all_of(kAvx2Flags, has) &&
      __builtin_cpu_supports("avx2")) {
    return Simd::kAvx2;
  }
  if (allowed >= RTE_VECT_SIMD_128) return Simd::kSse42;
#elif defined(IBPMD_ARM_VECTORS)
  if (rte_vect_get_max_simd_bitwidth() >= RTE_VECT_SIMD_128) return Simd::kNeon;
#endif
  return Simd::kPortable;
}

const char* name_of(Simd level) noexcept {
  constexpr std::array kNames{"portable", "SSE4.2", "AVX2", "NEON"};
  return kNames[static_cast<std::size_t>(level)];
}

}  // namespace ibpmd::driver
