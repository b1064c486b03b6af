// What a port counts.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "ibpmd/ipoib/drop.hpp"

namespace ibpmd::driver {

inline constexpr std::uint16_t kMaxQueues = 64;  // A set of them is a word.

[[nodiscard]] constexpr std::uint64_t set_of_one(std::size_t member) noexcept {
  return std::uint64_t{1} << member;
}
[[nodiscard]] constexpr std::uint64_t set_of_first(std::size_t count) noexcept {
  return count == 64 ? ~std::uint64_t{0} : set_of_one(count) - 1;
}

// Written by one thread at a time, so that adding needs no atomic read-modify-write.
class Counter {
 public:
  void add(std::uint64_t amount = 1) noexcept { set(get() + amount); }
  void subtract(std::uint64_t amount) noexcept { set(get() - amount); }
  // For the few that two threads write.
  void add_atomically(std::uint64_t amount) noexcept {
    value_.fetch_add(amount, std::memory_order_relaxed);
  }
  void set(std::uint64_t value) noexcept { value_.store(value, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t get() const noexcept {
    return value_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<std::uint64_t> value_{0};
};

// statistics.cpp has their names.
enum class Stat : std::uint8_t {
  kRxPackets,
  kRxBytes,
  kTxPackets,
  kTxBytes,
  kTxQueueFull,
  kRxOutOfBuffer,
  kRxRingFull,
  kRxNoMbuf,
  kRxTooLong,
  kRxQueueStopped,
  kRxFlushed,
  kRxControlOverflow,
  kRxArrivals,
  kRxCrossed,
  kRxFlowDropped,
  kRxPinsRenewed,
  kTxBadLength,
  kTxBadOffload,
  kTxExceptionRingFull,
  kTxFlushed,
  kTxCopied,
  kTxHandedOver,
  kTxControl,
  kResets,
  kCount,
};

// The counters of one writer: a queue, a receive QP or the service.
struct alignas(RTE_CACHE_LINE_SIZE) Counters {
  Counter& operator[](Stat stat) noexcept { return stats[static_cast<std::size_t>(stat)]; }
  const Counter& operator[](Stat stat) const noexcept {
    return stats[static_cast<std::size_t>(stat)];
  }
  void drop_inbound(ipoib::Drop reason) noexcept {
    inbound_drops[static_cast<std::size_t>(reason)].add();
  }
  // A burst that finds its gate closed counts too, while the service may be behind it.
  void drop_outbound(ipoib::Drop reason, unsigned count = 1) noexcept {
    outbound_drops[static_cast<std::size_t>(reason)].add_atomically(count);
  }

  std::array<Counter, static_cast<std::size_t>(Stat::kCount)> stats;
  std::array<Counter, ipoib::kDrops.size()> inbound_drops;
  std::array<Counter, ipoib::kDrops.size()> outbound_drops;
};

}  // namespace ibpmd::driver
