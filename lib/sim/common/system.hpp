// Unix sockets, shared memory and scheduling, as the daemon and its clients both use them.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <string>
#include <vector>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/base/fd.hpp"

namespace ibpmd::sim {

// A failed system call, real or simulated.
struct Errno {
  int value;
};

inline void require(bool condition, int error) {
  if (!condition) throw Errno{error};
}

// These work however long the folder's path is. They return no descriptor on failure.
Fd connect_in(const std::string& folder, const std::string& name);
Fd listen_in(const std::string& folder, const std::string& name);

ssize_t send_with_fds(int socket, ByteView bytes, const std::vector<Fd>& passed);
// An empty descriptor among those passed stands for any that did not fit the process's limit.
ssize_t receive_with_fds(int socket, ByteSpan bytes, std::vector<Fd>& passed);
// Returns false if the stream ends first.
bool receive_all(int socket, ByteSpan bytes, std::vector<Fd>& passed);

// The process at the other end of a Unix socket.
ucred peer_of(int socket);

Fd duplicate(const Fd& fd);

// Two connected sockets. Once `far` is closed, poll() gives POLLERR on `near`, as it does on the
// files of a device that has been removed.
struct DevicePipe {
  DevicePipe();
  Fd near;
  Fd far;
};

Fd make_shared_memory(size_t size);

// All of a shared memory file.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(const Fd& memory);
  Mapping(Mapping&& other) noexcept { swap(other); }
  Mapping& operator=(Mapping other) noexcept {
    swap(other);
    return *this;
  }
  ~Mapping();

  template <class T>
  [[nodiscard]] T& as() const {
    return *static_cast<T*>(start_);
  }

 private:
  void swap(Mapping& other) noexcept {
    std::swap(start_, other.start_);
    std::swap(size_, other.size_);
  }

  void* start_ = nullptr;
  size_t size_ = 0;
};

void use_every_cpu();
// Lets the calling thread wake on time, even where busy pollers occupy every CPU.
void wake_promptly();

// The state letter of /proc/PID/stat, or 0 if there is no such process.
char process_state(pid_t pid);
// By a signal, by a debugger that holds any of its threads, or by a frozen cgroup.
bool is_stopped(pid_t pid);

}  // namespace ibpmd::sim
