// Gives IPoIB what it asks of the fabric: answers from the SA, made into handles and attachments.
#pragma once

#include <deque>
#include <set>

#include "data_path.hpp"
#include "fabric/memberships.hpp"
#include "ibpmd/ipoib/control/interface.hpp"
#include "ibpmd/mad/diagnosis.hpp"
#include "ibpmd/mad/engine.hpp"

namespace ibpmd::driver {

class FabricLink final : public ipoib::Link {
 public:
  FabricLink(PortState& port, mad::Engine& engine, CommandThread& commands, Guid guid)
      : port_{port},
        engine_{engine},
        commands_{commands},
        memberships_{port.devargs.leave_groups, guid} {}

  // Call these before the interface attaches, and after it has detached.
  void connect(DataPath& data_path, const Gid& gid);
  void disconnect();

  void set_limits(const mad::LinkLimits& limits) noexcept { limits_ = limits; }
  // Why the last join of the broadcast group was refused. Empty if it was not.
  [[nodiscard]] const std::string& broadcast_refusal() const noexcept { return broadcast_refusal_; }

  // Gives the interface the results that are ready.
  void report_to(ipoib::Interface& interface, Instant now);
  // Asks the SA for something whose outcome does not matter, but that a stop should wait for.
  void submit_cleanup(mad::Query<std::monostate> query);
  [[nodiscard]] std::size_t cleanups_pending() const noexcept {
    return cleanups_ + memberships_.leaves_pending();
  }
  void leave_groups() { memberships_.on_stopped(); }

  // Whether the send queue has been full since the last call.
  [[nodiscard]] bool take_congested() noexcept { return std::exchange(congested_, false); }
  [[nodiscard]] bool is_congested() const noexcept { return congested_; }

  void resolve_path(ipoib::RequestId request, const Gid& destination) override;
  void join(ipoib::RequestId request, const ipoib::JoinRequest& join) override;
  void stop_receiving(const Gid& mgid) override;
  void leave(const Gid& mgid, ipoib::JoinState state) override;
  [[nodiscard]] ipoib::Route route(ipoib::AddressHandle handle, Qpn qpn) override;
  [[nodiscard]] ipoib::Route route(ipoib::AddressHandle handle,
                                   const std::shared_ptr<const ipoib::Steering>& steering) override;
  void release(ipoib::AddressHandle handle) override;
  [[nodiscard]] bool send(ipoib::Route route, ipoib::EtherType type, ByteView payload,
                          bool for_application) override;
  void count(ipoib::Drop reason) override;
  void answer(const ipoib::Waiter& waiter, std::optional<ipoib::Drop> refusal) override;
  void notice(ipoib::Severity severity, std::string_view text) override;

 private:
  // A request of the interface's, from one spell of being connected.
  struct Ticket {
    ipoib::RequestId request;
    std::uint64_t connection;
  };

  // A join that waits for somebody's Delete of the same membership to be answered.
  struct HeldJoin {
    ipoib::RequestId request;
    ipoib::JoinRequest join;
    Instant until;
  };

  void send_join(ipoib::RequestId request, const ipoib::JoinRequest& join);
  void tend_memberships(Instant now);
  [[nodiscard]] bool is_current(const Ticket& ticket) const noexcept;
  void on_join_failed(const Ticket& ticket, const mad::Request& join, const mad::Failure& failure);
  void on_joined(const Ticket& ticket, const ipoib::JoinRequest& join,
                 const ipoib::Membership& membership);
  void finish_join(const Ticket& ticket, ipoib::Membership membership);

  PortState& port_;
  mad::Engine& engine_;
  CommandThread& commands_;
  Memberships memberships_;
  std::vector<HeldJoin> held_joins_;
  DataPath* data_path_ = nullptr;
  Gid gid_;
  mad::LinkLimits limits_;
  std::optional<ipoib::RequestId> broadcast_request_;
  std::string broadcast_refusal_;
  bool congested_ = false;
  std::uint64_t connection_ = 0;
  unsigned cleanups_ = 0;

  std::map<ipoib::RequestId, mad::RequestId> at_sa_;
  // As they will be once the commands under way have run.
  std::map<Gid, Lid> attached_;
  std::optional<QKey> qkey_;
  std::deque<std::pair<ipoib::RequestId, ipoib::PathResult>> paths_;
  std::deque<std::pair<ipoib::RequestId, ipoib::JoinResult>> joins_;
};

}  // namespace ibpmd::driver
