#include "fabric/group_users.hpp"

#include <fcntl.h>

#include <charconv>
#include <fstream>
#include <map>

#include "ibpmd/ipoib/wire/address.hpp"

namespace ibpmd::driver {
namespace {

// These locks belong to the open file, so two ports of one process count as two users.
std::optional<short> lock_byte(const Fd& file, int command, short type, off_t byte) noexcept {
  struct flock range {};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = byte;
  range.l_len = 1;
  return fcntl(file.get(), command, &range) == 0 ? std::optional{range.l_type} : std::nullopt;
}

// The GID in an IPoIB link address, in hexadecimal with or without colons.
std::optional<Gid> gid_in_link_address(std::string text) {
  std::erase(text, ':');
  std::array<std::uint8_t, ipoib::LinkAddress::kSize> bytes{};
  if (text.size() != 2 * bytes.size()) return std::nullopt;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    std::from_chars(&text[2 * at], &text[2 * at + 2], bytes[at], 16);
  }
  return ipoib::LinkAddress::read(bytes.data()).gid;
}

// Each network namespace mounts a sysfs of its own, with its own locks. Only the first namespace
// has this setting.
Fd open_shared_folder(const std::string& root) {
  if (access((root + "/proc/sys/net/core/netdev_max_backlog").c_str(), F_OK) != 0) return {};
  return Fd{open((root + "/sys/class/infiniband").c_str(), O_RDONLY | O_CLOEXEC)};
}

}  // namespace

GroupUsers::GroupUsers(Guid port, std::string root)
    : port_{port}, root_{std::move(root)}, folder_{open_shared_folder(root_)} {}

// Every release must agree on this.
off_t GroupUsers::byte_of(const GroupKey& key) const noexcept {
  using ipoib::hash_words;
  const std::uint64_t hash = hash_words(hash_words(raw(port_), raw(key.state)),
                                        hash_words(key.mgid.prefix(), raw(key.mgid.guid())));
  return static_cast<off_t>(hash >> 3 << 1);
}

void GroupUsers::hold(const GroupKey& key) noexcept {
  lock_byte(folder_, F_OFD_SETLK, F_RDLCK, byte_of(key));
}

void GroupUsers::let_go(const GroupKey& key) noexcept {
  lock_byte(folder_, F_OFD_SETLK, F_UNLCK, byte_of(key));
}

void GroupUsers::begin_leaving(const GroupKey& key) noexcept {
  lock_byte(folder_, F_OFD_SETLK, F_RDLCK, byte_of(key) + 1);
}

void GroupUsers::end_leaving(const GroupKey& key) noexcept {
  lock_byte(folder_, F_OFD_SETLK, F_UNLCK, byte_of(key) + 1);
}

bool GroupUsers::is_held(const GroupKey& key) const noexcept {
  return lock_byte(folder_, F_OFD_GETLK, F_WRLCK, byte_of(key)) != F_UNLCK;
}

bool GroupUsers::is_being_left(const GroupKey& key) const noexcept {
  return lock_byte(folder_, F_OFD_GETLK, F_WRLCK, byte_of(key) + 1) == F_RDLCK;
}

std::optional<std::set<Gid>> GroupUsers::kernel_groups() const {
  std::set<Gid> groups;
  if (access((root_ + "/sys/module/ib_ipoib").c_str(), F_OK) != 0 && errno == ENOENT) return groups;

  std::map<std::string, bool> is_on_our_port;
  std::ifstream list{root_ + "/proc/net/dev_mcast"};
  for (std::string index, name, users, global, address;
       list >> index >> name >> users >> global >> address;) {
    const std::optional<Gid> mgid = gid_in_link_address(address);
    if (!mgid) continue;
    const auto [interface, is_new] = is_on_our_port.try_emplace(name);
    if (is_new) {
      std::ifstream file{root_ + "/sys/class/net/" + name + "/address"};
      const std::optional<Gid> gid = file >> address ? gid_in_link_address(address) : std::nullopt;
      if (!gid) return std::nullopt;
      interface->second = gid->guid() == port_;
    }
    if (interface->second) groups.insert(*mgid);
  }
  // An interface that we can see lists all-hosts or all-nodes at least.
  return groups.empty() ? std::nullopt : std::optional{groups};
}

}  // namespace ibpmd::driver
