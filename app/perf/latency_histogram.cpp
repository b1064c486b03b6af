#include "perf/latency_histogram.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/histogram/axis/regular.hpp>
#include <boost/histogram/histogram.hpp>
#include <boost/histogram/storage_adaptor.hpp>
#include <cmath>

namespace ibpmd::perf {

struct LatencyHistogram::Bins {
  using Axis = boost::histogram::axis::regular<double, boost::histogram::axis::transform::log>;
  using Storage = boost::histogram::dense_storage<std::uint64_t>;

  // From 10 ns to 100 s, each bin 0.46% wider than the last.
  boost::histogram::histogram<std::tuple<Axis>, Storage> counts{Axis{5000, 0.01, 1e8}};
  std::uint64_t samples = 0;
  double least = HUGE_VAL;
  double most = 0;

  [[nodiscard]] double percentile(double percent) const {
    const double rank = std::ceil(percent * samples / 100 - 1e-6);
    std::uint64_t below = 0;
    for (int bin = -1; bin < counts.axis().size(); ++bin) {
      below += counts.at(bin);
      if (below >= rank) return std::min(counts.axis().value(bin + 1), most);
    }
    return most;
  }
};

LatencyHistogram::LatencyHistogram() : bins_{std::make_unique<Bins>()} {}
LatencyHistogram::~LatencyHistogram() = default;

void LatencyHistogram::record(double microseconds) {
  bins_->counts(microseconds);
  bins_->samples += 1;
  bins_->least = std::min(bins_->least, microseconds);
  bins_->most = std::max(bins_->most, microseconds);
}

void LatencyHistogram::add(const LatencyHistogram& other) {
  bins_->counts += other.bins_->counts;
  bins_->samples += other.bins_->samples;
  bins_->least = std::min(bins_->least, other.bins_->least);
  bins_->most = std::max(bins_->most, other.bins_->most);
}

app::Json LatencyHistogram::describe() const {
  if (bins_->samples == 0) return {};
  auto figures = app::Json::object({{"min", bins_->least}});
  for (const double percent : {50.0, 90.0, 99.0, 99.9, 99.99}) {
    figures.set(fmt::format("p{:g}", percent), bins_->percentile(percent));
  }
  figures.set("max", bins_->most);
  return figures;
}

}  // namespace ibpmd::perf
