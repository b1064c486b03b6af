// The adapter's view of the process's memory.
#pragma once

#include <unordered_map>

#include "ibpmd/sim/common/shared.hpp"

namespace ibpmd::sim {

inline constexpr uint32_t kEndOfListKey = 0x100;
inline constexpr uint32_t kNullKey = 0x700;  // Reads as zeros, and discards what is written.

// Counts something that hardware would refuse or that would corrupt memory, and says what it was.
[[gnu::format(printf, 2, 3), gnu::cold]] void report_violation(Tallies& tallies, const char* format,
                                                               ...);

inline bool overlap(ByteView a, ByteView b) {
  return a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

// One live resource of a device, and the pages that it keeps pinned.
class Holding {
 public:
  Holding(Tallies& tallies, Tally kind) : tallies_(tallies), kind_(kind) { ++tallies_[kind_]; }
  Holding(const Holding&) = delete;
  ~Holding();

  // Throws Errno as ib_umem_get() would fail.
  void pin(ByteView memory, bool enforce_limit);

 private:
  Tallies& tallies_;
  Tally kind_;
  size_t pinned_ = 0;
};

// Whether the process may read all of it, and write too if asked.
bool is_accessible(ByteView memory, bool writable);

class MemoryKeys {
 public:
  struct Region {
    uint32_t pd;
    ByteSpan memory;
    uint64_t iova;
    bool writable;
    bool loses_writes;
    std::vector<ByteView> unmapped{};
  };

  // The adapter would reach the pages that were pinned, which the process no longer sees.
  enum class Fault { kNone, kBadKey, kUnmapped };

  // Keys are never reused, so a stale one always fails.
  uint32_t add(Region region);
  void remove(uint32_t key);
  void note_unmapped(ByteView memory);

  // Null where there is nothing to copy: for a fault, for kNullKey, and for a write that is lost.
  uint8_t* translate(uint32_t pd, uint32_t key, uint64_t iova, size_t length, bool write,
                     Fault& fault) {
    if (key != cached_key_ || !cached_) {
      const auto found = regions_.find(key);
      cached_key_ = key;
      cached_ = found != regions_.end() ? &found->second : nullptr;
    }
    fault = key == kNullKey ? Fault::kNone : Fault::kBadKey;
    if (!cached_ || cached_->pd != pd || (write && !cached_->writable)) return nullptr;
    const uint64_t offset = iova - cached_->iova;
    if (offset > cached_->memory.size() || length > cached_->memory.size() - offset) return nullptr;
    fault = Fault::kUnmapped;
    for (const ByteView hole : cached_->unmapped)
      if (overlap(hole, cached_->memory.subspan(offset, length))) return nullptr;
    fault = Fault::kNone;
    return write && cached_->loses_writes ? nullptr : cached_->memory.data() + offset;
  }

 private:
  uint32_t last_key_ = 0x1000;
  std::unordered_map<uint32_t, Region> regions_;
  uint32_t cached_key_ = 0;
  const Region* cached_ = nullptr;
};

}  // namespace ibpmd::sim
