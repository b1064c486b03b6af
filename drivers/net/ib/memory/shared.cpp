#include "memory/shared.hpp"

#include <unistd.h>

#include "memory/dpdk_memory.hpp"

namespace ibpmd::driver {
namespace {

bool has_ended = false;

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
    has_ended = true;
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
    return allocate_near(node, size, alignment);
  }
  void do_deallocate(void* start, std::size_t, std::size_t) override {
    const std::lock_guard lock{cleanup_mutex()};
    if (!has_ended) rte_free(start);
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

bool memory_is_shared() noexcept { return rte_eal_has_hugepages() != 0; }

std::pmr::memory_resource& shared_heap() {
  return memory_is_shared() ? dpdk_heap(SOCKET_ID_ANY) : *std::pmr::new_delete_resource();
}

std::pmr::memory_resource& shared_pages(int node) {
  return memory_is_shared() ? dpdk_heap(node) : fresh_pages();
}

SharedBuffer::SharedBuffer(std::size_t size, int node)
    : pages_{shared_pages(node)},
      size_{RTE_ALIGN_CEIL(size, static_cast<std::size_t>(getpagesize()))},
      start_{pages_.allocate(size_, getpagesize())} {}

SharedBuffer::~SharedBuffer() { pages_.deallocate(start_, size_, getpagesize()); }

std::recursive_mutex& cleanup_mutex() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

bool dpdk_has_ended() noexcept { return has_ended; }

}  // namespace ibpmd::driver
