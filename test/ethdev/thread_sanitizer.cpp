// What ThreadSanitizer cannot see for itself, because DPDK and the adapter are not instrumented.
#ifdef __SANITIZE_THREAD__
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <rte_alarm.h>
#include <rte_mempool.h>
#include <rte_service_component.h>
#include <sanitizer/tsan_interface.h>

#include <array>
#include <span>
#include <string_view>

// The simulator's memcpy() is the adapter's DMA, which doorbells and completions order.
extern "C" const char* __tsan_default_suppressions() { return "race:libibpmd-sim-preload.so\n"; }

extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);

// EAL frees an alarm on another thread than allocated it, under a spinlock of its own.
extern "C" int rte_eal_alarm_set(std::uint64_t delay, rte_eal_alarm_callback callback, void* data) {
  const auto real =
      reinterpret_cast<decltype(&rte_eal_alarm_set)>(dlsym(RTLD_NEXT, "rte_eal_alarm_set"));
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  const int result = real(delay, callback, data);
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  return result;
}

// A service is registered before any lcore runs it.
extern "C" std::int32_t rte_service_component_register(const rte_service_spec* spec,
                                                       std::uint32_t* id) {
  static std::array<rte_service_spec, 1U << 14> originals;
  static std::size_t count = 0;
  rte_service_spec& original = originals.at(count++) = *spec;
  rte_service_spec ordered = original;
  ordered.callback_userdata = &original;
  ordered.callback = [](void* registered) {
    __tsan_acquire(registered);
    const auto& service = *static_cast<const rte_service_spec*>(registered);
    return service.callback(service.callback_userdata);
  };
  __tsan_release(&original);
  return reinterpret_cast<decltype(&rte_service_component_register)>(
      dlsym(RTLD_NEXT, "rte_service_component_register"))(&ordered, id);
}

namespace ibpmd::test {
namespace {

// Freeing an mbuf comes before the next allocation of that same mbuf, and before nothing else.
class MempoolOrder : public testing::Environment {
  void SetUp() override {
    static rte_mempool_ops real;
    for (rte_mempool_ops& ops : rte_mempool_ops_table.ops) {
      if (std::string_view{ops.name} != "ring_mp_mc") continue;
      real = ops;
      ops.enqueue = [](rte_mempool* pool, void* const* objects, unsigned count) {
        for (void* object : std::span{objects, count}) __tsan_release(object);
        return real.enqueue(pool, objects, count);
      };
      ops.dequeue = [](rte_mempool* pool, void** objects, unsigned count) {
        const int error = real.dequeue(pool, objects, count);
        for (void* object : std::span{objects, error == 0 ? count : 0}) __tsan_acquire(object);
        return error;
      };
    }
  }
};

const testing::Environment* const kMempoolOrder =
    testing::AddGlobalTestEnvironment(new MempoolOrder);

}  // namespace
}  // namespace ibpmd::test
#endif
