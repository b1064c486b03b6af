// Text that people type, and text that is shown to them.
#pragma once

#include "ibpmd/cli/files.hpp"
#include "ibpmd/cli/numbers.hpp"
#include "ibpmd/cli/words.hpp"

namespace ibpmd::app {

using cli::excerpt, cli::join, cli::lower_case, cli::nearest, cli::printable, cli::split;
using cli::load_text, cli::read_file;
using cli::to_count, cli::to_duration, cli::to_key, cli::to_number, cli::to_pkey, cli::to_real;
using cli::Words;

[[nodiscard]] inline double in_seconds(Duration duration) {
  return std::chrono::duration<double>{duration}.count();
}

// "1.25 Mpps" for 1250000 and "pps".
[[nodiscard]] inline std::string with_prefix(double value, std::string_view unit) {
  if (value >= 1e9) return fmt::format("{:.2f} G{}", value / 1e9, unit);
  if (value >= 1e6) return fmt::format("{:.2f} M{}", value / 1e6, unit);
  if (value >= 1e3) return fmt::format("{:.2f} k{}", value / 1e3, unit);
  return fmt::format("{:.0f} {}", value, unit);
}

}  // namespace ibpmd::app
