// Files that people write: scripts, topologies and partitions.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace ibpmd::cli {

inline constexpr std::size_t kLargestFile = std::size_t{64} << 20;

// The bytes as they are. Nothing, with errno set, if they cannot be read or are too many.
[[nodiscard]] std::optional<std::string> read_file(const std::string& path);

// The text as an editor shows it, in UTF-8: every line ends in '\n', every blank but a tab is a
// space, and what is invisible is left out. The bytes are UTF-8 unless a byte-order mark says
// otherwise.
[[nodiscard]] std::string decode_text(std::string_view bytes);

// Read and decoded. These fail with a message that names the file.
[[nodiscard]] std::string load_text(const std::string& path);
[[nodiscard]] std::string load_text(int fd, std::string_view name);

}  // namespace ibpmd::cli
