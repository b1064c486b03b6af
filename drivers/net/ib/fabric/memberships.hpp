// Which of the port's memberships to delete at the SA, and when. The SA keeps one for the whole
// port, so a leave takes the group from the kernel and from every process.
#pragma once

#include <vector>

#include "fabric/group_users.hpp"
#include "ibpmd/base/timers.hpp"

namespace ibpmd::driver {

// It sends nothing and reads no clock.
class Memberships {
 public:
  // `leave`: always, never, or by default when nobody else can be relying on the group.
  Memberships(std::optional<bool> leave, Guid port, std::string root = {})
      : leave_{leave}, users_{port, std::move(root)} {}

  // Each begin_join() has one end_join(). Between them, the request should wait for may_join().
  void begin_join(const GroupKey& key);
  [[nodiscard]] bool may_join(const GroupKey& key) const;
  void end_join(const GroupKey& key, bool refused);
  void give_up(const GroupKey& key);

  // What is given up as the link goes down is kept, until some time after it is back. Leaving would
  // delete a group that has no other listener, and with it the memberships of its senders.
  void on_link_down() noexcept { state_ = State::kLinkDown; }
  void on_link_up(Instant now);
  // The port has stopped, so they are not wanted again.
  void on_stopped();

  // The Deletes to send now. Each has one end_leave().
  [[nodiscard]] std::vector<GroupKey> take_leaves(Instant now);
  void end_leave(const GroupKey& key, bool answered);
  [[nodiscard]] std::size_t leaves_pending() const noexcept { return due_.size() + leaving_; }

 private:
  enum class State : std::uint8_t { kLinkUp, kLinkDown, kStopped };
  struct Entry {
    unsigned joins = 0;  // Under way.
    bool wanted = false;
    bool granted = false;  // Or it may have been.
    bool leaving = false;
  };

  void schedule(const GroupKey& key, Instant when = {}) noexcept;
  void schedule_unwanted(Instant when) noexcept;
  void forget(const GroupKey& key);

  const std::optional<bool> leave_;
  GroupUsers users_;
  std::map<GroupKey, Entry> entries_;
  Timers<GroupKey> due_;
  std::size_t leaving_ = 0;
  State state_ = State::kStopped;
};

}  // namespace ibpmd::driver
