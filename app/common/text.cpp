#include "common/text.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>

#include "common/failure.hpp"
#include "ibpmd/base/fd.hpp"
#include "ibpmd/ib/text.hpp"

namespace ibpmd::app {
namespace {

// Insertions, deletions, replacements and swaps of neighbours.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector cost(from.size() + 1, std::vector<std::size_t>(to.size() + 1));
  for (std::size_t i = 0; i <= from.size(); ++i) {
    for (std::size_t j = 0; j <= to.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[from.size()][to.size()];
}

}  // namespace

Words split(std::string_view text, std::string_view separators) {
  Words words;
  for (auto start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const auto end = text.find_first_of(separators, start);
    words.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return words;
}

std::string join(const Words& words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) {
    if (&word != words.data()) text += separator;
    text += word;
  }
  return text;
}

std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::string printable(std::string_view text) {
  std::string safe;
  for (const unsigned char byte : text) {
    if (byte >= ' ' && byte <= '~') {
      safe += static_cast<char>(byte);
    } else {
      safe += fmt::format("\\x{:02x}", byte);
    }
  }
  return safe;
}

std::optional<std::string> nearest(std::string_view word, const Words& candidates) {
  constexpr std::size_t kLongestSlip = 64;
  const std::string typed = lower_case(word.substr(0, kLongestSlip));
  std::optional<std::string> best;
  std::size_t best_distance = typed.size() / 3 + 2;
  for (const std::string& candidate : candidates) {
    std::size_t distance = edit_distance(typed, candidate);
    if (typed.size() > 1 && candidate.starts_with(typed)) distance = std::min(distance, 1UL);
    if (distance < best_distance && distance < candidate.size()) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

std::uint64_t to_number(std::string_view text, std::string_view what, std::uint64_t lowest,
                        std::uint64_t highest) {
  const auto number = parse_number(text, highest);
  if (!number || *number < lowest) {
    fail("{} must be a whole number from {} to {}, not '{}'", what, lowest, highest, text);
  }
  return *number;
}

double to_real(std::string_view text, std::string_view what, double lowest, double highest) {
  double value = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc{} || parsed.ptr != end || !(value >= lowest && value <= highest)) {
    fail("{} must be a number from {} to {}, not '{}'", what, lowest, highest, text);
  }
  return value;
}

Duration to_duration(std::string_view seconds, std::string_view what) {
  const double value = to_real(seconds, fmt::format("{}, in seconds,", what), 0.001, 1e7);
  return std::chrono::round<Duration>(std::chrono::duration<double>{value});
}

std::string with_prefix(double value, std::string_view unit) {
  if (value >= 1e9) return fmt::format("{:.2f} G{}", value / 1e9, unit);
  if (value >= 1e6) return fmt::format("{:.2f} M{}", value / 1e6, unit);
  if (value >= 1e3) return fmt::format("{:.2f} k{}", value / 1e3, unit);
  return fmt::format("{:.0f} {}", value, unit);
}

std::optional<std::string> read_file(const std::string& path) {
  const Fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  return file ? read_all(file.get()) : std::nullopt;
}

std::optional<std::string> read_all(int fd) {
  constexpr std::size_t kLargestFile = std::size_t{64} << 20;
  std::string text;
  std::array<char, 4096> block{};
  while (text.size() < kLargestFile) {
    const ssize_t length = ::read(fd, block.data(), block.size());
    if (length < 0) return std::nullopt;
    if (length == 0) return text;
    text.append(block.data(), length);
  }
  errno = EFBIG;
  return std::nullopt;
}

}  // namespace ibpmd::app
