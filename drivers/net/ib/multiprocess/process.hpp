// Gates and locks name the process that holds them, so that they can be broken when it dies.
#pragma once

#include <atomic>
#include <cstdint>

namespace ibpmd::driver {

// The primary numbers the secondaries as they come, and gives no number twice.
enum class Process : std::uint32_t { kNobody, kPrimary };

// A secondary sets it before its first burst.
[[gnu::visibility("hidden")]] inline std::atomic<Process> own_process{Process::kPrimary};

[[nodiscard]] inline Process this_process() noexcept {
  return own_process.load(std::memory_order_relaxed);
}

// A secondary can be killed at any instruction, and the primary repairs what it leaves. That relies
// on the stores before this being made before those after it. It costs no instruction.
inline void keep_store_order() noexcept { std::atomic_signal_fence(std::memory_order_seq_cst); }

}  // namespace ibpmd::driver
