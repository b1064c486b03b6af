// ibpmd.pc links this into every program. A constructor registers the driver and nothing else need
// refer to it, so --as-needed would drop the shared library. --no-as-needed is no cure: it would
// keep that library in a static program too.
#include "rte_pmd_ib.h"

__attribute__((constructor)) static void keep_net_ib(void) {
  __asm__ volatile("" : : "r"(rte_pmd_ib_get_info));
}
