#include "recovery/allocation_faults.hpp"

#include <dlfcn.h>
#include <execinfo.h>
#include <rte_malloc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <new>
#include <span>
#include <string_view>
#include <utility>

namespace ibpmd::test {
namespace {

std::atomic<bool> is_armed{false};
std::atomic<bool> has_struck{false};
std::mutex stacks_mutex;
std::array<std::size_t, 1 << 14> failed_stacks;
std::size_t failed_count = 0;

std::string_view library_of(void* address) {
  dl_find_object found{};
  Dl_info info{};
  if (_dl_find_object(address, &found) != 0 || dladdr(found.dlfo_map_start, &info) == 0) return {};
  return info.dli_fname;
}

// The simulator shares the process, and its allocations are not under test.
[[gnu::noinline]] bool must_fail(void* caller) {
  if (!is_armed.load(std::memory_order_relaxed)) return false;
  std::array<void*, 24> all{};
  const std::span stack{all.data(), static_cast<std::size_t>(backtrace(all.data(), all.size()))};
  const auto owner = std::find_if(std::ranges::find(stack, caller), stack.end(), [](void* frame) {
    const std::string_view library = library_of(frame);
    return library.find("libstdc++") == library.npos && library.find("libfmt") == library.npos;
  });
  if (owner == stack.end() || library_of(*owner).find("librte_net_ib") == std::string_view::npos) {
    return false;
  }
  // The nearest frames only: further out, they differ by which thread took the step.
  constexpr std::ptrdiff_t kFrames = 4;
  std::size_t hash = 0;
  for (void* frame : std::span{owner, owner + std::min(kFrames, stack.end() - owner)}) {
    hash = hash * 1'000'003 + reinterpret_cast<std::size_t>(frame);
  }
  const std::lock_guard lock{stacks_mutex};
  const std::span failed{failed_stacks.data(), failed_count};
  if (std::ranges::find(failed, hash) != failed.end() || !is_armed.exchange(false)) return false;
  failed_stacks.at(failed_count++) = hash;
  has_struck = true;
  return true;
}

template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// The driver tries any NUMA node after its own.
thread_local bool fail_second_try = false;

}  // namespace

AllocationFaults::AllocationFaults() {
  void* frame = nullptr;
  backtrace(&frame, 1);  // The first call loads the unwinder.
  const std::lock_guard lock{stacks_mutex};
  failed_count = 0;
}

void AllocationFaults::arm() {
  has_struck = false;
  is_armed = true;
}

bool AllocationFaults::disarm() {
  const std::lock_guard lock{stacks_mutex};
  is_armed = false;
  return has_struck;
}

std::size_t AllocationFaults::failures() const {
  const std::lock_guard lock{stacks_mutex};
  return failed_count;
}

}  // namespace ibpmd::test

// These pass the request on, so that a sanitizer still pairs each with its release.
// NOLINTNEXTLINE(misc-new-delete-overloads)
[[gnu::noinline]] void* operator new(std::size_t size) {
  static auto* const next = ibpmd::test::next_definition<void*(std::size_t)>("_Znwm");
  if (ibpmd::test::must_fail(__builtin_return_address(0))) throw std::bad_alloc{};
  return next(size);
}

void* rte_zmalloc_socket(const char* type, std::size_t size, unsigned align, int socket) {
  using namespace ibpmd::test;
  static auto* const next = next_definition<decltype(rte_zmalloc_socket)>("rte_zmalloc_socket");
  if (std::exchange(fail_second_try, false)) return nullptr;
  fail_second_try = must_fail(__builtin_return_address(0));
  const bool fails = fail_second_try;
  if (type == nullptr || std::string_view{type} != "net_ib") fail_second_try = false;
  return fails ? nullptr : next(type, size, align, socket);
}

void* rte_zmalloc(const char* type, std::size_t size, unsigned align) {
  return rte_zmalloc_socket(type, size, align, SOCKET_ID_ANY);
}
