#include "memory/quarantine.hpp"

#include <algorithm>
#include <mutex>

#include "failure.hpp"
#include "memory/shared.hpp"

namespace ibpmd::driver {
namespace {

// cleanup_mutex() guards it, and every quarantine's members.
std::vector<Quarantine*>& all_quarantines() {
  static auto& all = *new std::vector<Quarantine*>;
  return all;
}

// Other memory is the application's own. If it unmaps that, the adapter keeps the old pages.
rte_memzone* memzone_of(const rte_mempool_memhdr& chunk) {
  struct Search {
    const void* wanted;
    bool found;
  } search{chunk.opaque, false};
  rte_memzone_walk(
      [](const rte_memzone* zone, void* state) {
        static_cast<Search*>(state)->found |= zone == static_cast<Search*>(state)->wanted;
      },
      &search);
  return search.found ? static_cast<rte_memzone*>(chunk.opaque) : nullptr;
}

bool depends_on(rte_mbuf* segment, const rte_mempool* pool) {
  return segment->pool == pool ||
         (RTE_MBUF_CLONED(segment) && rte_mbuf_from_indirect(segment)->pool == pool);
}

bool is_for_any_thread(const rte_mempool* pool) {
  return std::string_view{rte_mempool_get_ops(pool->ops_index)->name} == "ring_mp_mc";
}

}  // namespace

Quarantine::Quarantine() {
  if (rte_mempool_event_callback_register(on_pool_event, nullptr) != 0 && rte_errno != EEXIST) {
    fail(rte_errno, "cannot subscribe to mempool events: {}", errno_text(rte_errno));
  }
  const std::lock_guard lock{cleanup_mutex()};
  all_quarantines().push_back(this);
}

Quarantine::~Quarantine() {
  const std::lock_guard lock{cleanup_mutex()};
  free_segments(false);
  std::erase(all_quarantines(), this);
}

void Quarantine::release() noexcept {
  const std::lock_guard lock{cleanup_mutex()};
  free_segments(true);
}

void Quarantine::free_segments(bool into_any_pool) noexcept {
  while (!dpdk_has_ended() && !segments_.empty()) {
    rte_mbuf* const segment = segments_.back();
    segments_.pop_back();
    const rte_mbuf* const direct =
        RTE_MBUF_CLONED(segment) ? rte_mbuf_from_indirect(segment) : segment;
    if (into_any_pool || (is_for_any_thread(segment->pool) && is_for_any_thread(direct->pool))) {
      rte_pktmbuf_free_seg(segment);
    }
  }
  kept_zones_.clear();
}

void Quarantine::add(rte_mbuf* chain) noexcept {
  const std::lock_guard lock{cleanup_mutex()};
  try {
    for (; chain != nullptr; chain = chain->next) segments_.push_back(chain);
  } catch (const std::bad_alloc&) {
    return;
  }
}

std::size_t Quarantine::size() const noexcept {
  const std::lock_guard lock{cleanup_mutex()};
  return segments_.size();
}

void Quarantine::on_pool_event(rte_mempool_event event, rte_mempool* pool, void*) noexcept {
  if (event != RTE_MEMPOOL_EVENT_DESTROY) return;
  const std::lock_guard lock{cleanup_mutex()};
  KeptZones zones;
  for (Quarantine* quarantine : all_quarantines()) {
    const auto of_pool = [pool](rte_mbuf* segment) { return depends_on(segment, pool); };
    if (std::erase_if(quarantine->segments_, of_pool) == 0) continue;
    if (zones.empty()) zones = keep_memory_of(pool);
    quarantine->kept_zones_.insert(quarantine->kept_zones_.end(), zones.begin(), zones.end());
  }
}

Quarantine::KeptZones Quarantine::keep_memory_of(rte_mempool* pool) {
  KeptZones zones;
  rte_mempool_memhdr* chunk = nullptr;
  STAILQ_FOREACH(chunk, &pool->mem_list, next) {
    rte_memzone* const zone = chunk->free_cb != nullptr ? memzone_of(*chunk) : nullptr;
    if (zone == nullptr) continue;
    chunk->free_cb = nullptr;
    // Its name would stop the application from making a pool with the same name again.
    snprintf(zone->name, sizeof zone->name, "ib_kept_%p", zone->addr);
    zones.emplace_back(zone, [](const rte_memzone* kept) {
      if (!dpdk_has_ended()) rte_memzone_free(kept);
    });
  }
  return zones;
}

}  // namespace ibpmd::driver
