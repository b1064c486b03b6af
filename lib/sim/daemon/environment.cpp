#include "ibpmd/sim/daemon/environment.hpp"

#include <filesystem>

#include "ibpmd/sim/common/client.hpp"

namespace ibpmd::sim {
namespace {

// At the end, because a sanitizer's runtime that is there already must stay first.
void append_to_variable(const char* variable, const std::string& item) {
  const char* now = getenv(variable);
  if (now && std::string_view(now).find(item) != std::string_view::npos) return;
  setenv(variable, (now && *now ? fmt::format("{}:{}", now, item) : item).c_str(), 1);
}

// The loader splits LD_PRELOAD at spaces and colons, and has no way to quote them.
std::string name_for_loader(const std::filesystem::path& library) {
  const auto is_plain = [](const std::string& path) {
    return path.find_first_of(" :") == std::string::npos;
  };
  if (is_plain(library)) return library;
  const auto link = state_directory() / library.filename();
  std::error_code exists;
  std::filesystem::create_symlink(library, link, exists);
  if (is_plain(link)) return link;
  append_to_variable("LD_LIBRARY_PATH", state_directory());
  return library.filename();
}

}  // namespace

void become_on_host(const std::string& host, const std::string& preload, const Words& command) {
  setenv(protocol::kHostVariable, host.c_str(), 1);
  append_to_variable("LD_PRELOAD", name_for_loader(preload));
  // A program that links AddressSanitizer itself would refuse to start behind any preload.
  append_to_variable("ASAN_OPTIONS", "verify_asan_link_order=0");
  std::vector<char*> arguments;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
}

}  // namespace ibpmd::sim
