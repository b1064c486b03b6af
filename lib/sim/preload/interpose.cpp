// The C library calls through which programs reach an InfiniBand kernel.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <cstdarg>
#include <cstdio>

#include "ibpmd/sim/preload/device_thread.hpp"
#include "ibpmd/sim/preload/files.hpp"
#include "ibpmd/sim/preload/host.hpp"

// The function that `name` hides. No guarded static: a sanitizer calls some of these as it starts.
#define NEXT(name)                                           \
  [] {                                                       \
    static constinit std::atomic<void*> next{};              \
    if (!next) next = dlsym(RTLD_NEXT, #name);               \
    return reinterpret_cast<decltype(&::name)>(next.load()); \
  }()

#define OPEN_MODE(flags)                                                      \
  va_list arguments;                                                          \
  va_start(arguments, flags);                                                 \
  const bool creates = ((flags)&O_CREAT) || ((flags)&O_TMPFILE) == O_TMPFILE; \
  const mode_t mode = creates ? va_arg(arguments, mode_t) : 0;                \
  va_end(arguments)

namespace ibpmd::sim {
namespace {

template <class Result, class Body>
Result system_call(Result on_error, Body body) {
  int error = errno;
  Result result = on_error;
  try {
    const InsideSimulator inside;
    result = body();
  } catch (const Errno& failure) {
    error = failure.value;
  } catch (const std::bad_alloc&) {
    error = ENOMEM;
  }
  errno = error;
  return result;
}

// Calls `use` with the path that `path` stands for.
template <class Use>
auto with_path(const char* path, Use use) {
  return is_redirected(path) ? use(redirect(path).c_str()) : use(path);
}

int open_simulated(const char* path, int flags) {
  return system_call(-1, [=] { return open_redirected(path, flags, false); });
}

FILE* fopen_simulated(const char* path, const char* mode) {
  const int fd = system_call(-1, [=] {
    return open_redirected(path, (mode[0] == 'r' ? O_RDONLY : O_WRONLY) | O_CLOEXEC, true);
  });
  return fd < 0 ? nullptr : fdopen(fd, mode);
}

ByteSpan buffer_at(void* start, size_t size) { return {static_cast<uint8_t*>(start), size}; }

// Registered pages stay with the adapter, whatever the process maps in their place.
void note_unmapped(void* start, size_t length) {
  DeviceThread* device = InsideSimulator::now() ? nullptr : DeviceThread::peek();
  if (!device) return;
  const InsideSimulator inside;
  DeviceThread::Access(*device)->note_unmapped(buffer_at(start, length));
}

// A forbidden node has no permissions at all, and refuses root too.
int check_access(const char* path, int mode) {
  struct stat status {};
  if (stat(path, &status) != 0) return -1;
  return system_call(-1, [&] {
    require(mode == F_OK || (status.st_mode & ACCESSPERMS) != 0, EACCES);
    return 0;
  });
}

template <class Visit>
void for_each_passed_descriptor(msghdr& message, Visit visit) {
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int))
      visit(CMSG_DATA(part) + at);
  }
}

}  // namespace
}  // namespace ibpmd::sim

namespace sim = ibpmd::sim;

#pragma GCC visibility push(default)
// NEXT() drops the attributes of the C library's declarations.
#pragma GCC diagnostic ignored "-Wignored-attributes"
extern "C" {

int open(const char* path, int flags, ...) {
  OPEN_MODE(flags);
  return sim::is_redirected(path) ? sim::open_simulated(path, flags)
                                  : NEXT(open)(path, flags, mode);
}

int openat(int folder, const char* path, int flags, ...) {
  OPEN_MODE(flags);
  return sim::is_redirected(path) ? sim::open_simulated(path, flags)
                                  : NEXT(openat)(folder, path, flags, mode);
}

int __open_2(const char* path, int flags) { return open(path, flags); }
int __openat_2(int folder, const char* path, int flags) { return openat(folder, path, flags); }

FILE* fopen(const char* path, const char* mode) {
  return sim::is_redirected(path) ? sim::fopen_simulated(path, mode) : NEXT(fopen)(path, mode);
}

DIR* opendir(const char* path) { return sim::with_path(path, NEXT(opendir)); }

int scandir(const char* path, dirent*** names, int (*filter)(const dirent*),
            int (*compare)(const dirent**, const dirent**)) {
  return sim::with_path(path, [=](auto* at) { return NEXT(scandir)(at, names, filter, compare); });
}

int stat(const char* path, struct stat* status) noexcept {
  return sim::with_path(path, [=](auto* at) { return NEXT(stat)(at, status); });
}

// The nodes are links to /dev/null, which nobody is meant to see.
int lstat(const char* path, struct stat* status) noexcept {
  return sim::is_redirected(path) ? stat(path, status) : NEXT(lstat)(path, status);
}

int fstatat(int folder, const char* path, struct stat* status, int flags) noexcept {
  return sim::is_redirected(path) ? stat(path, status) : NEXT(fstatat)(folder, path, status, flags);
}

int statx(int folder, const char* path, int flags, unsigned mask, struct statx* status) noexcept {
  if (sim::is_redirected(path)) flags &= ~AT_SYMLINK_NOFOLLOW;
  return sim::with_path(path,
                        [=](auto* at) { return NEXT(statx)(folder, at, flags, mask, status); });
}

// `ls -l` asks, and complains if the path is not there.
ssize_t getxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  return sim::with_path(path, [=](auto* at) { return NEXT(getxattr)(at, name, value, size); });
}

