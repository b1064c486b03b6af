// Delays that grow after each failure, and that differ from host to host.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ibpmd/base/time.hpp"

namespace ibpmd {

// Seeded, so that a test repeats. Hosts seed it with their GUID, and so drift apart.
class Jitter {
 public:
  explicit Jitter(std::uint64_t seed) noexcept : state_{seed} {}

  // From zero up to, but not including, `limit`.
  [[nodiscard]] Duration below(Duration limit) noexcept {
    if (limit <= Duration::zero()) return Duration::zero();
    return Duration{static_cast<Duration::rep>(next() % static_cast<std::uint64_t>(limit.count()))};
  }

  // Within a quarter of `delay`, either way.
  [[nodiscard]] Duration around(Duration delay) noexcept {
    return delay - delay / 4 + below(delay / 2);
  }

 private:
  // SplitMix64: unlike std::minstd_rand it separates seeds that differ in one bit, as GUIDs do.
  std::uint64_t next() noexcept {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }

  std::uint64_t state_;
};

// `first`, doubled once for each earlier failure, and at most `limit`.
[[nodiscard]] constexpr Duration backoff(Duration first, Duration limit,
                                         unsigned failures) noexcept {
  for (; failures > 0 && first < limit; --failures) first *= 2;
  return std::min(first, limit);
}

}  // namespace ibpmd
