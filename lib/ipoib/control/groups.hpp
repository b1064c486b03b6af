// Multicast groups, the broadcast group among them: joining, joining again, and sending.
#pragma once

#include <map>
#include <set>

#include "ibpmd/base/timers.hpp"
#include "ibpmd/ipoib/control/backlog.hpp"
#include "ibpmd/ipoib/control/interface.hpp"

namespace ibpmd::ipoib {

class Groups {
 public:
  static constexpr std::size_t kMaxSendOnly = 2048;
  // Another user of the port can delete our membership at any time. This bounds the deafness.
  static constexpr Duration kRejoinPeriod = 15s;

  explicit Groups(Context& context);

  // Counted: a group is received while any listen() has no unlisten().
  void listen(const IpAddress& address);
  void unlisten(const IpAddress& address);

  // To the broadcast group, unless the address is multicast.
  void send(const IpAddress& address, const Datagram& datagram);
  // A send-only membership ends without notice when the last listener leaves, so ask again.
  void recheck(const IpAddress& address);
  // A host has announced itself, and may be the listener whose absence ended one of them.
  // `restarted`: its link address has changed. Other announcements may come without end.
  void recheck_all(bool restarted);

  // Asks for every group soon, and twice more after that.
  void rejoin_all();
  void retry_unanswered();
  void detach();
  void on_trap(const Gid& mgid);
  void on_join(RequestId request, const JoinResult& result);

  void tick();
  [[nodiscard]] Instant poll();

  [[nodiscard]] const std::optional<Membership>& broadcast() const { return broadcast_.membership; }
  [[nodiscard]] std::vector<GroupInfo> list() const;

 private:
  struct Group {
    Gid mgid;
    IpAddress address;
    unsigned listeners = 0;
    std::optional<Membership> membership;
    std::uint8_t states_asked = 0;  // JoinState bits that have not been given up.
    std::uint8_t states_held = 0;   // Those of them that the SA has granted.
    std::optional<RequestId> request;
    std::optional<Failure::Kind> failure;  // Of the last request.
    unsigned failures = 0;
    unsigned refusals = 0;
    unsigned early_rejoins = 0;
    Instant asked;
    Instant used;
    Instant settled;  // When the switches will have learnt of a new membership.
    Backlog backlog;

    [[nodiscard]] JoinState wanted() const noexcept {
      return listeners > 0 ? JoinState::full : JoinState::send_only;
    }
    // Why its packets are dropped instead of waiting.
    [[nodiscard]] std::optional<Drop> refusal() const noexcept;
  };
  struct Request {
    Gid mgid;
    JoinState state;
  };

  Group& find_or_add(const IpAddress& address);
  [[nodiscard]] bool make_room_to_send();
  [[nodiscard]] Duration send_only_period() const noexcept;
  void erase(Group& group);
  void schedule(Group& group, Duration delay);
  void ask(Group& group);
  void abandon_request(Group& group);
  void on_joined(Group& group, JoinState state, const Membership& membership);
  void on_failed(Group& group, const Failure& failure);
  void give_up(Group& group, JoinState state);
  void drop_membership(Group& group);
  void flush(Group& group);
  void note_use(Group& group);
  [[nodiscard]] bool may_ask() const noexcept;

  Context& context_;
  std::map<Gid, Group> groups_;
  Group& broadcast_;
  std::size_t listened_ = 0;
  std::map<RequestId, Request> requests_;  // Abandoned ones too.
  std::size_t in_flight_ = 0;
  Instant broadcast_due_ = kNever;         // Apart, so that it never waits behind other groups.
  std::array<Instant, 2> next_recheck_{};  // By `restarted`.
  std::set<Gid> untried_;                  // Send-only groups that have had no result yet.
  Timers<Gid> absent_;                     // Those that do not exist, by when that was found.
  Backlog without_room_;                   // Queues that ask again at the next tick.
  Timers<Gid> joins_due_;
  Timers<Gid> flushes_due_;
};

}  // namespace ibpmd::ipoib
