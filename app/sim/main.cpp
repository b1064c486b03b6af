// ibpmd-sim: starts a simulated InfiniBand subnet, and runs programs on its hosts.
#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>

#include "arguments.hpp"
#include "ibpmd/base/time.hpp"
#include "ibpmd/sim/common/client.hpp"
#include "ibpmd/sim/daemon/environment.hpp"
#include "ibpmd/sim/daemon/server.hpp"

namespace ibpmd::sim {
namespace {

namespace fs = std::filesystem;

std::string find_preload() {
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  for (const char* place : {IBPMD_SIM_BUILT_PRELOAD, IBPMD_SIM_INSTALLED_PRELOAD})
    if (fs::exists(folder / place)) return fs::canonical(folder / place);
  fail("cannot find {}; install ibpmd again", (folder / IBPMD_SIM_INSTALLED_PRELOAD).string());
}

Client::Answer check(Client::Answer answer) {
  if (answer.result >= 0) return answer;
  if (!answer.body.empty()) fail("{}", answer.text());
  if (answer.result != -EIO) fail("the daemon failed: {}", std::strerror(-answer.result));
  fail("no subnet is up in {}; start one with `ibpmd-sim up`", sim_directory());
}

std::string ask_daemon(const Words& words) { return check(Client().command(words)).text(); }

// The daemon holds this lock for as long as it lives.
Fd lock_directory() {
  Fd directory(open(sim_directory().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory) fail("cannot use {}: {}", sim_directory(), std::strerror(errno));
  return flock(directory.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(directory) : Fd();
}

void down() {
  const pid_t daemon = Client().command({"down"}).result;
  const Instant deadline = Clock::now() + std::chrono::seconds(30);
  while (daemon > 0 && process_state(daemon) != 0 && process_state(daemon) != 'Z') {
    if (Clock::now() > deadline) fail("the daemon, process {}, does not end", daemon);
    poll(nullptr, 0, 1);
  }
  // A daemon that was killed leaves its files.
  if (fs::exists(state_directory()) && lock_directory()) remove_state();
}

// Keeps nothing of the caller's: a pipe or a lock that it inherited would outlive `up`.
[[noreturn]] void become_daemon(Plan& plan, Fd listener, const Fd& lock) {
  setsid();
  const int null = open("/dev/null", O_RDWR);
  const int log = open((state_directory() + "/daemon.log").c_str(), O_WRONLY | O_CREAT, 0600);
  dup2(null, STDIN_FILENO);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(log, stream);
  std::vector<int> inherited;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd"))
    inherited.push_back(std::stoi(entry.path().filename()));
  for (const int fd : inherited)
    if (fd > STDERR_FILENO && fd != listener.get() && fd != lock.get()) close(fd);
  fs::current_path("/");
  std::signal(SIGCHLD, SIG_DFL);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::min<rlim_t>(files.rlim_max, 65536);
  setrlimit(RLIMIT_NOFILE, &files);
  use_every_cpu();
  wake_promptly();
  serve(plan, std::move(listener));
}

void start_daemon(Plan& plan) {
  umask(077);  // For the daemon and OpenSM too: the subnet is its owner's alone.
  std::error_code error;
  const bool made_directory = fs::create_directories(sim_directory(), error);
  if (error) fail("cannot make {}: {}", sim_directory(), error.message());
  const Fd lock = lock_directory();
  if (!lock)
    fail("a subnet is already up in {}; stop it with `ibpmd-sim down`, or set another {}",
         sim_directory(), protocol::kDirVariable);
  fs::remove_all(state_directory());
  if (mkdir(state_directory().c_str(), 0700) != 0)
    fail("cannot make {}: {}", state_directory(), std::strerror(errno));
  if (made_directory) write_text(state_directory() + kMadeDirectoryMark, "");
  Fd listener = listen_in(state_directory(), protocol::kSocketName);
  const pid_t daemon = listener ? fork() : -1;
  if (daemon == 0) become_daemon(plan, std::move(listener), lock);
  if (daemon > 0) return;
  const int cause = errno;
  remove_state();
  fail("cannot start the daemon in {}: {}", sim_directory(), std::strerror(cause));
}

// A failed `up` removes the subnet's files, so the log that its message names moves out of them.
std::string keep_named_log(std::string message) {
  constexpr std::string_view kLog = "/opensm.log";
  const size_t start = message.find(state_directory()), end = message.find(kLog, start);
  if (end == std::string::npos) return message;
  const size_t length = end + kLog.size() - start;
  const std::string kept = sim_directory() + "/ibpmd-failed-opensm.log";
  std::error_code error;
  fs::rename(message.substr(start, length), kept, error);
  return message.replace(start, length, error ? "its log, which could not be kept" : kept);
}

void up(const Words& words) {
  UpCommand command = parse_up(words);
  command.options.preload = find_preload();
  Plan plan(command.options);
  for (const std::string& change : plan.changes.lines())
    fmt::print(stderr, "ibpmd-sim: {}\n", change);
  start_daemon(plan);
  try {
    ask_daemon({"host", command.options.sm_host.empty() ? "h1" : command.options.sm_host});
    if (command.start_sm) ask_daemon(parse_sm({"start"}));
    if (!command.standby_host.empty()) ask_daemon(parse_sm({"start", command.standby_host}));
  } catch (const std::runtime_error& error) {
    const std::string message = keep_named_log(error.what());
    down();
    fail("{}", message);
  }
}

int exec(const Words& words) {
  const size_t first = words.size() > 1 && words[1] == "--" ? 2 : 1;
  if (words.size() <= first) fail("usage: ibpmd-sim exec HOST -- COMMAND");
  const std::string host = ask_daemon({"host", words[0]});
  become_on_host(host, find_preload(), {words.begin() + first, words.end()});
  const int cause = errno;
  fmt::print(stderr, "ibpmd-sim: cannot run {}: {}\n", words[first], std::strerror(cause));
  return cause == ENOENT ? 127 : 126;
}

void capture(const std::string& path) {
  sigset_t stop;
  sigemptyset(&stop);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&stop, number);
  Client daemon;
  if (!daemon.connected()) check({-EIO});
  const Fd file(path == "-" ? dup(STDOUT_FILENO)
                            : open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0666));
  if (!file) fail("cannot write {}: {}", path, std::strerror(errno));
  sigprocmask(SIG_BLOCK, &stop, nullptr);
  const Fd signals(signalfd(-1, &stop, 0));
  check(daemon.call(protocol::Op::kCapture));
  fmt::print(stderr, "ibpmd-sim: capturing to {}; Ctrl-C stops\n", path);

  std::array<pollfd, 2> watched{{{daemon.fd(), POLLIN, 0}, {signals.get(), POLLIN, 0}}};
  std::array<char, 65536> chunk;
  for (;;) {
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[1].revents) {
      shutdown(daemon.fd(), SHUT_WR);  // The daemon sends what it still holds, then closes.
      watched[1].fd = -1;
    }
    if (!watched[0].revents) continue;
    const ssize_t count = read(daemon.fd(), chunk.data(), chunk.size());
    if (count <= 0) break;
    if (write(file.get(), chunk.data(), count) != count)
      fail("cannot write {}: {}", path, std::strerror(errno));
  }
  const Client::Answer missed = Client().command({"missed", std::to_string(getpid())});
  if (missed.result == 0 && missed.text() != "0")
    fail("{} lacks {} packets, sent while this command was stopped or could not write", path,
         missed.text());
}

// The daemon and the hosts' programs change folder, and the default lies among other users' files.
void settle_directory() {
  const char* chosen = getenv(protocol::kDirVariable);
  const bool is_default = !chosen || !*chosen;
  const auto refuse_foreign = [](const std::string& path) {
    struct stat status {};
    if (lstat(path.c_str(), &status) == 0 && status.st_uid != geteuid())
      fail("{} belongs to another user; set {} to a folder of your own", path,
           protocol::kDirVariable);
  };
  if (is_default) refuse_foreign(sim_directory());
  if (is_default || geteuid() != 0) refuse_foreign(state_directory());
  setenv(protocol::kDirVariable, fs::absolute(sim_directory()).c_str(), 1);
}

int run(const Words& all) {
  const auto own_end =
      all.size() > 2 && all[0] == "exec" ? all.begin() + 2 : std::ranges::find(all, "--");
  if (std::any_of(all.begin(), own_end, [](const auto& w) { return w == "--help" || w == "-h"; }) ||
      all == Words{"help"}) {
    fmt::print("{}", usage());
    return 0;
  }
  if (all.empty()) {
    fmt::print(stderr, "{}", usage());
    return 2;
  }
  settle_directory();
  const std::string& command = all[0];
  const Words words(all.begin() + 1, all.end());
  if (command == "exec") return exec(words);
  if (all == Words{"--version"}) {
    fmt::print("ibpmd-sim {}\n", IBPMD_VERSION);
  } else if (command == "up") {
    up(words);
  } else if (command == "status") {
    if (!words.empty() && words != Words{"--json"}) fail("usage: ibpmd-sim status [--json]");
    fmt::print("{}", ask_daemon(all));
  } else if (command == "capture") {
    if (parse_operands(words).size() != 1) fail("usage: ibpmd-sim capture FILE");
    capture(words[0]);
  } else if (command == "fault") {
    ask_daemon(all);
  } else if (command == "sm") {
    ask_daemon(parse_sm(words));
  } else if (command == "down") {
    if (!words.empty()) fail("usage: ibpmd-sim down");
    down();
  } else {
    fail("no command '{}'; there are up, exec, status, capture, fault, sm and down", command);
  }
  return 0;
}

}  // namespace
}  // namespace ibpmd::sim

int main(int argc, char** argv) {
  try {
    return ibpmd::sim::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ibpmd-sim: %s\n", error.what());
  } catch (const ibpmd::sim::Errno& error) {
    std::fprintf(stderr, "ibpmd-sim: %s\n", std::strerror(error.value));
  }
  return 1;
}
