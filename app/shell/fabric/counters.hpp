// The error counters of every port.
#pragma once

#include "shell/fabric/map.hpp"

namespace ibpmd::shell::fabric {

struct ErrorCounter {
  const char* name;       // As in `show counters`.
  const char* spec_name;  // As in the specification, perfquery and ibqueryerrors.
  std::uint32_t largest;  // Where it stops counting.
  std::uint32_t (*read)(const mad::PortCounters&);
};

inline constexpr std::size_t kErrorCounterCount = 13;
extern const std::array<ErrorCounter, kErrorCounterCount> kErrorCounters;

// For each of kErrorCounters, the highest value that is no finding. Nothing ignores the counter.
struct ErrorLimits {
  // For all but xmit_wait, which counts congestion and is rarely zero.
  explicit ErrorLimits(std::uint32_t limit = 0);
  // Takes the NAME=LIMIT lines of ibqueryerrors' threshold file.
  void read(std::string_view text, const std::string& file_name);

  std::array<std::optional<std::uint32_t>, kErrorCounterCount> values;
};

// Reads them all, and then again those that are not zero. With an interval, it waits so long and
// reads them all again.
void read_counters(Connection& connection, Map& map, const ErrorLimits& limits,
                   std::optional<Duration> interval);

// Returns the number of ports. Agents that fail are marked in the map.
std::size_t clear_errors(Connection& connection, Map& map);

}  // namespace ibpmd::shell::fabric
