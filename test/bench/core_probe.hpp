// Tells whether this thread has its processor core to itself. On a virtual machine the core's other
// hardware thread may belong to anybody, and while it runs everything takes half as long again.
#pragma once

#include <cstdint>

namespace ibpmd::bench {

// Everything before it has finished, and nothing after it has begun.
[[nodiscard]] std::uint64_t cycles_now();

// Times a microsecond of arithmetic that is the same for every subject, and touches no memory.
[[nodiscard]] std::uint64_t probe_core();

// The longest that probe_core() takes on a core of its own, judged by every probe so far.
[[nodiscard]] std::uint64_t longest_quiet_probe();

}  // namespace ibpmd::bench
