// Memory for all that bursts reach, so that those of a secondary process can too. It is DPDK's,
// which every process maps at the same address. But where DPDK's heap cannot grow, it may have no
// room to spare, or no piece that is large enough, so there it is the process's own. What lives in
// it must need no vtable.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ibpmd/base/pages.hpp"

namespace ibpmd::driver {

[[nodiscard]] bool memory_is_shared() noexcept;

// Both throw if there is not enough. The second gives zeros.
[[nodiscard]] std::pmr::memory_resource& shared_heap();
[[nodiscard]] std::pmr::memory_resource& shared_pages(int node = -1);

template <class T>
struct SharedAllocator {
  using value_type = T;

  SharedAllocator() = default;
  template <class Other>
  explicit(false) SharedAllocator(const SharedAllocator<Other>&) noexcept {}
  bool operator==(const SharedAllocator&) const = default;

  [[nodiscard]] T* allocate(std::size_t count) {
    return std::pmr::polymorphic_allocator<T>{&shared_heap()}.allocate(count);
  }
  void deallocate(T* start, std::size_t count) noexcept {
    std::pmr::polymorphic_allocator<T>{&shared_heap()}.deallocate(start, count);
  }
};

template <class T>
using SharedVector = std::vector<T, SharedAllocator<T>>;

template <class T>
[[nodiscard]] SharedVector<T> shared_copy(const std::vector<T>& elements) {
  return {elements.begin(), elements.end()};
}

struct GiveBackToSharedHeap {
  void operator()(auto* object) const noexcept { GiveBack{&shared_heap()}(object); }
};

template <class T>
using Shared = std::unique_ptr<T, GiveBackToSharedHeap>;

template <class T, class... Arguments>
[[nodiscard]] Shared<T> share(Arguments&&... arguments) {
  return Shared<T>{make_in<T>(shared_heap(), std::forward<Arguments>(arguments)...).release()};
}

// Whole pages of its own, because registering a page hides it from a forked child. They start as
// zeros. The process's own are aligned to a page at most, which is all that a device sees.
class SharedBuffer {
 public:
  explicit SharedBuffer(std::size_t size, int node = -1, std::size_t alignment = 1);
  SharedBuffer(const SharedBuffer&) = delete;
  ~SharedBuffer();

  template <class T = std::uint8_t>
  [[nodiscard]] T* data() const noexcept {
    return static_cast<T*>(start_);
  }

 private:
  std::pmr::memory_resource& pages_;
  const std::size_t size_;
  const std::size_t alignment_;
  void* const start_;
};

// Freed buffers are kept for the next ones, so that a reset does not make DPDK's heap shrink and
// grow: that waits for every secondary process. This gives them back.
void release_spare_buffers() noexcept;

// A thread that was abandoned in a wedged adapter may come back after rte_eal_cleanup(), which
// waits for this lock. Recursive, because freeing an external buffer runs the application's code.
[[nodiscard]] std::recursive_mutex& cleanup_mutex();
// With that lock held: DPDK's memory is gone.
[[nodiscard]] bool dpdk_has_ended() noexcept;

}  // namespace ibpmd::driver
