// Owners of verbs objects. Making or destroying one can sleep in firmware, so only the command
// thread does either.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <memory>
#include <string_view>

#include "failure.hpp"
#include "ibpmd/base/time.hpp"

namespace ibpmd::driver::hca {

// Throws a Failure that names the step, the cause and, for the usual causes, the fix.
[[noreturn]] void fail_step(std::string_view step, int error);

// Where this thread notes when the adapter last answered. A step of many commands may be slow; only
// a single command that does not return is a wedge.
inline thread_local std::atomic<Instant>* last_answer = nullptr;

inline void note_answer() noexcept {
  if (last_answer != nullptr) last_answer->store(Clock::now(), std::memory_order_relaxed);
}

// For calls that return null and set errno.
template <class Object>
[[nodiscard]] Object* made(Object* object, std::string_view step) {
  if (object == nullptr) fail_step(step, errno);
  note_answer();
  return object;
}

// For calls that return an errno, or -1 and set it.
inline void done(int result, std::string_view step) {
  if (result != 0) fail_step(step, result > 0 ? result : errno);
  note_answer();
}

// How many objects the adapter has refused to destroy on this thread. Only closing the device
// gets rid of those, and until then it may go on using their memory.
inline thread_local unsigned refused_destroys = 0;

// A refusal may be passing, and giving up leaks the object's memory.
template <class Undo>
void insist(const Undo& undo) noexcept {
  constexpr int kAttempts = 3;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (undo() == 0) return note_answer();
  }
  ++refused_destroys;
}

template <auto Destroy>
struct Deleter {
  void operator()(auto* object) const noexcept {
    insist([object] { return Destroy(object); });
  }
};

struct ThreadDomainDeleter {
  void operator()(ibv_td* domain) const noexcept {
    insist([domain] { return ibv_dealloc_td(domain); });
  }
};

struct ContextDeleter {
  void operator()(ibv_context* context) const noexcept { ibv_close_device(context); }
};

using Context = std::unique_ptr<ibv_context, ContextDeleter>;
using ProtectionDomain = std::unique_ptr<ibv_pd, Deleter<ibv_dealloc_pd>>;
using ThreadDomain = std::unique_ptr<ibv_td, ThreadDomainDeleter>;
using MemoryRegion = std::unique_ptr<ibv_mr, Deleter<ibv_dereg_mr>>;
using CompletionChannel = std::unique_ptr<ibv_comp_channel, Deleter<ibv_destroy_comp_channel>>;
using CompletionQueue = std::unique_ptr<ibv_cq, Deleter<ibv_destroy_cq>>;
using QueuePair = std::unique_ptr<ibv_qp, Deleter<ibv_destroy_qp>>;
using AddressHandle = std::unique_ptr<ibv_ah, Deleter<ibv_destroy_ah>>;

}  // namespace ibpmd::driver::hca
