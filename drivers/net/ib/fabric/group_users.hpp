// Who else on this host relies on a port's membership of a group: other processes, and the kernel.
#pragma once

#include <compare>
#include <set>
#include <string>

#include "ibpmd/base/fd.hpp"
#include "ibpmd/ipoib/link.hpp"

namespace ibpmd::driver {

// One JoinState bit of a port's MCMemberRecord.
struct GroupKey {
  Gid mgid;
  ipoib::JoinState state = ipoib::JoinState::full;

  auto operator<=>(const GroupKey&) const = default;
};

// Each user of a membership holds a shared lock on one byte of /sys/class/infiniband. Every user
// may open that folder, it outlasts an adapter's reset, and the kernel unlocks it when a process
// dies. Whoever leaves holds the next byte meanwhile, so that its Delete cannot undo a new join.
// No call blocks.
class GroupUsers {
 public:
  // `root` stands before every path.
  GroupUsers(Guid port, std::string root);

  void hold(const GroupKey& key) noexcept;
  void let_go(const GroupKey& key) noexcept;
  void begin_leaving(const GroupKey& key) noexcept;
  void end_leaving(const GroupKey& key) noexcept;

  // By another GroupUsers, in any process. True too if that cannot be known, as in a container.
  [[nodiscard]] bool is_held(const GroupKey& key) const noexcept;
  [[nodiscard]] bool is_being_left(const GroupKey& key) const noexcept;

  // The groups of the kernel's IPoIB on this port. Nothing if its interfaces may be hidden from us,
  // as in a container.
  [[nodiscard]] std::optional<std::set<Gid>> kernel_groups() const;

 private:
  [[nodiscard]] off_t byte_of(const GroupKey& key) const noexcept;

  const Guid port_;
  const std::string root_;
  const Fd folder_;
};

}  // namespace ibpmd::driver
