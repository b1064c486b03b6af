// Owners of memory from DPDK's heap, on the adapter's NUMA node where that has any.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <type_traits>

#include "compat/dpdk.hpp"
#include "failure.hpp"
#include "ibpmd/base/cache_line.hpp"

namespace ibpmd::driver {

// Zeroed, and aligned to a cache line at least.
[[nodiscard]] inline void* allocate_near(int node, std::size_t size, std::size_t alignment = 1) {
  alignment = std::max<std::size_t>({alignment, RTE_CACHE_LINE_SIZE, kCacheLineSize});
  void* memory = rte_zmalloc_socket("net_ib", size, alignment, node);
  if (memory == nullptr) memory = rte_zmalloc("net_ib", size, alignment);
  if (memory == nullptr) {
    fail(ENOMEM, "cannot allocate {} bytes of DPDK memory: add hugepages, or raise -m", size);
  }
  return memory;
}

struct DpdkFree {
  void operator()(void* memory) const noexcept { rte_free(memory); }
};

template <class T>
using DpdkArray = std::unique_ptr<T[], DpdkFree>;

template <class T>
[[nodiscard]] DpdkArray<T> make_array(int node, std::size_t count) {
  static_assert(std::is_trivial_v<T>);
  // NOLINTNEXTLINE(bugprone-sizeof-expression): arrays of pointers are meant too.
  return DpdkArray<T>{static_cast<T*>(allocate_near(node, count * sizeof(T)))};
}

struct Node {
  int number;
};

// A base for classes that are made with `new (Node{n}) T`.
struct OnNode {
  static void* operator new(std::size_t size, Node node) {
    return allocate_near(node.number, size);
  }
  static void operator delete(void* memory, Node) noexcept { rte_free(memory); }
  static void operator delete(void* memory) noexcept { rte_free(memory); }
};

// For one producer and one consumer. It has no memzone, so no name that could collide.
using SpscRing = std::unique_ptr<rte_ring, DpdkFree>;

[[nodiscard]] inline SpscRing make_ring(int node, unsigned element_size, unsigned capacity) {
  const ssize_t size = rte_ring_get_memsize_elem(element_size, rte_align32pow2(capacity + 1));
  SpscRing ring{static_cast<rte_ring*>(allocate_near(node, size))};
  rte_ring_init(ring.get(), "net_ib", capacity, RING_F_SP_ENQ | RING_F_SC_DEQ | RING_F_EXACT_SZ);
  return ring;
}

// For any thread. rte_ring_count() reads without atomics, and in the other order.
[[nodiscard]] inline std::uint32_t entries_in(const rte_ring& ring) noexcept {
  const auto* const taken = reinterpret_cast<const volatile std::uint32_t*>(&ring.cons.tail);
  const auto* const given = reinterpret_cast<const volatile std::uint32_t*>(&ring.prod.tail);
  const std::uint32_t before = __atomic_load_n(taken, __ATOMIC_ACQUIRE);
  return std::min(__atomic_load_n(given, __ATOMIC_RELAXED) - before, ring.capacity);
}

// These undo what a thread had begun at its end of a ring when it died.
inline void undo_enqueue(rte_ring& ring) noexcept { ring.prod.head = +ring.prod.tail; }
inline void undo_dequeue(rte_ring& ring) noexcept { ring.cons.head = +ring.cons.tail; }

// All or none. They are not reset.
[[nodiscard, gnu::noinline]] inline bool allocate_mbufs(rte_mempool* pool,
                                                        std::span<rte_mbuf*> mbufs) noexcept {
  return rte_mempool_get_bulk(pool, reinterpret_cast<void**>(mbufs.data()), mbufs.size()) == 0;
}

}  // namespace ibpmd::driver
