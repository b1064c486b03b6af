// A table that one thread writes while any number read it, without locks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "ibpmd/base/cache_line.hpp"

namespace ibpmd::ipoib {

// An atomic word that is born zero in fresh pages. Constructing a std::atomic would touch them.
class Word {
 public:
  [[nodiscard]] std::uint64_t get() const noexcept {
    return __atomic_load_n(&value_, __ATOMIC_ACQUIRE);
  }
  void set(std::uint64_t value) noexcept { __atomic_store_n(&value_, value, __ATOMIC_RELEASE); }
  // Leaves an equal value alone, so that its cache line stays shared and its page untouched.
  void update(std::uint64_t value) noexcept {
    if (get() != value) set(value);
  }
  void replace(std::uint64_t expected, std::uint64_t value) noexcept {
    __atomic_compare_exchange_n(&value_, &expected, value, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
  }

 private:
  std::uint64_t value_;
};

// Maps a non-zero 48-bit key to a word and a 12-bit limit. A key lives in one of a few slots, and
// a search tries them all, so erasing needs no tombstone. The first is chosen by the key's low
// bits, which keeps consecutive addresses in consecutive slots. It must start in zeroed memory.
template <unsigned Bits>
class SlotTable {
 public:
  static constexpr std::size_t kSize = std::size_t{1} << Bits;

  struct Entry {
    std::uint64_t value;
    std::uint32_t limit;
    std::uint32_t index;
  };

  // True only if the key is in its first slot, already marked as used, and its limit is at least
  // `length`, which must be from 1 to 4095. `head` is the key, shifted left by 16.
  [[nodiscard, gnu::always_inline]] bool find_at_once(std::uint64_t head, std::uint64_t length,
                                                      std::uint64_t& value) const noexcept {
    const Slot& slot = slots_[(head >> kKeyShift) % kSize];
    const std::uint64_t least = head + length;
    const std::uint64_t tag = slot.tag.get();
    value = slot.value.get();
    // The second look at the tag shows that the slot did not pass to another key meanwhile.
    if (slot.tag.get() != tag) [[unlikely]] {
      return false;
    }
    return tag - least <= kLimitMask;
  }

  [[nodiscard]] bool is_in_first_slot(std::uint64_t key) const noexcept {
    return slots_[key % kSize].tag.get() >> kKeyShift == key;
  }

  // Marks the entry as used, unless told not to.
  [[nodiscard]] std::optional<Entry> find(std::uint64_t key, bool mark = true) const noexcept {
    for (unsigned probe = 0; probe < kProbes; ++probe) {
      const std::uint32_t index = index_of(key, probe);
      Slot& slot = slots_[index];
      for (std::uint64_t tag = slot.tag.get(); tag != 0 && tag >> kKeyShift == key;) {
        const std::uint64_t value = slot.value.get();
        const std::uint64_t before = tag;
        if (tag = slot.tag.get(); tag != before) continue;
        if (mark && (tag & kIdle) != 0) slot.tag.replace(tag, tag & ~kIdle);
        return Entry{value, static_cast<std::uint32_t>(tag & kLimitMask), index};
      }
    }
    return std::nullopt;
  }

  // Where the key is or would go. Nothing if all of its slots are taken.
  [[nodiscard]] std::optional<std::uint32_t> place_for(std::uint64_t key) const noexcept {
    if (const auto entry = find(key, false)) return entry->index;
    for (unsigned probe = 0; probe < kProbes; ++probe) {
      if (slots_[index_of(key, probe)].tag.get() == 0) return index_of(key, probe);
    }
    return std::nullopt;
  }

  // The rest is for the writer.

  bool set(std::uint64_t key, std::uint64_t value, std::uint32_t limit = 0) noexcept {
    const auto index = place_for(key);
    if (!index) return false;
    Slot& slot = slots_[*index];
    const std::uint64_t old_tag = slot.tag.get();
    slot.value.update(value);
    const std::uint64_t tag = key << kKeyShift | limit;
    if ((old_tag & ~kIdle) != tag) slot.tag.set(tag | (old_tag == 0 ? kIdle : old_tag & kIdle));
    return true;
  }

  void erase(std::uint64_t key) noexcept {
    if (const auto entry = find(key, false)) slots_[entry->index].tag.set(0);
  }

  // Whether a reader has used the entry since the last call.
  [[nodiscard]] bool take_used(std::uint64_t key) noexcept {
    const auto entry = find(key, false);
    if (!entry) return false;
    Word& tag = slots_[entry->index].tag;
    if ((tag.get() & kIdle) != 0) return false;
    tag.set(tag.get() | kIdle);
    return true;
  }

 private:
  static constexpr unsigned kProbes = 12;
  static constexpr unsigned kKeyShift = 16;
  static constexpr std::uint64_t kIdle = 0x8000;
  static constexpr std::uint64_t kLimitMask = 0xfff;

  struct alignas(16) Slot {
    Word tag;  // The key, kIdle and the limit. Zero when free.
    Word value;
  };

  // The later probes come in runs of four, each within one cache line.
  [[nodiscard]] static std::uint32_t index_of(std::uint64_t key, unsigned probe) noexcept {
    if (probe == 0) return key % kSize;
    const std::uint64_t multiplier = 0x9e3779b97f4a7c15 + probe / 4 * 0x5851f42d4c957f2eULL;
    return static_cast<std::uint32_t>(key * multiplier >> (64 - Bits)) ^ probe % 4;
  }

  alignas(kCacheLineSize) mutable std::array<Slot, kSize> slots_;
};

}  // namespace ibpmd::ipoib
