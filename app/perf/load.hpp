// What to send: frame sizes and rates, as users write them and as they are reported.
#pragma once

#include <string>
#include <vector>

#include "common/json.hpp"
#include "common/line_rate.hpp"

namespace ibpmd::perf {

// The frames of one run, which follow each other in a cycle.
struct SizeMix {
  std::string label;
  std::vector<std::uint16_t> frames;

  [[nodiscard]] double mean_frame() const;
  [[nodiscard]] double mean_wire_bytes(const app::LineRate& line, bool with_grh) const;
};

// A list of sizes, "imix" and "all". Each element of the result is one run.
[[nodiscard]] std::vector<SizeMix> parse_sizes(const std::string& text, std::size_t smallest,
                                               std::size_t largest);

struct Rate {
  enum class Unit { kPackets, kBits, kShareOfLine };
  double value = 0;  // For each second, or as a fraction. 0 for as fast as possible.
  Unit unit = Unit::kPackets;

  // "250000", "1.5Mpps", "10Gbps", "50%".
  [[nodiscard]] static Rate parse(const std::string& text);

  [[nodiscard]] double packets_per_second(const SizeMix& mix, const app::LineRate& line,
                                          bool with_grh) const;
};

// mpps, gbps and line_rate_percent.
[[nodiscard]] app::Json describe_rate(double packets_per_second, double mean_frame,
                                      double mean_wire_bytes, const app::LineRate& line);

}  // namespace ibpmd::perf
