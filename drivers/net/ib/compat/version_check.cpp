#include "compat/version_check.hpp"

#include <rte_log.h>
#include <rte_version.h>

namespace ibpmd::driver {

bool dpdk_matches() noexcept {
  static const bool matches = [] {
    if (rte_version_year() == RTE_VER_YEAR && rte_version_month() == RTE_VER_MONTH &&
        rte_version_minor() == RTE_VER_MINOR) {
      return true;
    }
    // Under EAL's log type, because this runs in a constructor, perhaps before ours is registered.
    rte_log(RTE_LOG_ERR, RTE_LOGTYPE_EAL,
            "net_ib: disabled, because it was built for DPDK %d.%02d.%d and this is DPDK "
            "%u.%02u.%u; build ibpmd again\n",
            RTE_VER_YEAR, RTE_VER_MONTH, RTE_VER_MINOR, rte_version_year(), rte_version_month(),
            rte_version_minor());
    return false;
  }();
  return matches;
}

}  // namespace ibpmd::driver
