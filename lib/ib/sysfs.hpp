// What Linux shows of a device in sysfs.
#pragma once

#include <fcntl.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "ibpmd/base/fd.hpp"

namespace ibpmd {

// The file's first line. Nothing, with errno set, if it cannot be read.
[[nodiscard]] inline std::optional<std::string> read_sysfs(const std::string& path) {
  const Fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  std::array<char, 128> buffer{};
  const ssize_t size = file ? ::read(file.get(), buffer.data(), buffer.size()) : -1;
  if (size < 0) return std::nullopt;
  const std::string_view text{buffer.data(), static_cast<std::size_t>(size)};
  return std::string{text.substr(0, text.find('\n'))};
}

}  // namespace ibpmd
