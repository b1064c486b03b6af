#include "hca/handles.hpp"

#include <sys/mman.h>
#include <sys/resource.h>

namespace ibpmd::driver::hca {
namespace {

// Rings and registered memory are pinned. Beyond the limit the kernel says only ENOMEM, or EPERM
// when the limit is 0.
std::string locked_memory_advice(int error) {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  if (error != ENOMEM && !(error == EPERM && limit.rlim_cur == 0)) return {};
  return fmt::format(
      "; the locked-memory limit is {} KiB: raise it with `ulimit -l unlimited`, a memlock line in "
      "/etc/security/limits.conf, or LimitMEMLOCK=infinity in a systemd unit",
      limit.rlim_cur / 1024);
}

}  // namespace

void fail_step(std::string_view step, int error) {
  if (error == 0) error = EIO;
  fail(error, "cannot {}: {}{}", step, errno_text(error), locked_memory_advice(error));
}

void Unmap::operator()(std::uint8_t* start) const noexcept { munmap(start, size); }

MappedBuffer map_buffer(std::size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail_step("allocate a queue's buffers", errno);
  return {static_cast<std::uint8_t*>(start), Unmap{size}};
}

}  // namespace ibpmd::driver::hca
