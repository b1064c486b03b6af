// For code that does not see DPDK's RTE_CACHE_LINE_SIZE.
#pragma once

#include <cstddef>

namespace ibpmd {

// Data that is this far apart never shares a line. Some Arm processors have lines of 128 bytes.
#ifdef __aarch64__
inline constexpr std::size_t kCacheLineSize = 128;
#else
inline constexpr std::size_t kCacheLineSize = 64;
#endif

}  // namespace ibpmd
