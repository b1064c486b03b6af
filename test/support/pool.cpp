#include "support/pool.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <rte_errno.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace ibpmd::test {

namespace {

thread_local bool is_application = false;

struct GuardedStack {
  static GuardedStack& of(const rte_mempool* pool) {
    return *static_cast<GuardedStack*>(pool->pool_data);
  }

  std::unique_lock<std::mutex> enter() {
    EXPECT_TRUE(is_application) << "a thread of the driver has touched the application's pool";
    return std::unique_lock{mutex};
  }

  std::mutex mutex;
  std::vector<void*> objects;
};

const char* guarded_operations() {
  static const rte_mempool_ops operations = [] {
    rte_mempool_ops ops{};
    std::ranges::copy("guarded", ops.name);
    ops.alloc = [](rte_mempool* pool) { return pool->pool_data = new GuardedStack, 0; };
    ops.free = [](rte_mempool* pool) { delete &GuardedStack::of(pool); };
    ops.enqueue = [](rte_mempool* pool, void* const* objects, unsigned count) {
      GuardedStack& stack = GuardedStack::of(pool);
      const auto lock = stack.enter();
      stack.objects.insert(stack.objects.end(), objects, objects + count);
      return 0;
    };
    ops.dequeue = [](rte_mempool* pool, void** objects, unsigned count) {
      GuardedStack& stack = GuardedStack::of(pool);
      const auto lock = stack.enter();
      if (count > stack.objects.size()) return -ENOBUFS;
      std::copy(stack.objects.end() - count, stack.objects.end(), objects);
      stack.objects.resize(stack.objects.size() - count);
      return 0;
    };
    ops.get_count = [](const rte_mempool* pool) -> unsigned {
      const auto lock = GuardedStack::of(pool).enter();
      return GuardedStack::of(pool).objects.size();
    };
    rte_mempool_register_ops(&ops);
    return ops;
  }();
  return operations.name;
}

}  // namespace

void Pool::admit_this_thread() { is_application = true; }

Pool::Pool(const PoolOptions& options) {
  static std::atomic<unsigned> made{0};
  admit_this_thread();
  const std::string name = fmt::format("test{}", made++);
  rte_pktmbuf_pool_private sizes{};
  sizes.mbuf_data_room_size = options.buffer_size;
  const unsigned flags =
      (options.packed ? RTE_MEMPOOL_F_NO_IOVA_CONTIG : 0) |
      (options.single_threaded ? RTE_MEMPOOL_F_SP_PUT | RTE_MEMPOOL_F_SC_GET : 0);
  pool_ =
      options.guarded
          ? rte_pktmbuf_pool_create_by_ops(name.c_str(), options.mbufs, options.cache, 0,
                                           options.buffer_size, SOCKET_ID_ANY, guarded_operations())
          : rte_mempool_create(name.c_str(), options.mbufs, sizeof(rte_mbuf) + options.buffer_size,
                               options.cache, sizeof sizes, rte_pktmbuf_pool_init, &sizes,
                               rte_pktmbuf_init, nullptr, SOCKET_ID_ANY, flags);
  if (pool_ == nullptr) {
    throw std::runtime_error{fmt::format("creating a pool: {}", rte_strerror(rte_errno))};
  }
}

Pool::~Pool() {
  if (checked_ && !all_home()) {
    ADD_FAILURE() << "mbufs were lost or freed twice; " << in_use() << " count as in use";
    if (testing::UnitTest::GetInstance()->current_test_suite() == nullptr) std::abort();
  }
  rte_mempool_free(pool_);
}

bool Pool::all_home() const {
  for (unsigned lcore = 0; lcore < RTE_MAX_LCORE; ++lcore) {
    if (rte_mempool_cache* cache = rte_mempool_default_cache(pool_, lcore)) {
      rte_mempool_cache_flush(cache, pool_);
    }
  }
  // A count alone would let a double free hide a leak.
  std::vector<void*> home(pool_->size);
  if (rte_mempool_generic_get(pool_, home.data(), home.size(), nullptr) != 0) return false;
  void* surplus = nullptr;
  if (rte_mempool_generic_get(pool_, &surplus, 1, nullptr) == 0) home.push_back(surplus);
  rte_mempool_generic_put(pool_, home.data(), home.size(), nullptr);
  std::ranges::sort(home);
  return home.size() == pool_->size && std::ranges::adjacent_find(home) == home.end();
}

rte_mbuf* Pool::mbuf(std::span<const std::uint8_t> frame) const {
  rte_mbuf* head = nullptr;
  do {
    rte_mbuf* segment = rte_pktmbuf_alloc(pool_);
    if (segment == nullptr) {
      rte_pktmbuf_free(head);
      throw std::runtime_error{"the pool is empty"};
    }
    const std::size_t length = std::min<std::size_t>(frame.size(), rte_pktmbuf_tailroom(segment));
    std::ranges::copy(frame.first(length), rte_pktmbuf_append(segment, length));
    frame = frame.subspan(length);
    if (head == nullptr) {
      head = segment;
    } else {
      rte_pktmbuf_chain(head, segment);
    }
  } while (!frame.empty());
  return head;
}

Frame frame_of(const rte_mbuf* mbuf) {
  Frame frame;
  for (; mbuf != nullptr; mbuf = mbuf->next) {
    const auto* data = rte_pktmbuf_mtod(mbuf, const std::uint8_t*);
    frame.insert(frame.end(), data, data + mbuf->data_len);
  }
  return frame;
}

}  // namespace ibpmd::test
