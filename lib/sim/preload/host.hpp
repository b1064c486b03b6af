// The process's simulated files, and what all calls on them share.
#pragma once

#include <memory>

#include "ibpmd/sim/common/client.hpp"

namespace ibpmd::sim {

// Methods throw Errno.
class File {
 public:
  virtual ~File() = default;

  virtual size_t read(int /*fd*/, ByteSpan /*buffer*/) { throw Errno{EINVAL}; }
  virtual size_t read_at(int /*fd*/, ByteSpan /*buffer*/, off_t /*offset*/) { throw Errno{ESPIPE}; }
  virtual size_t write(ByteView /*bytes*/) { throw Errno{EINVAL}; }
  // This answer is what sends libibverbs back to write().
  virtual int ioctl(unsigned long /*request*/, void* /*argument*/) { throw Errno{ENOTTY}; }
  virtual void* map(void*, size_t, int /*protection*/, int /*flags*/, off_t) {
    throw Errno{ENODEV};
  }
  // What another process gets when `fd` is sent to it.
  virtual int descriptor_to_pass(int fd) { return fd; }
  // Called before the descriptor closes, in the process that opened it.
  virtual void close() {}

  [[nodiscard]] bool is_inherited() const { return owner_ != getpid(); }

 private:
  pid_t owner_ = getpid();
};

// Returns the descriptor, which now belongs to the application.
int install_file(Fd fd, std::shared_ptr<File> file);
bool is_simulated(int fd) noexcept;
// Throws Errno if there is none.
std::shared_ptr<File> find_file(int fd);
void close_file(int fd);

// Waits as a read() would, or throws EAGAIN or EINTR.
void wait_until_readable(int fd);

// Waits, deaf to signals, for as long as the adapter is wedged.
Client::Answer call_adapter(Client& daemon, protocol::Op op, uint32_t argument, ByteView body);

// What the daemon counts for each host, here for this process alone.
struct OwnCounts {
  std::atomic<uint64_t> commands, hung_commands, umad_files;
};
OwnCounts& own_counts();

// Marks the simulator's own code, which stands for the kernel and the hardware. Its calls to the C
// library are not simulated, and ThreadSanitizer does not watch its memory accesses.
class InsideSimulator {
 public:
  InsideSimulator();
  InsideSimulator(const InsideSimulator&) = delete;
  ~InsideSimulator();

  static bool now() noexcept;
};

// Changes at each fork, in the child. Unlike getpid() it needs no system call.
unsigned process_identity() noexcept;
std::mutex& creation_mutex();

// One lazily made object for each process: a forked child makes its own.
template <class T>
class PerProcess {
 public:
  [[nodiscard]] T* peek() const {
    Made* made = made_;
    return made && made->process == process_identity() ? &made->object : nullptr;
  }

  // It is never destroyed, because other threads may still run while the process exits.
  T& get() {
    if (T* object = peek()) return *object;
    const std::lock_guard lock(creation_mutex());
    if (!peek()) made_ = new Made;
    return *peek();
  }

 private:
  struct Made {
    T object;
    unsigned process = process_identity();
  };

  std::atomic<Made*> made_{};
};

}  // namespace ibpmd::sim
