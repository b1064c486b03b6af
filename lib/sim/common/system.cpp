#include "ibpmd/sim/common/system.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstdio>

namespace ibpmd::sim {
namespace {

constexpr size_t kMaxPassedFds = 4;

Fd socket_in(const std::string& folder, const std::string& name, int flags,
             int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  std::string path = folder + "/" + name;
  Fd directory;
  if (path.size() >= sizeof address.sun_path) {
    directory = Fd(open(folder.c_str(), O_PATH | O_CLOEXEC));
    path = "/proc/self/fd/" + std::to_string(directory.get()) + "/" + name;
  }
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  if (!fd || attach(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    return {};
  return fd;
}

struct SocketMessage {
  explicit SocketMessage(ByteView bytes) : data{const_cast<uint8_t*>(bytes.data()), bytes.size()} {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxPassedFds * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Fd connect_in(const std::string& folder, const std::string& name) {
  return socket_in(folder, name, 0, connect);
}

Fd listen_in(const std::string& folder, const std::string& name) {
  Fd fd = socket_in(folder, name, SOCK_NONBLOCK, bind);
  return fd && listen(fd.get(), SOMAXCONN) == 0 ? std::move(fd) : Fd();
}

ssize_t send_with_fds(int socket, ByteView bytes, const std::vector<Fd>& passed) {
  if (passed.empty()) return send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  SocketMessage message(bytes);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(passed.size() * sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  for (size_t i = 0; i < passed.size(); ++i)
    store(CMSG_DATA(rights) + i * sizeof(int), passed[i].get());
  message.header.msg_controllen = CMSG_SPACE(passed.size() * sizeof(int));
  return sendmsg(socket, &message.header, MSG_NOSIGNAL);
}

ssize_t receive_with_fds(int socket, ByteSpan bytes, std::vector<Fd>& passed) {
  SocketMessage message(bytes);
  const ssize_t count = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
  if (const cmsghdr* rights = count > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr)
    for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int))
      passed.emplace_back(load<int>(CMSG_DATA(rights) + at));
  if (count > 0 && (message.header.msg_flags & MSG_CTRUNC)) passed.emplace_back();
  return count;
}

bool receive_all(int socket, ByteSpan bytes, std::vector<Fd>& passed) {
  while (!bytes.empty()) {
    const ssize_t count = receive_with_fds(socket, bytes, passed);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    bytes = bytes.subspan(count);
  }
  return true;
}

Fd duplicate(const Fd& fd) {
  Fd copy(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0));
  require(bool{copy}, EMFILE);
  return copy;
}

DevicePipe::DevicePipe() {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0, EMFILE);
  near = Fd(ends[0]);
  far = Fd(ends[1]);
  fcntl(far.get(), F_SETFL, O_NONBLOCK);
  // Closing a socket that holds unread data resets its peer.
  send(near.get(), "!", 1, MSG_NOSIGNAL);
}

Fd make_shared_memory(size_t size) {
  Fd memory(memfd_create("ibpmd-sim", MFD_CLOEXEC));
  require(bool{memory}, EMFILE);
  require(ftruncate(memory.get(), static_cast<off_t>(size)) == 0, ENOMEM);
  return memory;
}

Mapping::Mapping(const Fd& memory) {
  struct stat status {};
  require(fstat(memory.get(), &status) == 0, EBADF);
  void* start = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  require(start != MAP_FAILED, ENOMEM);
  start_ = start;
  size_ = status.st_size;
}

Mapping::~Mapping() {
  if (start_) munmap(start_, size_);
}

void use_every_cpu() {
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  sched_setaffinity(0, sizeof all, &all);
}

void wake_promptly() {
  prctl(PR_SET_TIMERSLACK, 1000);
  // From Linux 6.12 a thread that asks for a short slice preempts those with longer ones.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_ns, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.slice_ns = 300'000;
  if (attributes.policy == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

char process_state(pid_t pid) {
  const Fd file(open(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 128> line{};
  if (!file || read(file.get(), line.data(), line.size() - 3) <= 0) return 0;
  const char* name_end = std::strrchr(line.data(), ')');
  return name_end ? name_end[2] : '\0';
}

}  // namespace ibpmd::sim
