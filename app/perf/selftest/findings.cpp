#include "perf/selftest/findings.hpp"

#include "common/program.hpp"

namespace ibpmd::perf {

Findings::Findings(Report& report, Duration limit)
    : report_{report}, limit_{limit}, watchdog_{[this] { watch(); }} {
  report.set("findings", list_);
}

Findings::~Findings() {
  {
    const std::scoped_lock lock{mutex_};
    over_ = true;
  }
  wake_.notify_one();
  watchdog_.join();
}

bool Findings::check(const std::string& name, const std::function<Finding()>& body,
                     Duration extra) {
  if (app::interrupted()) return false;
  std::unique_lock lock{mutex_};
  current_ = name;
  deadline_ = Clock::now() + limit_ + extra;
  lock.unlock();
  Finding finding;
  try {
    finding = body();
  } catch (const std::exception& error) {
    finding = {kFail, error.what()};
  }
  lock.lock();
  deadline_ = kNever;
  if (app::interrupted()) finding = {kSkip, "interrupted"};
  record(finding);
  return finding.verdict != kFail;
}

void Findings::record(const Finding& finding) {
  constexpr std::array kVerdicts{"ok", "note", "skip", "warn", "fail"};
  const char* const verdict = kVerdicts.at(static_cast<std::size_t>(finding.verdict));
  failures_ += finding.verdict == kFail ? 1 : 0;
  list_.append(app::Json::object({{"check", current_},
                                  {"verdict", verdict},
                                  {"detail", finding.detail},
                                  {"fix", finding.fix.empty() ? app::Json{} : finding.fix}}));
  fmt::print(report_.console(), "{:4}  {}: {}\n", verdict, current_,
             app::printable(finding.detail));
  if (!finding.fix.empty()) {
    fmt::print(report_.console(), "      fix: {}\n", app::printable(finding.fix));
  }
}

void Findings::watch() {
  std::unique_lock lock{mutex_};
  while (!wake_.wait_for(lock, std::chrono::milliseconds{200}, [this] { return over_; })) {
    if (Clock::now() < deadline_) continue;
    record({kFail, "a call to the adapter does not return",
            "look for firmware errors in dmesg; reset the adapter, or reboot"});
    report_.set("error", "the adapter does not answer");
    try {
      report_.finish();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
    }
    std::_Exit(1);
  }
}

}  // namespace ibpmd::perf
