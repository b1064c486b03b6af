#include "memory/shared.hpp"

#include <unistd.h>

#include <map>

#include "memory/dpdk_memory.hpp"

namespace ibpmd::driver {
namespace {

// cleanup_mutex() guards these.
bool has_ended = false;
struct Allocations {
  std::map<rte_memseg_list*, std::size_t> in_each_list;
  std::multimap<std::tuple<int, std::size_t, std::size_t>, void*> spare;  // Node, size, alignment.
};
Allocations& allocations() {
  static auto& all = *new Allocations;
  return all;
}

void give_back(void* start) noexcept {
  --allocations().in_each_list.find(rte_mem_virt2memseg_list(start))->second;
  rte_free(start);
}

// A bus without devices. Its cleanup is the only notice of rte_eal_cleanup() that does not depend
// on a port still being there.
constinit rte_bus cleanup_notice = [] {
  rte_bus bus{};
  // Generic, because their parameters differ between DPDK's releases.
  bus.scan = [](auto...) { return 0; };
  bus.probe = [](auto...) { return 0; };
  bus.find_device = [](auto...) -> rte_device* { return nullptr; };
  bus.cleanup = [](auto...) {
    const std::lock_guard lock{cleanup_mutex()};
    release_spare_buffers();
    has_ended = true;
    // What is left belongs to an abandoned thread, and libmlx5 will read those rings when it comes
    // back. EAL unmaps every list but the external ones.
    for (const auto& [list, count] : allocations().in_each_list) {
      if (count != 0) list->external = 1;
    }
    return 0;
  };
  return bus;
}();
RTE_REGISTER_BUS(net_ib_cleanup, cleanup_notice);

class DpdkHeap final : public std::pmr::memory_resource {
 public:
  int node = SOCKET_ID_ANY;

 private:
  void* do_allocate(std::size_t size, std::size_t alignment) override {
    const std::lock_guard lock{cleanup_mutex()};
    if (has_ended) throw std::bad_alloc{};
    if (const auto spare = allocations().spare.find({node, size, alignment});
        spare != allocations().spare.end()) {
      return std::memset(allocations().spare.extract(spare).mapped(), 0, size);
    }
    std::unique_ptr<void, DpdkFree> start{allocate_near(node, size, alignment)};
    ++allocations().in_each_list[rte_mem_virt2memseg_list(start.get())];
    return start.release();
  }
  void do_deallocate(void* start, std::size_t size, std::size_t alignment) override {
    const std::lock_guard lock{cleanup_mutex()};
    if (has_ended) return;
    if (alignment < static_cast<std::size_t>(getpagesize())) return give_back(start);
    try {
      allocations().spare.emplace(std::tuple{node, size, alignment}, start);
    } catch (const std::bad_alloc&) {
      give_back(start);
    }
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

DpdkHeap& dpdk_heap(int node) {
  static auto& heaps = *[] {
    auto* const all = new std::array<DpdkHeap, RTE_MAX_NUMA_NODES + 1>;
    for (int index = 0; index < RTE_MAX_NUMA_NODES; ++index) (*all)[index].node = index;
    return all;
  }();
  return heaps[std::min<unsigned>(node, RTE_MAX_NUMA_NODES)];
}

}  // namespace

bool memory_is_shared() noexcept {
  // Only this tells whether the heap is fixed, as it is with --legacy-mem and --no-huge.
  static const bool heap_grows =
      rte_mem_event_callback_unregister("net_ib_never_registered", nullptr) != 0 &&
      rte_errno != ENOTSUP;
  return heap_grows;
}

std::pmr::memory_resource& shared_heap() {
  return memory_is_shared() ? dpdk_heap(SOCKET_ID_ANY) : *std::pmr::new_delete_resource();
}

std::pmr::memory_resource& shared_pages(int node) {
  return memory_is_shared() ? dpdk_heap(node) : fresh_pages();
}

SharedBuffer::SharedBuffer(std::size_t size, int node, std::size_t alignment)
    : pages_{shared_pages(node)},
      size_{RTE_ALIGN_CEIL(size, static_cast<std::size_t>(getpagesize()))},
      alignment_{std::max<std::size_t>(alignment, getpagesize())},
      start_{pages_.allocate(size_, alignment_)} {}

SharedBuffer::~SharedBuffer() { pages_.deallocate(start_, size_, alignment_); }

void release_spare_buffers() noexcept {
  if (!memory_is_shared()) return;
  const std::lock_guard lock{cleanup_mutex()};
  if (has_ended) return;
  for (const auto& [kind, start] : std::exchange(allocations().spare, {})) give_back(start);
}

std::recursive_mutex& cleanup_mutex() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

bool dpdk_has_ended() noexcept { return has_ended; }

}  // namespace ibpmd::driver
