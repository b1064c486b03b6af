// Round-trip times, to half a percent, in constant memory.
#pragma once

#include <memory>

#include "common/json.hpp"

namespace ibpmd::perf {

class LatencyHistogram {
 public:
  LatencyHistogram();
  ~LatencyHistogram();

  void record(double microseconds);
  void add(const LatencyHistogram& other);

  // min, p50, p90, p99, p99.9, p99.99 and max, never too low. Null without samples.
  [[nodiscard]] app::Json describe() const;

 private:
  struct Bins;  // Boost.Histogram, which is slow to compile.
  std::unique_ptr<Bins> bins_;
};

}  // namespace ibpmd::perf
