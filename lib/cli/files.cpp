#include "ibpmd/cli/files.hpp"

#include <fcntl.h>
#include <unicode/uchar.h>
#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "ibpmd/base/fd.hpp"
#include "ibpmd/cli/words.hpp"

namespace ibpmd::cli {
namespace {

std::optional<std::string> read_all(int fd) {
  std::string bytes;
  std::array<char, 16384> block{};
  for (;;) {
    const ssize_t length = ::read(fd, block.data(), block.size());
    if (length < 0) return std::nullopt;
    if (length == 0) return bytes;
    if (bytes.size() + length > kLargestFile) break;
    bytes.append(block.data(), length);
  }
  errno = EFBIG;
  return std::nullopt;
}

std::string decode_or_fail(const std::optional<std::string>& bytes, std::string_view name) {
  if (bytes) return decode_text(*bytes);
  if (errno == EFBIG) fail("{} is larger than the limit of {} MiB", name, kLargestFile >> 20);
  fail("cannot read {}: {}", name, std::strerror(errno));
}

}  // namespace

std::optional<std::string> read_file(const std::string& path) {
  const Fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  return file ? read_all(file.get()) : std::nullopt;
}

std::string decode_text(std::string_view bytes) {
  static_assert(U_CHARSET_IS_UTF8, "ICU's default encoding must not follow the locale");
  if (bytes.empty()) return {};
  const auto size = static_cast<std::int32_t>(bytes.size());
  UErrorCode status = U_ZERO_ERROR;
  const icu::UnicodeString decoded{
      bytes.data(), size, ucnv_detectUnicodeSignature(bytes.data(), size, nullptr, &status)};

  std::u16string shown;
  shown.reserve(decoded.length());
  std::size_t returns = 0;  // They end lines by themselves, unless a line feed follows.
  for (std::int32_t at = 0; at < decoded.length(); ++at) {
    const char16_t unit = decoded[at];
    if (returns == 0 && unit >= u' ' && unit <= u'~') {  // Most of a file.
      shown += unit;
      continue;
    }
    // ESC stays, so that a message can show a colour code for what it is.
    if (u_isIDIgnorable(unit) && unit != u'\x1b') continue;
    if (unit == u'\r') {
      ++returns;
      continue;
    }
    if (unit != u'\n') shown.append(returns, u'\n');
    returns = 0;
    shown += unit != u'\n' && unit != u'\t' && u_isUWhiteSpace(unit) ? u' ' : unit;
  }
  std::string text;
  return icu::UnicodeString{false, shown.data(), static_cast<std::int32_t>(shown.size())}
      .toUTF8String(text);
}

std::string load_text(const std::string& path) { return decode_or_fail(read_file(path), path); }

std::string load_text(int fd, std::string_view name) { return decode_or_fail(read_all(fd), name); }

}  // namespace ibpmd::cli
