#include "ibpmd/sim/fabric/text.hpp"

#include <fcntl.h>

#include <array>
#include <charconv>
#include <cstring>

#include "ibpmd/base/fd.hpp"

namespace ibpmd::sim {
namespace {

constexpr size_t kMaxTextSize = 256U << 20;

std::string narrow_utf16(std::string_view wide) {
  const size_t low = wide.starts_with("\xff\xfe") ? 0 : 1;
  std::string text;
  for (size_t at = 2; at + 1 < wide.size(); at += 2)
    text += wide[at + 1 - low] == 0 ? wide[at + low] : '?';
  return text;
}

}  // namespace

Words split(std::string_view text, char separator) {
  Words words;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    words.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

uint64_t parse_count(std::string_view what, std::string_view text, uint64_t low, uint64_t high) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < low || value > high)
    fail("{} takes a whole number from {} to {}, not '{}'", what, low, high, text);
  return value;
}

double parse_decimal(std::string_view what, std::string_view text, double high) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !(value >= 0 && value <= high))
    fail("{} takes a number from 0 to {}, not '{}'", what, high, text);
  return value;
}

std::string read_text(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string content;
  std::array<char, 16384> chunk;
  for (ssize_t count = 1; count != 0; content.append(chunk.data(), count)) {
    count = file ? read(file.get(), chunk.data(), chunk.size()) : -1;
    if (count < 0) fail("cannot read {}: {}", path, std::strerror(errno));
    if (content.size() > kMaxTextSize) fail("{} is too large to be a text file", path);
  }
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff"))
    content = narrow_utf16(content);
  if (content.starts_with("\xef\xbb\xbf")) content.erase(0, 3);

  std::string text;
  for (size_t at = 0; at < content.size(); ++at) {
    if (content.compare(at, 2, "\xc2\xa0") == 0) {  // A no-break space, from a web page.
      text += ' ';
      ++at;
    } else if (content.compare(at, 2, "\r\n") != 0) {
      text += content[at] == '\r' ? '\n' : content[at];
    }
  }
  return text;
}

void write_text(const std::string& path, std::string_view text) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644));
  if (!file || write(file.get(), text.data(), text.size()) != static_cast<ssize_t>(text.size()))
    fail("cannot write {}: {}", path, std::strerror(errno));
}

std::string printable(std::string_view text) {
  std::string shown(text);
  for (char& c : shown)
    if (c < ' ' || c > '~') c = '?';
  return shown;
}

}  // namespace ibpmd::sim
