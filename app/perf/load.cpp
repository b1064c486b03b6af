#include "perf/load.hpp"

#include <algorithm>
#include <numeric>

#include "common/failure.hpp"

namespace ibpmd::perf {
namespace {

constexpr std::uint16_t kLargestEthernetFrame = 1514;

SizeMix single_size(std::size_t size) {
  return {std::to_string(size), {static_cast<std::uint16_t>(size)}};
}

// The simple IMIX, 7:4:1, interleaved so that no burst is all of one size.
SizeMix imix(std::size_t smallest, std::size_t largest) {
  const auto fit = [&](std::size_t size) {
    return static_cast<std::uint16_t>(std::clamp(size, smallest, largest));
  };
  const std::uint16_t small = fit(64), medium = fit(590), large = fit(kLargestEthernetFrame);
  return {"imix",
          {small, medium, small, small, medium, small, large, small, medium, small, small, medium}};
}

}  // namespace

double SizeMix::mean_frame() const {
  return std::accumulate(frames.begin(), frames.end(), 0.0) / frames.size();
}

double SizeMix::mean_wire_bytes(const app::LineRate& line, bool with_grh) const {
  double total = 0;
  for (const std::uint16_t frame : frames) total += line.wire_bytes(frame, with_grh);
  return total / frames.size();
}

std::vector<SizeMix> parse_sizes(const std::string& text, std::size_t smallest,
                                 std::size_t largest) {
  std::vector<SizeMix> runs;
  for (const std::string& word : app::split(app::lower_case(text), ", ")) {
    if (word == "imix") {
      runs.push_back(imix(smallest, largest));
    } else if (word == "all") {
      runs.push_back(single_size(smallest));
      for (const std::size_t size : {128, 256, 512, 1024, 1280, int{kLargestEthernetFrame}}) {
        if (size < largest) runs.push_back(single_size(size));
      }
      runs.push_back(single_size(largest));
    } else {
      runs.push_back(single_size(
          app::to_number(word, "a --size other than 'imix' or 'all'", smallest, largest)));
    }
  }
  if (runs.empty()) app::fail("--size needs at least one size, such as 64 or 64,1514 or imix");
  return runs;
}

Rate Rate::parse(const std::string& text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string suffix = app::lower_case(text.substr(digits));
  std::erase(suffix, ' ');
  if (suffix == "%") {
    return {app::to_real(text.substr(0, digits), "a --rate in percent", 1e-6, 100) / 100,
            Unit::kShareOfLine};
  }
  double scale = 1;
  for (const auto& [prefix, factor] : {std::pair{'k', 1e3}, {'m', 1e6}, {'g', 1e9}}) {
    if (scale == 1 && suffix.starts_with(prefix)) {
      scale = factor;
      suffix.erase(0, 1);
    }
  }
  // "10G" alone means bits to iperf3's users and packets to others, so it is refused.
  const bool packets = suffix == "pps" || (suffix.empty() && scale == 1);
  const bool bits = suffix == "bps" || suffix == "b/s" || suffix == "bit/s";
  if (digits == 0 || !(packets || bits) || text.find('B') != std::string::npos) {
    app::fail("--rate must be like 250kpps, 1.5Mpps, 10Gbps or 50%, not '{}'", text);
  }
  return {scale * app::to_real(text.substr(0, digits), "--rate", 0.001, 1e13),
          packets ? Unit::kPackets : Unit::kBits};
}

double Rate::packets_per_second(const SizeMix& mix, const app::LineRate& line,
                                bool with_grh) const {
  if (unit == Unit::kPackets) return value;
  if (unit == Unit::kBits) return value / 8 / mix.mean_frame();
  if (line.bits_per_second == 0) app::fail("the port gives no link speed; give --rate in pps");
  return value * line.bits_per_second / 8 / mix.mean_wire_bytes(line, with_grh);
}

app::Json describe_rate(double packets_per_second, double mean_frame, double mean_wire_bytes,
                        const app::LineRate& line) {
  std::optional<double> share;
  if (line.bits_per_second > 0) {
    share = 100 * packets_per_second * 8 * mean_wire_bytes / line.bits_per_second;
  }
  return app::Json::object({{"mpps", packets_per_second / 1e6},
                            {"gbps", packets_per_second * 8 * mean_frame / 1e9},
                            {"line_rate_percent", share}});
}

}  // namespace ibpmd::perf
