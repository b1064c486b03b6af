// The memory that one port has registered with its adapter, for look-up by address.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

namespace ibpmd::driver {

struct Extent {
  std::uintptr_t start = 0;
  std::size_t size = 0;

  [[nodiscard]] bool contains(const void* data, std::size_t length) const noexcept {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(data) - start;
    return offset < size && length <= size - offset;
  }
  [[nodiscard]] bool overlaps(const Extent& other) const noexcept {
    return start < other.start + other.size && other.start < start + size;
  }
};

struct Region {
  Extent extent;
  std::uint32_t lkey = 0;
};

// A registration keeps the pages that it pinned, so its key is wrong for whatever is mapped at that
// address later. Every table therefore hears when DPDK memory goes, and forgets it at once.
class RegionTable {
 public:
  static constexpr std::uint32_t kCapacity = 256;

  RegionTable();
  RegionTable(const RegionTable&) = delete;
  ~RegionTable();

  // For bursts; lock-free. After a miss the packet is copied, and the service may register more.
  [[nodiscard]] std::optional<Region> find(const void* data, std::size_t length) noexcept;
  // Changes when a region has gone: a region that was found earlier must be looked up again.
  [[nodiscard]] std::uint32_t generation() const noexcept {
    return generation_.load(std::memory_order_acquire);
  }

  // For the service. Reserves a slot for memory around a recent miss, if that is worth registering.
  struct Reservation {
    std::uint32_t slot;
    Extent extent;
  };
  [[nodiscard]] std::optional<Reservation> reserve_missed();
  // Nothing for a registration that failed: the slot stays taken, so it is not tried again.
  void publish(std::uint32_t slot, std::optional<std::uint32_t> lkey);
  // Adds memory that stays registered for as long as the table lives.
  void add_permanent(const Region& region);
  // Slots whose memory has gone. Deregister each once no send uses it, and then release it.
  [[nodiscard]] std::vector<std::uint32_t> take_forgotten();
  void release(std::uint32_t slot);

  // For any thread.
  void forget(const Extent& gone) noexcept;

 private:
  enum class State : std::uint8_t { kFree, kPending, kLive, kPermanent, kForgotten, kRetiring };

  struct Slot {
    std::atomic<std::uintptr_t> start{0};
    std::atomic<std::size_t> size{0};  // 0 unless it may be used.
    std::atomic<std::uint32_t> lkey{0};
    State state = State::kFree;
    Extent extent;
  };

  [[nodiscard]] std::optional<std::uint32_t> reserve(const Extent& extent);
  static void show(Slot& slot, std::uint32_t lkey) noexcept;

  std::atomic<std::uint32_t> generation_{0};
  std::atomic<std::uint32_t> used_{0};
  alignas(RTE_CACHE_LINE_SIZE) std::atomic<const void*> missed_{nullptr};
  alignas(RTE_CACHE_LINE_SIZE) std::mutex mutex_;  // Guards all writes to the slots.
  std::array<Slot, kCapacity> slots_;
};

}  // namespace ibpmd::driver
