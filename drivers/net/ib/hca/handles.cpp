#include "hca/handles.hpp"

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

}  // namespace ibpmd::driver::hca
