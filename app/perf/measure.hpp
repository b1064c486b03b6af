// The commands that move traffic through one port.
#pragma once

#include "perf/report.hpp"

namespace ibpmd::perf {

// send, latency and rfc2544.
void run_sender(const Settings& settings, app::Port& port, Report& report);

// recv and reflect.
void run_responder(const Settings& settings, const app::Port& port, Report& report);

}  // namespace ibpmd::perf
