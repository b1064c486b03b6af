#include "sim/subnet.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <utility>

namespace ibpmd::sim::test {

Outcome shell(const std::string& command) {
  const std::string script =
      "PATH=\"$IBPMD_BUILD_DIR/app/sim:$PATH:/usr/sbin\"; exec 2>&1; " + command;
  FILE* pipe = popen(script.c_str(), "re");
  if (!pipe) throw std::runtime_error("cannot run " + command);
  std::string output;
  for (int c = 0; (c = fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

std::string must(const std::string& command) {
  const Outcome outcome = shell(command);
  if (outcome.status != 0) throw std::runtime_error(command + " failed: " + outcome.output);
  return outcome.output;
}

ibpmd_sim_counters counters(const char* host) {
  ibpmd_sim_counters values{};
  if (ibpmd_sim_read_counters(host, &values) != 0) throw std::runtime_error("no counters");
  return values;
}

void fault(const std::string& words) {
  if (ibpmd_sim_fault(words.c_str()) != 0) throw std::runtime_error("no fault " + words);
}

Subnet::Subnet() : folder(std::filesystem::temp_directory_path() / "ibpmd-sim-test-XXXXXX") {
  if (!getenv("IBPMD_BUILD_DIR"))
    throw std::runtime_error("set IBPMD_BUILD_DIR, or use meson test");
  if (!mkdtemp(folder.data())) throw std::runtime_error("cannot make " + folder);
  std::filesystem::current_path(folder);
  setenv("IBPMD_SIM_DIR", (folder + "/sim").c_str(), 1);
}

Subnet::Subnet(const std::string& up_options) : Subnet() { must("ibpmd-sim up " + up_options); }

Subnet::~Subnet() {
  std::error_code ignored;
  try {
    shell("ibpmd-sim down");
  } catch (const std::runtime_error&) {  // The daemon ends by itself once its folder has gone.
  }
  std::filesystem::current_path("/", ignored);
  std::filesystem::remove_all(folder, ignored);
}

HostProcess::HostProcess(const std::string& host, const std::function<bool()>& body) {
  must("ibpmd-sim exec " + host + " -- true");  // The first use of a host makes its sysfs.
  std::fflush(nullptr);
  pid = fork();
  if (pid != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(100);
  setenv("IBPMD_SIM_HOST", host.c_str(), 1);  // The program links the preload library.
  bool passed = false;
  try {
    passed = body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "on %s: %s\n", host.c_str(), error.what());
  }
  std::fflush(nullptr);
  _exit(passed ? 0 : 1);
}

HostProcess::~HostProcess() {
  if (pid <= 0) return;
  kill(pid, SIGKILL);
  join();
}

bool HostProcess::join() {
  int status = -1;
  waitpid(std::exchange(pid, 0), &status, 0);
  return status == 0;
}

std::atomic<uint32_t>& shared_number() {
  return *new (mmap(nullptr, sizeof(uint32_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                    -1, 0)) std::atomic<uint32_t>{};
}

}  // namespace ibpmd::sim::test
