#include "common/program.hpp"
#include "perf/measure.hpp"
#include "perf/selftest/selftest.hpp"

namespace ibpmd::perf {
namespace {

void run_command(const Settings& settings, const app::Words& eal_arguments, Report& report) {
  if (settings.command == "selftest") return run_selftest(settings, eal_arguments, report);
  const app::Eal eal{eal_arguments};
  app::Port port{settings.port, settings.port_config};
  port.require_link(settings.patience);
  report.describe_port(port);
  if (settings.command == "recv" || settings.command == "reflect") {
    run_responder(settings, port, report);
  } else {
    run_sender(settings, port, report);
  }
}

// What was measured before a failure is still reported.
int run_and_report(const app::CommandLine& line) {
  const Settings settings = Settings::parse(line.own);
  Report report{settings};
  try {
    run_command(settings, line.eal, report);
  } catch (const std::exception& error) {
    report.set("error", error.what());
    report.finish();
    throw;
  }
  report.finish();
  return 0;
}

}  // namespace
}  // namespace ibpmd::perf

int main(int argc, char** argv) {
  using namespace ibpmd;
  return app::run_program(argc, argv, "ibpmd-perf", perf::Settings::help(), perf::run_and_report);
}
