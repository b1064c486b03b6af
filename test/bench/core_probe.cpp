#include "bench/core_probe.hpp"

#include <rte_atomic.h>
#include <rte_cycles.h>

#include <algorithm>

namespace ibpmd::bench {
namespace {

std::uint64_t shortest_probe = UINT32_MAX;

}  // namespace

std::uint64_t cycles_now() {
  rte_mb();
  const std::uint64_t cycles = rte_rdtsc();
  rte_rmb();
  return cycles;
}

// Aligned, so that its speed does not depend on where the linker puts it.
[[gnu::aligned(64)]] std::uint64_t probe_core() {
  const std::uint64_t start = cycles_now();
  // More independent sums than the core has adders, so that any rival slows them.
  std::uint64_t a = 0, b = 0, c = 0, d = 0, e = 0, f = 0, g = 0;
#pragma GCC unroll 4
  for (unsigned step = 0; step < 2000; ++step) {
    ++a, ++b, ++c, ++d, ++e, ++f, ++g;
    asm volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e), "+r"(f), "+r"(g));
  }
  const std::uint64_t cycles = cycles_now() - start;
  shortest_probe = std::min(shortest_probe, cycles);
  return cycles;
}

// The clock rate varies by a tenth.
std::uint64_t longest_quiet_probe() { return shortest_probe + shortest_probe / 7; }

}  // namespace ibpmd::bench
