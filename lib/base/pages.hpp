// Memory that starts as zeros, for large tables and for what a device will reach.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <memory_resource>

namespace ibpmd {

// Each allocation gets fresh pages of its own, and only those that are written take memory.
[[nodiscard]] inline std::pmr::memory_resource& fresh_pages() {
  class FreshPages final : public std::pmr::memory_resource {
    void* do_allocate(std::size_t size, std::size_t) override {
      void* const start =
          ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (start == MAP_FAILED) throw std::bad_alloc{};
      return start;
    }
    void do_deallocate(void* start, std::size_t size, std::size_t) override {
      ::munmap(start, size);
    }
    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }
  };
  static auto& pages = *new FreshPages;  // Its users may outlive exit()'s destructors.
  return pages;
}

struct GiveBack {
  void operator()(auto* object) const noexcept {
    std::pmr::polymorphic_allocator<>{to}.delete_object(object);
  }
  std::pmr::memory_resource* to;
};

template <class T>
using InPages = std::unique_ptr<T, GiveBack>;

// Members that the constructor leaves alone keep their zeros, and their pages stay untouched.
template <class T, class... Arguments>
[[nodiscard]] InPages<T> make_in(std::pmr::memory_resource& pages, Arguments&&... arguments) {
  return {std::pmr::polymorphic_allocator<>{&pages}.new_object<T>(
              std::forward<Arguments>(arguments)...),
          GiveBack{&pages}};
}

}  // namespace ibpmd
