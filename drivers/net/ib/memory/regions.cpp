#include "memory/regions.hpp"

#include "memory/memory_map.hpp"

namespace ibpmd::driver {

RegionTable::RegionTable() { MemoryMap::instance().add_watcher(*this); }

RegionTable::~RegionTable() { MemoryMap::instance().remove_watcher(*this); }

std::optional<Region> RegionTable::find(const void* data, std::size_t length) noexcept {
  const std::uint32_t used = used_.load(std::memory_order_acquire);
  for (std::uint32_t index = 0; index < used; ++index) {
    const Slot& slot = slots_[index];
    const std::size_t size = slot.size.load(std::memory_order_acquire);
    const Extent extent{slot.start.load(std::memory_order_relaxed), size};
    if (extent.contains(data, length)) {
      return Region{extent, slot.lkey.load(std::memory_order_relaxed)};
    }
  }
  if (missed_.load(std::memory_order_relaxed) == nullptr) {
    missed_.store(data, std::memory_order_relaxed);
  }
  return std::nullopt;
}

std::optional<RegionTable::Reservation> RegionTable::reserve_missed() {
  const void* const address = missed_.load(std::memory_order_relaxed);
  if (address == nullptr) return std::nullopt;
  missed_.store(nullptr, std::memory_order_relaxed);
  std::optional<Reservation> reservation;
  MemoryMap::instance().with_extent_around(address, [&](const Extent& extent) {
    const std::lock_guard lock{mutex_};
    const bool known = std::ranges::any_of(slots_, [&](const Slot& slot) {
      return slot.state != State::kFree && slot.extent.contains(address, 1);
    });
    if (known) return;
    if (const auto slot = reserve(extent)) reservation = {*slot, extent};
  });
  return reservation;
}

void RegionTable::publish(std::uint32_t index, std::optional<std::uint32_t> lkey) {
  const std::lock_guard lock{mutex_};
  Slot& slot = slots_[index];
  slot.state = slot.extent.size == 0 ? State::kForgotten : State::kLive;
  if (lkey && slot.state == State::kLive) show(slot, *lkey);
}

void RegionTable::add_permanent(const Region& region) {
  const std::lock_guard lock{mutex_};
  if (const auto index = reserve(region.extent)) {
    slots_[*index].state = State::kPermanent;
    show(slots_[*index], region.lkey);
  }
}

std::vector<std::uint32_t> RegionTable::take_forgotten() {
  const std::lock_guard lock{mutex_};
  std::vector<std::uint32_t> forgotten;
  for (std::uint32_t index = 0; index < used_.load(std::memory_order_relaxed); ++index) {
    if (slots_[index].state != State::kForgotten) continue;
    forgotten.push_back(index);
    slots_[index].state = State::kRetiring;
  }
  return forgotten;
}

void RegionTable::release(std::uint32_t slot) {
  const std::lock_guard lock{mutex_};
  slots_[slot].state = State::kFree;
}

void RegionTable::forget(const Extent& gone) noexcept {
  const std::lock_guard lock{mutex_};
  for (Slot& slot : slots_) {
    if (slot.extent.size == 0 || !slot.extent.overlaps(gone)) continue;
    slot.extent = {};
    slot.size.store(0, std::memory_order_relaxed);
    if (slot.state == State::kLive) slot.state = State::kForgotten;
    generation_.fetch_add(1, std::memory_order_release);
  }
}

std::optional<std::uint32_t> RegionTable::reserve(const Extent& extent) {
  const auto free = std::ranges::find(slots_, State::kFree, &Slot::state);
  if (free == slots_.end()) return std::nullopt;
  free->state = State::kPending;
  free->extent = extent;
  const auto index = static_cast<std::uint32_t>(free - slots_.begin());
  if (index == used_.load(std::memory_order_relaxed)) used_.store(index + 1);
  return index;
}

void RegionTable::show(Slot& slot, std::uint32_t lkey) noexcept {
  slot.start.store(slot.extent.start, std::memory_order_relaxed);
  slot.lkey.store(lkey, std::memory_order_relaxed);
  slot.size.store(slot.extent.size, std::memory_order_release);
}

}  // namespace ibpmd::driver
