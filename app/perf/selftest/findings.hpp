// The lines of a self-test.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "perf/report.hpp"

namespace ibpmd::perf {

struct Finding {
  enum class Verdict {
    kOk,
    kNote,  // An observation: the driver copes with either answer.
    kSkip,
    kWarn,
    kFail,
  };

  Verdict verdict = Verdict::kOk;
  std::string detail;
  std::string fix{};
};
using enum Finding::Verdict;

class Findings {
 public:
  // A check may take `limit`. After that its thread is stuck in the kernel, so the report is
  // written without it and the program ends.
  Findings(Report& report, Duration limit);
  ~Findings();

  // Runs a check and records its finding. One that throws has failed. False if it failed, or was
  // left out because of Ctrl-C.
  bool check(const std::string& name, const std::function<Finding()>& body, Duration extra = {});

  [[nodiscard]] unsigned failures() const { return failures_; }

 private:
  void record(const Finding& finding);
  void watch();

  Report& report_;
  const Duration limit_;
  app::Json list_ = app::Json::array();
  unsigned failures_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::string current_;
  Instant deadline_ = kNever;
  bool over_ = false;
  std::thread watchdog_;
};

}  // namespace ibpmd::perf
