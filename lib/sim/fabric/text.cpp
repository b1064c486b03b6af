#include "ibpmd/sim/fabric/text.hpp"

#include <fcntl.h>

#include <cstring>

#include "ibpmd/base/fd.hpp"

namespace ibpmd::sim {

Words split(std::string_view text, char separator) {
  Words words;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    words.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

std::string read_text(const std::string& path) {
  auto text = cli::read_file(path);
  if (!text) fail("cannot read {}: {}", path, std::strerror(errno));
  return std::move(*text);
}

void write_text(const std::string& path, std::string_view text) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644));
  if (!file || write(file.get(), text.data(), text.size()) != static_cast<ssize_t>(text.size()))
    fail("cannot write {}: {}", path, std::strerror(errno));
}

}  // namespace ibpmd::sim
