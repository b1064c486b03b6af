// A private subnet for one test, and code that runs on its hosts.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <string>

#include "ibpmd/sim/control.h"

namespace ibpmd::sim::test {

struct Outcome {
  int status;
  std::string output;  // With standard error.

  [[nodiscard]] bool says(std::string_view text) const {
    return output.find(text) != std::string::npos;
  }
};

// Runs a shell command, with ibpmd-sim and the stock tools in PATH.
Outcome shell(const std::string& command);
// Throws when the command fails.
std::string must(const std::string& command);

// Those of this process if `host` is null.
ibpmd_sim_counters counters(const char* host = nullptr);
void fault(const std::string& words);

// A scratch folder, which is the current one, with $IBPMD_SIM_DIR inside it.
class Subnet {
 public:
  Subnet();
  explicit Subnet(const std::string& up_options);
  Subnet(const Subnet&) = delete;
  ~Subnet();

  std::string folder;
};

// A forked child on a host. The test's own process never opens a device, because libibverbs
// remembers the devices of the first subnet that it sees.
class HostProcess {
 public:
  HostProcess(const std::string& host, const std::function<bool()>& body);
  HostProcess(const HostProcess&) = delete;
  ~HostProcess();

  // Whether the body returned true.
  bool join();

  pid_t pid;
};

// A number that forked children share.
std::atomic<uint32_t>& shared_number();

}  // namespace ibpmd::sim::test
