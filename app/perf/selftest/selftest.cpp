#include "perf/selftest/selftest.hpp"

#include "common/program.hpp"
#include "perf/selftest/checks.hpp"

namespace ibpmd::perf {

void run_selftest(const Settings& settings, const app::Words& eal_arguments, Report& report) {
  Findings findings{report, 3 * settings.patience};
  const auto adapter = check_setup(settings, eal_arguments, findings, report);
  if (!adapter && !app::interrupted()) app::fail("the set-up is not ready: see the fixes above");
  if (!adapter) return;

  check_adapter(*adapter, findings);
  check_manager(*adapter, findings);
  std::optional<app::Eal> eal;
  const bool started = findings.check("DPDK", [&] {
    eal.emplace(eal_arguments);
    return Finding{kOk, fmt::format("{} lcore(s); speeds need 3 to mean much", rte_lcore_count())};
  });
  if (started) check_paths(settings, *adapter, findings, report);
  if (started && findings.failures() == 0) measure_rates(settings, *adapter, findings);
  if (settings.json_path.empty() && settings.html_path.empty()) {
    fmt::print(report.console(), "For a report to attach to a bug, add --html or --json FILE.\n");
  }
  if (findings.failures() > 0) app::fail("{} check(s) failed", findings.failures());
}

}  // namespace ibpmd::perf
