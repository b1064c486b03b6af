#include "ibpmd/sim/adapter/memory.hpp"

#include <sys/resource.h>

#include <cinttypes>
#include <cstdarg>
#include <cstdio>

#include "ibpmd/sim/adapter/provider.hpp"

namespace ibpmd::sim {
namespace {

// Linux counts for the whole process, and overlaps twice. The adapter's lock guards this.
size_t pinned_by_process = 0;

}  // namespace

void report_violation(Tallies& tallies, const char* format, ...) {
  constexpr unsigned kMaxReports = 20;
  if (++tallies[Tally::violations] > kMaxReports) return;
  std::array<char, 256> text;
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  dprintf(STDERR_FILENO, "ibpmd-sim: violation: %s\n", text.data());
}

Holding::~Holding() {
  --tallies_[kind_];
  tallies_[Tally::locked_bytes] -= pinned_;
  pinned_by_process -= pinned_;
}

void Holding::pin(ByteView memory, bool enforce_limit) {
  const auto start = reinterpret_cast<uintptr_t>(memory.data());
  const size_t size = round_up(start % page_size() + memory.size(), page_size());
  if (rlimit limit{}; enforce_limit && getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
    require(limit.rlim_cur != 0, EPERM);
    require(pinned_by_process + size <= limit.rlim_cur, ENOMEM);
  }
  pinned_ += size;
  tallies_[Tally::locked_bytes] += size;
  pinned_by_process += size;
}

bool is_accessible(ByteView memory, bool writable) {
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(std::fopen("/proc/self/maps", "re"),
                                                   std::fclose);
  if (!maps) return true;
  auto next = reinterpret_cast<uintptr_t>(memory.data());
  const uintptr_t last = next + memory.size();
  uintptr_t start = 0, end = 0;
  char can_read = 0, can_write = 0;
  while (next < last && std::fscanf(maps.get(), "%" SCNxPTR "-%" SCNxPTR " %c%c%*[^\n]", &start,
                                    &end, &can_read, &can_write) == 4) {
    if (end <= next) continue;
    if (start > next || can_read != 'r' || (writable && can_write != 'w')) return false;
    next = end;
  }
  return next >= last;
}

uint32_t MemoryKeys::add(Region region) {
  last_key_ += 0x101;
  regions_.emplace(last_key_, std::move(region));
  return last_key_;
}

void MemoryKeys::remove(uint32_t key) {
  regions_.erase(key);
  cached_ = nullptr;
}

void MemoryKeys::note_unmapped(ByteView memory) {
  const auto is_same = [memory](ByteView hole) {
    return hole.data() == memory.data() && hole.size() == memory.size();
  };
  for (auto& [key, region] : regions_)
    if (overlap(region.memory, memory) && std::ranges::none_of(region.unmapped, is_same))
      region.unmapped.push_back(memory);
}

}  // namespace ibpmd::sim
