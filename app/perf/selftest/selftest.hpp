// What the first owner of real hardware runs.
#pragma once

#include "perf/report.hpp"

namespace ibpmd::perf {

// Starts EAL itself, after the checks that explain why EAL might not start. Fails if any finding
// does.
void run_selftest(const Settings& settings, const app::Words& eal_arguments, Report& report);

}  // namespace ibpmd::perf
