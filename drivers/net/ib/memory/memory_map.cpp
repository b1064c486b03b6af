#include "memory/memory_map.hpp"

#include <unistd.h>

#include "failure.hpp"

namespace ibpmd::driver {
namespace {

// A gap of less than a page lies on pages that are pinned anyway.
std::vector<Extent> merged(std::vector<Extent> extents) {
  std::ranges::sort(extents, {}, &Extent::start);
  std::vector<Extent> result;
  for (const Extent& extent : extents) {
    Extent* last = result.empty() ? nullptr : &result.back();
    if (last == nullptr || extent.start >= last->start + last->size + getpagesize()) {
      result.push_back(extent);
    } else {
      last->size = std::max(last->size, extent.start + extent.size - last->start);
    }
  }
  return result;
}

Extent extent_at(const void* start, std::size_t size) {
  return {reinterpret_cast<std::uintptr_t>(start), size};
}

// The buffer that an mbuf will have once it is free. One in use may be attached to another for now.
const void* home_of(rte_mbuf* mbuf) {
  const void* const in_place = rte_mbuf_buf_addr(mbuf, mbuf->pool);
  const void* const buffer = mbuf->buf_addr;
  return buffer == in_place || RTE_MBUF_DIRECT(mbuf) || has_pinned_buffers(mbuf->pool) ? buffer
                                                                                       : in_place;
}

std::vector<Extent> chunks_of(const rte_mempool* pool) {
  std::vector<Extent> chunks;
  const rte_mempool_memhdr* chunk = nullptr;
  STAILQ_FOREACH(chunk, &pool->mem_list, next) {
    chunks.push_back(extent_at(chunk->addr, chunk->len));
  }
  return merged(std::move(chunks));
}

// The heap gives pages back one by one, so a region covers one. Small pages are never given back.
std::optional<Extent> heap_pages_around(const void* address) {
  const rte_memseg_list* list = rte_mem_virt2memseg_list(address);
  if (list == nullptr || list->heap == 0) return std::nullopt;
  const std::size_t size =
      list->external != 0 ? list->len : std::max<std::size_t>(list->page_sz, RTE_PGSIZE_2M);
  const auto base = reinterpret_cast<std::uintptr_t>(list->base_va);
  const std::size_t offset = (reinterpret_cast<std::uintptr_t>(address) - base) / size * size;
  return Extent{base + offset, std::min(size, list->len - offset)};
}

}  // namespace

bool has_buffers_in_place(rte_mempool* pool) noexcept {
  if (has_pinned_buffers(pool)) return false;
  bool in_place = true;
  rte_mempool_obj_iter(
      pool,
      [](rte_mempool* own, void* result, void* object, unsigned) {
        auto* mbuf = static_cast<rte_mbuf*>(object);
        if (home_of(mbuf) != rte_mbuf_buf_addr(mbuf, own)) *static_cast<bool*>(result) = false;
      },
      &in_place);
  return in_place;
}

std::vector<Extent> data_extents_of(rte_mempool* pool) {
  if (has_buffers_in_place(pool)) return chunks_of(pool);
  std::vector<Extent> buffers(pool->populated_size);
  rte_mempool_obj_iter(
      pool,
      [](rte_mempool* own, void* list, void* object, unsigned index) {
        static_cast<Extent*>(list)[index] =
            extent_at(home_of(static_cast<rte_mbuf*>(object)), rte_pktmbuf_data_room_size(own));
      },
      buffers.data());
  return merged(std::move(buffers));
}

MemoryMap& MemoryMap::instance() {
  // Never destroyed: DPDK may call back until the process ends.
  static MemoryMap& map = *new MemoryMap;
  return map;
}

MemoryMap::MemoryMap() {
  const auto on_pool_event = [](rte_mempool_event event, rte_mempool* pool, void* self) {
    if (event == RTE_MEMPOOL_EVENT_READY) static_cast<MemoryMap*>(self)->add_pool(pool);
    if (event == RTE_MEMPOOL_EVENT_DESTROY) static_cast<MemoryMap*>(self)->remove_pool(pool);
  };
  const auto on_heap_event = [](rte_mem_event event, const void* start, std::size_t size,
                                void* argument) {
    if (event != RTE_MEM_EVENT_FREE) return;
    auto& self = *static_cast<MemoryMap*>(argument);
    const std::lock_guard lock{self.mutex_};
    self.tell_watchers(extent_at(start, size));
  };
  if (rte_mempool_event_callback_register(on_pool_event, this) != 0) {
    fail(rte_errno, "cannot subscribe to mempool events: {}", errno_text(rte_errno));
  }
  // With --legacy-mem or --no-huge the heap never shrinks, and DPDK says ENOTSUP.
  if (rte_mem_event_callback_register("net_ib", on_heap_event, this) != 0 && rte_errno != ENOTSUP) {
    const int error = rte_errno;
    rte_mempool_event_callback_unregister(on_pool_event, this);
    fail(error, "cannot subscribe to memory events: {}", errno_text(error));
  }
  rte_mempool_walk(
      [](rte_mempool* pool, void* self) { static_cast<MemoryMap*>(self)->add_pool(pool); }, this);
}

void MemoryMap::add_watcher(RegionTable& table) {
  const std::lock_guard lock{mutex_};
  watchers_.push_back(&table);
}

void MemoryMap::remove_watcher(RegionTable& table) noexcept {
  const std::lock_guard lock{mutex_};
  std::erase(watchers_, &table);
}

void MemoryMap::map_external(const Extent& extent) {
  const std::lock_guard lock{mutex_};
  extents_.emplace(nullptr, extent);
}

void MemoryMap::unmap_external(const Extent& extent) noexcept {
  const std::lock_guard lock{mutex_};
  std::erase_if(extents_, [&](const auto& entry) {
    return entry.first == nullptr && entry.second.overlaps(extent);
  });
  tell_watchers(extent);
}

void MemoryMap::with_extent_around(const void* address,
                                   const std::function<void(const Extent&)>& use) {
  const std::lock_guard lock{mutex_};
  for (const auto& [pool, extent] : extents_) {
    if (extent.contains(address, 1)) return use(extent);
  }
  if (const auto pages = heap_pages_around(address)) use(*pages);
}

void MemoryMap::add_pool(rte_mempool* pool) noexcept {
  try {
    const std::vector<Extent> chunks = chunks_of(pool);
    const std::lock_guard lock{mutex_};
    for (const Extent& chunk : chunks) extents_.emplace(pool, chunk);
  } catch (const std::bad_alloc&) {
    // Its packets are then registered by the page, or copied.
  }
}

void MemoryMap::remove_pool(const rte_mempool* pool) noexcept {
  const std::lock_guard lock{mutex_};
  const auto [first, end] = extents_.equal_range(pool);
  for (auto entry = first; entry != end; ++entry) tell_watchers(entry->second);
  extents_.erase(first, end);
}

void MemoryMap::tell_watchers(const Extent& gone) noexcept {
  for (RegionTable* table : watchers_) table->forget(gone);
}

}  // namespace ibpmd::driver
