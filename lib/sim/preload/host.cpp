#include "ibpmd/sim/preload/host.hpp"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>

#include <map>

extern "C" {
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreReadsBegin(const char* file, int line);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreReadsEnd(const char* file, int line);
}

namespace ibpmd::sim {
namespace {

// Every read() and write() of the process asks, perhaps from a signal handler.
constinit std::array<bool, 1 << 20> simulated_fds{};
constinit std::atomic<unsigned> forks{};
constinit std::atomic<pid_t> table_owner{};
constinit std::mutex table_mutex, making_mutex;
[[gnu::tls_model("initial-exec")]] constinit thread_local unsigned inside_depth = 0;

std::map<int, std::shared_ptr<File>>& file_table() {
  static auto& table = *new std::map<int, std::shared_ptr<File>>;
  return table;
}

[[gnu::constructor]] void prepare_for_forks() {
  table_owner = getpid();
  static constexpr auto unlock = [] {
    table_mutex.unlock();
    making_mutex.unlock();
  };
  pthread_atfork(
      [] {
        making_mutex.lock();
        table_mutex.lock();
      },
      unlock,
      [] {
        unlock();
        table_owner = getpid();
        ++forks;
        own_counts().umad_files = 0;
      });
}

}  // namespace

int install_file(Fd fd, std::shared_ptr<File> file) {
  require(static_cast<size_t>(fd.get()) < simulated_fds.size(), EMFILE);
  const std::lock_guard lock(table_mutex);
  file.swap(file_table()[fd.get()]);
  std::atomic_ref{simulated_fds[fd.get()]} = true;
  return fd.release();
}

bool is_simulated(int fd) noexcept {
  return static_cast<size_t>(fd) < simulated_fds.size() && std::atomic_ref{simulated_fds[fd]} &&
         !InsideSimulator::now();
}

std::shared_ptr<File> find_file(int fd) {
  const std::lock_guard lock(table_mutex);
  const auto found = file_table().find(fd);
  require(found != file_table().end(), EBADF);
  return found->second;
}

void close_file(int fd) {
  if (table_owner != getpid()) return;  // A child of vfork() shares the table with its parent.
  std::shared_ptr<File> file;
  {
    const std::lock_guard lock(table_mutex);
    std::atomic_ref{simulated_fds[fd]} = false;
    if (auto entry = file_table().extract(fd)) file = std::move(entry.mapped());
  }
  if (file && !file->is_inherited()) file->close();
}

void wait_until_readable(int fd) {
  require(!(fcntl(fd, F_GETFL) & O_NONBLOCK), EAGAIN);
  pollfd readable{fd, POLLIN, 0};
  if (poll(&readable, 1, -1) < 0) throw Errno{errno};
}

Client::Answer call_adapter(Client& daemon, protocol::Op op, uint32_t argument, ByteView body) {
  const NoCancellation uninterruptible;
  Client::Answer answer = daemon.call(op, argument, body);
  if (answer.result == protocol::kWedged) ++own_counts().hung_commands;
  while (answer.result == protocol::kWedged) {
    poll(nullptr, 0, 10);
    answer = daemon.call(op, argument, body, true);
  }
  return answer;
}

OwnCounts& own_counts() {
  static constinit OwnCounts counts{};
  return counts;
}

// ThreadSanitizer has one switch for reads and writes.
InsideSimulator::InsideSimulator() {
  if (inside_depth++ == 0 && AnnotateIgnoreReadsBegin) AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
}

InsideSimulator::~InsideSimulator() {
  if (--inside_depth == 0 && AnnotateIgnoreReadsEnd) AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
}

bool InsideSimulator::now() noexcept { return inside_depth != 0; }

unsigned process_identity() noexcept { return forks; }
std::mutex& creation_mutex() { return making_mutex; }

}  // namespace ibpmd::sim
