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
#include <filesystem>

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

// Empty if it cannot be read.
std::string start_of_file(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(4096, '\0');
  text.resize(std::max<ssize_t>(file ? read(file.get(), text.data(), text.size()) : 0, 0));
  return text;
}

char state_in(const std::string& task_folder) {
  const std::string line = start_of_file(task_folder + "/stat");
  const size_t name_end = line.rfind(')');
  return name_end != std::string::npos && name_end + 2 < line.size() ? line[name_end + 2] : '\0';
}

// A frozen task looks like one that sleeps, so its cgroup must tell: `docker pause` works so.
bool is_frozen(const std::string& process_folder) {
  const std::string groups = "\n" + start_of_file(process_folder + "/cgroup");
  const auto says = [&](std::string_view entry, const std::string& mount, const char* file,
                        const char* word) {
    const size_t found = groups.find(entry), at = found + entry.size();
    if (found == std::string::npos) return false;
    const std::string group = groups.substr(at, groups.find('\n', at) - at);
    return start_of_file(mount + group + file).find(word) != std::string::npos;
  };
  return says("\n0::", "/sys/fs/cgroup", "/cgroup.events", "frozen 1") ||
         says("\n0::", "/sys/fs/cgroup/unified", "/cgroup.events", "frozen 1") ||
         says(":freezer:", "/sys/fs/cgroup/freezer", "/freezer.state", "FROZEN");
}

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

ucred peer_of(int socket) {
  ucred peer{.pid = 0, .uid = ~uid_t{0}, .gid = ~gid_t{0}};
  socklen_t size = sizeof peer;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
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

char process_state(pid_t pid) { return state_in("/proc/" + std::to_string(pid)); }

bool is_stopped(pid_t pid) {
  const std::string folder = "/proc/" + std::to_string(pid);
  std::error_code gone;
  for (std::filesystem::directory_iterator task(folder + "/task", gone), end; task != end;
       task.increment(gone))
    if (const char state = state_in(task->path()); state == 'T' || state == 't') return true;
  return is_frozen(folder);
}

}  // namespace ibpmd::sim