ssize_t lgetxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  return sim::with_path(path, [=](auto* at) { return NEXT(lgetxattr)(at, name, value, size); });
}

int access(const char* path, int mode) noexcept {
  return sim::is_redirected(path) ? sim::check_access(path, mode) : NEXT(access)(path, mode);
}

int faccessat(int folder, const char* path, int mode, int flags) noexcept {
  return sim::is_redirected(path) ? sim::check_access(path, mode)
                                  : NEXT(faccessat)(folder, path, mode, flags);
}

// Without RDMA netlink, libibverbs finds devices in sysfs.
int socket(int domain, int type, int protocol) noexcept {
  if (domain != AF_NETLINK || protocol != NETLINK_RDMA || !getenv(sim::protocol::kHostVariable))
    return NEXT(socket)(domain, type, protocol);
  errno = EPROTONOSUPPORT;
  return -1;
}

ssize_t read(int fd, void* buffer, size_t size) {
  if (!sim::is_simulated(fd)) return NEXT(read)(fd, buffer, size);
  return sim::system_call<ssize_t>(
      -1, [=] { return sim::find_file(fd)->read(fd, sim::buffer_at(buffer, size)); });
}

ssize_t pread(int fd, void* buffer, size_t size, off_t offset) {
  if (!sim::is_simulated(fd)) return NEXT(pread)(fd, buffer, size, offset);
  return sim::system_call<ssize_t>(
      -1, [=] { return sim::find_file(fd)->read_at(fd, sim::buffer_at(buffer, size), offset); });
}

ssize_t __read_chk(int fd, void* buffer, size_t size, size_t room) {
  return sim::is_simulated(fd) ? read(fd, buffer, std::min(size, room))
                               : NEXT(__read_chk)(fd, buffer, size, room);
}

ssize_t __pread_chk(int fd, void* buffer, size_t size, off_t offset, size_t room) {
  return sim::is_simulated(fd) ? pread(fd, buffer, std::min(size, room), offset)
                               : NEXT(__pread_chk)(fd, buffer, size, offset, room);
}

ssize_t write(int fd, const void* data, size_t size) {
  if (!sim::is_simulated(fd)) return NEXT(write)(fd, data, size);
  return sim::system_call<ssize_t>(-1, [=] {
    return sim::find_file(fd)->write({static_cast<const uint8_t*>(data), size});
  });
}

int ioctl(int fd, unsigned long request, ...) noexcept {
  va_list arguments;
  va_start(arguments, request);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (!sim::is_simulated(fd) || request == FIONBIO || request == FIOCLEX || request == FIONCLEX)
    return NEXT(ioctl)(fd, request, argument);
  return sim::system_call(-1, [=] { return sim::find_file(fd)->ioctl(request, argument); });
}

void* mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset) noexcept {
  if (flags & MAP_FIXED) sim::note_unmapped(address, length);
  if ((flags & MAP_ANONYMOUS) || !sim::is_simulated(fd))
    return NEXT(mmap)(address, length, protection, flags, fd, offset);
  return sim::system_call(MAP_FAILED, [=] {
    return sim::find_file(fd)->map(address, length, protection, flags, offset);
  });
}

int munmap(void* address, size_t length) noexcept {
  sim::note_unmapped(address, length);
  return NEXT(munmap)(address, length);
}

ssize_t sendmsg(int socket, const msghdr* given, int flags) {
  msghdr message = *given;
  bool simulated = false;
  sim::for_each_passed_descriptor(
      message, [&](const uint8_t* fd) { simulated |= sim::is_simulated(ibpmd::load<int>(fd)); });
  if (!simulated) return NEXT(sendmsg)(socket, given, flags);
  return sim::system_call<ssize_t>(-1, [&] {
    ibpmd::Bytes control(message.msg_controllen);
    message.msg_control = std::memcpy(control.data(), given->msg_control, control.size());
    sim::for_each_passed_descriptor(message, [](uint8_t* place) {
      const int fd = ibpmd::load<int>(place);
      try {
        ibpmd::store(place, sim::find_file(fd)->descriptor_to_pass(fd));
      } catch (const sim::Errno&) {
        return;  // An ordinary one.
      }
    });
    const ssize_t sent = NEXT(sendmsg)(socket, &message, flags);
    sim::require(sent >= 0, errno);
    return sent;
  });
}

int close(int fd) {
  if (sim::is_simulated(fd)) sim::system_call(0, [=] { return sim::close_file(fd), 0; });
  return NEXT(close)(fd);
}

}  // extern "C"
#pragma GCC visibility pop

// On a 64-bit machine these differ from the above in their names alone.
static_assert(sizeof(off_t) == 8 && sizeof(long) == 8);
#define SAME_AS(name, target) \
  asm(".globl " #name "\n.type " #name ", %function\n.set " #name ", " #target)
SAME_AS(open64, open);
SAME_AS(openat64, openat);
SAME_AS(__open64_2, __open_2);
SAME_AS(__openat64_2, __openat_2);
SAME_AS(fopen64, fopen);
SAME_AS(scandir64, scandir);
SAME_AS(stat64, stat);
SAME_AS(lstat64, lstat);
SAME_AS(fstatat64, fstatat);
SAME_AS(pread64, pread);
SAME_AS(__pread64_chk, __pread_chk);
SAME_AS(mmap64, mmap);
