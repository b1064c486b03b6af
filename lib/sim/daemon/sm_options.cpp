#include "ibpmd/sim/daemon/sm_options.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <memory>

#include "ibpmd/base/fd.hpp"

namespace ibpmd::sim {
namespace {

using KeyValues = std::map<std::string, std::string>;

void add_key_value(KeyValues& values, const std::string& line) {
  const Words words = cli::split(line, " \t");
  if (!words.empty()) values[words[0]] = cli::join({words.begin() + 1, words.end()}, " ");
}

// With -c OpenSM only prints its complaints, and then every option as it has read it.
std::string ask_opensm(const Words& lines) {
  const Fd file(memfd_create("opensm.conf", 0));
  const std::string path = fmt::format("/proc/self/fd/{}", file.get());
  write_text(path, cli::join(lines, "\n") + "\n");
  const std::string command = fmt::format(
      "PATH=$PATH:/usr/sbin:/usr/local/sbin opensm -F {} -c /dev/stdout 2>/dev/null", path);
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(command.c_str(), "re"), pclose);
  return output ? cli::load_text(fileno(output.get()), "OpenSM's output") : "";
}

}  // namespace

SmSettings read_sm_options(const Words& lines) {
  SmSettings settings;
  if (lines.empty()) return settings;
  KeyValues given, understood;
  for (const std::string& line : lines) add_key_value(given, line);
  for (const auto& [key, value] : given) {
    const std::string what = "--sm-option " + key;
    if (value.empty()) cli::fail("{} needs a value", what);
    // OpenSM would read a leading zero as octal.
    if (value.size() > 1 && value[0] == '0' && std::isdigit(value[1]))
      std::ignore = cli::to_number(value, what, 0, UINT64_MAX);
    if (key.ends_with("_key")) std::ignore = cli::to_key(value, what);
    if (key == "sa_key") settings.sa_key = cli::to_key(value, what);
    if (key == "lmc") settings.lmc = cli::to_number(value, what, 0, 7);
    if (key == "lmc_esp0") settings.lmc_on_switches = value == "TRUE";
  }

  for (const std::string& line : cli::split(ask_opensm(lines), "\n")) {
    for (const char* complaint : {"Unrecognized token", "Parsing error", "Invalid Cached Option"})
      if (const size_t at = line.find(complaint); at != std::string::npos)
        cli::fail("OpenSM refuses an --sm-option: {}", line.substr(at));
    add_key_value(understood, line);
  }
  for (const auto& [key, value] : given)
    if (understood[key] == "FALSE" && value != "FALSE")
      cli::fail("--sm-option {} takes TRUE or FALSE; OpenSM would read '{}' as FALSE", key,
                cli::excerpt(value));
  return settings;
}

}  // namespace ibpmd::sim
