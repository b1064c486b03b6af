// RFC 2544's search for the highest rate without loss. It sends nothing itself.
#pragma once

#include <algorithm>
#include <optional>

namespace ibpmd::perf {

class RateSearch {
 public:
  // `ceiling` 0 starts as fast as the sender can. `resolution` is a fraction of the result.
  RateSearch(double ceiling, double resolution) : failing_{ceiling}, resolution_{resolution} {}

  // The rate to offer next; nothing once the search is over.
  [[nodiscard]] std::optional<double> next() const {
    if (trials_ == 0) return failing_;
    if (failing_ - passing_ <= resolution_ * failing_ || trials_ == kMostTrials) return {};
    if (passing_ == 0 && trials_ == kMostTrialsWithoutPass) return {};
    return (passing_ + failing_) / 2;
  }

  // `achieved` is the rate that really left, which is all that a trial proves anything about.
  void record(double achieved, bool passed) {
    const double offered = next().value();
    const bool sender_limited = trials_ == 0 || achieved < (1 - resolution_) * offered;
    if (passed) {
      passing_ = std::max(passing_, achieved);
      if (sender_limited) failing_ = passing_;
    } else {
      failing_ = achieved;
    }
    ++trials_;
  }

  // 0 if every trial lost packets.
  [[nodiscard]] double best() const { return passing_; }

 private:
  static constexpr unsigned kMostTrials = 30;
  static constexpr unsigned kMostTrialsWithoutPass = 12;

  double passing_ = 0;
  double failing_;
  double resolution_;
  unsigned trials_ = 0;
};

}  // namespace ibpmd::perf
