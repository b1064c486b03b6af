#include "support/subnet.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <rte_eal.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <system_error>

#include "ibpmd/base/fd.hpp"

namespace ibpmd::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInsideVariable = "IBPMD_TEST_ON_SUBNET";
constexpr const char* kSimulator = "app/sim/ibpmd-sim";

fs::path this_program() { return fs::read_symlink("/proc/self/exe"); }

fs::path build_folder() {
  for (fs::path folder = this_program(); folder.has_relative_path();) {
    folder = folder.parent_path();
    if (fs::exists(folder / kSimulator)) return folder;
  }
  throw std::runtime_error{fmt::format("build {} first", kSimulator)};
}

std::vector<char*> as_argv(Words& words) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  return argv;
}

pid_t spawn_sim(Words arguments, int output) {
  arguments.insert(arguments.begin(), build_folder() / kSimulator);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  pid_t child = 0;
  const std::vector<char*> argv = as_argv(arguments);
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error{error, std::generic_category(), arguments[0]};
  return child;
}

// As a shell reports it.
int exit_status(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) throw std::system_error{errno, std::generic_category(), "waitpid"};
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

std::atomic<pid_t> supervised{0};
std::atomic<bool> interrupted{false};

// We outlive the program, to take the subnet down.
void end_supervised(int /*signal*/) {
  interrupted = true;
  if (const pid_t child = supervised) kill(child, SIGKILL);
}

int supervise(char** argv, const Setup& setup) {
  std::string folder = fs::temp_directory_path() / "ibpmd-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    throw std::system_error{errno, std::generic_category(), folder};
  }
  setenv("IBPMD_SIM_DIR", (folder + "/sim").c_str(), 1);
  setenv("RUNTIME_DIRECTORY", folder.c_str(), 1);
  // EAL refuses a driver's path below a world-writable folder, but takes a bare name.
  setenv("LD_LIBRARY_PATH", (build_folder() / "drivers/net/ib").c_str(), 1);
  setenv(kInsideVariable, "1", 1);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) std::signal(signal, end_supervised);

  const Fd quiet{open("/dev/null", O_WRONLY | O_CLOEXEC)};
  Words up = setup.up;
  up.insert(up.begin(), "up");
  int status = exit_status(spawn_sim(up, quiet.get()));
  if (status == 0) {
    Words exec = {"exec", setup.host, "--"};
    exec.insert(exec.end(), setup.wrapper.begin(), setup.wrapper.end());
    exec.push_back(this_program());
    for (char** argument = argv + 1; *argument != nullptr; ++argument) exec.emplace_back(*argument);
    supervised = spawn_sim(exec, STDOUT_FILENO);
    if (interrupted) end_supervised(0);
    status = exit_status(supervised);
    supervised = 0;
    const int down = exit_status(spawn_sim({"down"}, quiet.get()));
    if (status == 0) status = down;
  }
  fs::remove_all(folder);
  return status;
}

std::string floating_lcores(unsigned count) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::string cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus += fmt::format("{}{}", cpus.empty() ? "" : ",", cpu);
  }
  return fmt::format("(0-{})@({})", count - 1, cpus);
}

// DPDK's mlx5 driver turns it on as EAL loads it, unless libibverbs has seen memory before.
void forgo_fork_protection() {
  void* const verbs = dlopen("libibverbs.so.1", RTLD_NOW);
  using DontFork = int(void*, std::size_t);
  reinterpret_cast<DontFork*>(dlsym(verbs, "ibv_dontfork_range"))(nullptr, 0);
}

int run_in_eal(const Setup& setup, const std::function<int()>& body) {
  if (!setup.fork_protection) forgo_fork_protection();
  const char* level = std::getenv("IBPMD_TEST_LOG");
  Words words = {"test",
                 "--no-pci",
                 "--lcores=" + floating_lcores(setup.lcores),
                 "-dlibrte_net_ib.so",
                 "--log-level=lib.eal:warning",
                 "--log-level=lib.telemetry:error",
                 fmt::format("--log-level=pmd.net.ib:{}", level != nullptr ? level : "notice")};
  words.insert(words.end(), setup.memory.begin(), setup.memory.end());
  words.insert(words.end(), setup.eal.begin(), setup.eal.end());
  std::vector<char*> argv = as_argv(words);
  if (rte_eal_init(static_cast<int>(words.size()), argv.data()) < 0) return EXIT_FAILURE;
  const int status = body();
  return rte_eal_cleanup() == 0 ? status : EXIT_FAILURE;
}

}  // namespace

int run_on_subnet(char** argv, const Setup& setup, const std::function<int()>& body) {
  try {
    return std::getenv(kInsideVariable) != nullptr ? run_in_eal(setup, body)
                                                   : supervise(argv, setup);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", argv[0], error.what());
    return EXIT_FAILURE;
  }
}

std::string sim(const Words& arguments) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error{errno, std::generic_category(), "pipe"};
  }
  const Fd reader{ends[0]};
  const pid_t child = spawn_sim(arguments, Fd{ends[1]}.get());
  std::string output;
  std::array<char, 4096> chunk{};
  while (const ssize_t length = read(reader.get(), chunk.data(), chunk.size())) {
    if (length > 0) output.append(chunk.data(), length);
    if (length < 0 && errno != EINTR) break;
  }
  if (const int status = exit_status(child)) {
    throw std::runtime_error{fmt::format("ibpmd-sim {} ended with {}", arguments.at(0), status)};
  }
  return output;
}

}  // namespace ibpmd::test
