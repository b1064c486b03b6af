// Paths lead into the folder that the daemon keeps for this host.
#include <fcntl.h>
#include <sys/stat.h>

#include <charconv>

#include "ibpmd/sim/preload/files.hpp"
#include "ibpmd/sim/preload/host.hpp"

namespace ibpmd::sim {
namespace {

constexpr std::string_view kDeviceClass = "/sys/class/infiniband", kNodeFolder = "/dev/infiniband";

constexpr std::string_view kIpoibModule = "/sys/module/ib_ipoib";
// It shows that a process is in its host's first network namespace, as those of a simulated host
// are.
constexpr std::string_view kFirstNamespaceSetting = "/proc/sys/net/core/netdev_max_backlog";

constinit PerProcess<HostClient> attribute_client;

void fill(int fd, const Client::Answer& value) {
  require(value.result >= 0, -value.result);
  require(ftruncate(fd, 0) == 0 && pwrite(fd, value.body.data(), value.body.size(), 0) > 0, EIO);
}

Client::Answer ask_firmware(const std::string& attribute) {
  return call_adapter(attribute_client.get(), protocol::Op::kAttribute, 0, text_bytes(attribute));
}

// As in sysfs, each read from the start gives a new value.
class CounterFile : public File {
 public:
  explicit CounterFile(std::string attribute) : attribute_(std::move(attribute)) {}

  size_t read(int fd, ByteSpan buffer) override {
    const size_t count = read_at(fd, buffer, lseek(fd, 0, SEEK_CUR));
    lseek(fd, static_cast<off_t>(count), SEEK_CUR);
    return count;
  }

  size_t read_at(int fd, ByteSpan buffer, off_t offset) override {
    if (offset == 0) fill(fd, ask_firmware(attribute_));
    const ssize_t count = pread(fd, buffer.data(), buffer.size(), offset);
    if (count < 0) throw Errno{errno};
    return count;
  }

 private:
  std::string attribute_;
};

int open_live_attribute(const std::string& attribute, bool read_once) {
  Fd file = make_shared_memory(0);
  if (read_once || attribute.find("counters/") == std::string::npos) {
    fill(file.get(), ask_firmware(attribute));
    return file.release();
  }
  // A shell reads through a copy of the descriptor, and gets this first value.
  const Client::Answer first =
      attribute_client.get().call(protocol::Op::kAttribute, 0, text_bytes(attribute), true);
  if (first.result >= 0) fill(file.get(), first);
  return install_file(std::move(file), std::make_shared<CounterFile>(attribute));
}

// N, if the path is that of the node `kind`N.
std::optional<uint32_t> node_number(std::string_view path, std::string_view kind) {
  if (!path.starts_with(kNodeFolder)) return std::nullopt;
  path.remove_prefix(kNodeFolder.size());
  if (!path.starts_with(kind)) return std::nullopt;
  uint32_t number = 0;
  const auto [end, error] = std::from_chars(path.begin() + kind.size(), path.end(), number);
  return error == std::errc() && end == path.end() ? std::optional(number) : std::nullopt;
}

}  // namespace

bool is_redirected(const char* path) noexcept {
  const char* volatile checked = path;  // The C library's headers promise that it is never null.
  if (!checked || path[0] != '/') return false;
  const auto starts_with = [path](std::string_view prefix) {
    size_t same = 0;  // A sanitizer's strncmp() is not ready while its runtime starts.
    while (same < prefix.size() && path[same] == prefix[same]) ++same;
    return same == prefix.size();
  };
  return (starts_with(kDeviceClass) || starts_with(kNodeFolder) || starts_with(kIpoibModule) ||
          starts_with(kFirstNamespaceSetting)) &&
         getenv(protocol::kHostVariable);
}

std::string redirect(const char* path) {
  return state_directory() + "/hosts/" + getenv(protocol::kHostVariable) + path;
}

int open_redirected(const char* path, int flags, bool read_once) {
  if (const auto number = node_number(path, "/uverbs")) return open_verbs(*number);
  if (const auto number = node_number(path, "/umad")) return open_umad(*number, flags);
  if (const auto number = node_number(path, "/issm")) return open_issm(*number, flags);
  require((flags & O_ACCMODE) == O_RDONLY && !(flags & O_CREAT), EACCES);
  Fd file(open(redirect(path).c_str(), flags));
  if (!file) throw Errno{errno};
  struct stat status {};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size != 0)
    return file.release();
  std::string attribute = path + kDeviceClass.size();
  attribute.erase(std::unique(attribute.begin(), attribute.end(),
                              [](char a, char b) { return a == '/' && b == '/'; }),
                  attribute.end());
  return open_live_attribute(attribute.substr(1), read_once);
}

}  // namespace ibpmd::sim
