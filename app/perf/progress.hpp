// A line each second while traffic runs, kept for the report too.
#pragma once

#include <cstdio>

#include "common/port.hpp"

namespace ibpmd::perf {

// Packets, and what they weigh in frames and on the link.
struct Volume {
  std::uint64_t packets = 0;
  double frame_bytes = 0;
  double wire_bytes = 0;

  // mpps, gbps and line_rate_percent.
  [[nodiscard]] app::Json describe(double seconds, const app::LineRate& line) const;
};

// "1.25 Mpps, 640.00 Mb/s, 0.9% of line rate", from what Volume::describe() gives.
[[nodiscard]] std::string rate_text(const app::Json& rate);

class Progress {
 public:
  // Without `out` it only records.
  Progress(std::FILE* out, const app::Port& port, std::string verb);

  [[nodiscard]] Instant next_line() const { return last_ + std::chrono::seconds{1}; }
  // `total` counts from the start.
  void line(const Volume& total, const std::string& remark = {});
  // Lets a second pass without a line.
  void skip() { last_ = Clock::now(); }
  [[nodiscard]] const app::Json& intervals() const { return intervals_; }

 private:
  std::FILE* out_;
  const app::Port& port_;
  std::string verb_;
  bool simulated_;
  Instant start_ = Clock::now();
  Instant last_ = start_;
  Volume before_;
  app::Json intervals_ = app::Json::array();
};

}  // namespace ibpmd::perf
