#include "fabric/fabric_link.hpp"

#include "ibpmd/mad/sa.hpp"
#include "log.hpp"

namespace ibpmd::driver {
namespace {

using namespace std::chrono_literals;
using FailureKind = ipoib::Failure::Kind;

// A late answer to any of the tries counts, so an SA that is 10 s behind is still heard.
constexpr mad::Options kSaOptions{
    .timeout = 250ms, .max_timeout = 1s, .retries = 12, .deadline = 20s};
constexpr mad::Options kCleanupOptions{.timeout = 200ms, .retries = 1, .deadline = 1s};

// For the question why a join was refused. The next try at that join waits for it.
constexpr mad::Options kQuestionOptions{.timeout = 250ms, .retries = 1, .deadline = 1s};

ipoib::Failure to_failure(const mad::Failure& failure) {
  if (failure.kind != mad::Failure::Kind::kRefused)
    return {FailureKind::no_answer, failure.message};
  return {failure.status == mad::kSaNoResources ? FailureKind::exhausted : FailureKind::refused,
          failure.message};
}

ipoib::Failure to_failure(const Error& error) {
  const bool exhausted = error.code == ENOSPC || error.code == ENOMEM;
  return {exhausted ? FailureKind::exhausted : FailureKind::refused, error.message};
}

mad::JoinState to_mad(ipoib::JoinState state) { return mad::JoinState{raw(state)}; }

}  // namespace

void FabricLink::connect(DataPath& data_path, const Gid& gid) {
  data_path_ = &data_path;
  gid_ = gid;
}

void FabricLink::disconnect() {
  ++connection_;
  memberships_.on_link_down();
  for (const HeldJoin& held : std::exchange(held_joins_, {})) {
    memberships_.end_join({held.join.mgid, held.join.state}, true);
  }
  for (const auto& [request, id] : std::exchange(at_sa_, {})) engine_.cancel(id);
  for (const auto& [request, result] : std::exchange(paths_, {})) {
    if (result) release(result->handle);
  }
  for (const auto& [request, result] : std::exchange(joins_, {})) {
    if (result) release(result->handle);
  }
  while (!attached_.empty()) stop_receiving(Gid{attached_.begin()->first});
  qkey_.reset();
  broadcast_refusal_.clear();
  data_path_ = nullptr;
}

void FabricLink::report_to(ipoib::Interface& interface, Instant now) {
  tend_memberships(now);
  while (!joins_.empty()) {
    const auto next = std::move(joins_.front());
    joins_.pop_front();
    if (next.first == broadcast_request_) {
      const bool refused = !next.second && next.second.error().kind != FailureKind::no_answer;
      broadcast_refusal_ = refused ? next.second.error().detail : "";
      if (next.second) memberships_.on_link_up(now);
    }
    interface.on_join(next.first, next.second, now);
  }
  while (!paths_.empty()) {
    const auto next = std::move(paths_.front());
    paths_.pop_front();
    interface.on_path(next.first, next.second, now);
  }
}

bool FabricLink::is_current(const Ticket& ticket) const noexcept {
  return ticket.connection == connection_;
}

void FabricLink::resolve_path(ipoib::RequestId request, const Gid& destination) {
  const Ticket ticket{request, connection_};
  const auto on_answer = [this, ticket](const mad::Reply<Path>& reply) {
    if (!is_current(ticket)) return;
    at_sa_.erase(ticket.request);
    if (!reply) return void(paths_.emplace_back(ticket.request, to_failure(reply.error())));
    data_path_->resources().acquire(
        *reply, [this, ticket, path = *reply,
                 owner = &data_path_->resources()](const Result<ipoib::AddressHandle>& handle) {
          if (!is_current(ticket)) return handle ? owner->release(*handle) : void();
          paths_.emplace_back(ticket.request,
                              handle ? ipoib::PathResult{ipoib::ResolvedPath{path, *handle}}
                                     : to_failure(handle.error()));
        });
  };
  at_sa_[request] = engine_.submit(mad::sa::path(gid_, destination, data_path_->pkey()->key),
                                   on_answer, kSaOptions);
}

void FabricLink::join(ipoib::RequestId request, const ipoib::JoinRequest& join) {
  memberships_.begin_join({join.mgid, join.state});
  if (memberships_.may_join({join.mgid, join.state})) return send_join(request, join);
  // Only as long as a Delete can take, since its sender may have been paused.
  held_joins_.push_back({request, join, Clock::now() + kCleanupOptions.deadline});
}

void FabricLink::tend_memberships(Instant now) {
  for (const HeldJoin& held : std::exchange(held_joins_, {})) {
    if (now >= held.until || memberships_.may_join({held.join.mgid, held.join.state})) {
      send_join(held.request, held.join);
    } else {
      held_joins_.push_back(held);
    }
  }
  for (const GroupKey& key : memberships_.take_leaves(now)) {
    const auto on_answer = [this, key](const mad::Reply<std::monostate>& reply) {
      memberships_.end_leave(key, reply || reply.error().kind == mad::Failure::Kind::kRefused);
    };
    try {
      engine_.submit(mad::sa::leave(key.mgid, gid_, to_mad(key.state)), on_answer, kCleanupOptions);
    } catch (const std::bad_alloc&) {
      memberships_.end_leave(key, false);
    }
  }
}

void FabricLink::send_join(ipoib::RequestId request, const ipoib::JoinRequest& join) {
  const Ticket ticket{request, connection_};
  // Linux asks with the membership bit set, on a limited member too.
  const PKey pkey = as_full_member(data_path_->pkey()->key);
  auto query = join.like ? mad::sa::join_or_create(join.mgid, gid_, pkey, to_mad(join.state),
                                                   join.like->qkey, join.like->path)
                         : mad::sa::join(join.mgid, gid_, pkey, to_mad(join.state));
  auto on_answer = [this, ticket, join,
                    asked = query.request](const mad::Reply<mad::McMemberRecord>& reply) {
    memberships_.end_join({join.mgid, join.state},
                          !reply && reply.error().kind == mad::Failure::Kind::kRefused);
    if (!is_current(ticket)) return;
    at_sa_.erase(ticket.request);
    if (reply) return on_joined(ticket, join, {reply->path(), reply->qkey});
    // A sender is refused whenever nobody listens, which needs no explaining.
    if (join.state == ipoib::JoinState::full) return on_join_failed(ticket, asked, reply.error());
    joins_.emplace_back(ticket.request, to_failure(reply.error()));
  };
  if (!join.like) broadcast_request_ = request;
  at_sa_[request] = engine_.submit(std::move(query), std::move(on_answer), kSaOptions);
}

void FabricLink::on_join_failed(const Ticket& ticket, const mad::Request& join,
                                const mad::Failure& failure) {
  const auto report = [=, this](const std::optional<mad::Reply<mad::McMemberRecord>>& group) {
    if (!is_current(ticket)) return;
    at_sa_.erase(ticket.request);
    joins_.emplace_back(ticket.request,
                        ipoib::Failure{to_failure(failure).kind,
                                       mad::diagnose_join(join, failure, limits_, group).text()});
  };
  auto question = mad::question_after(join, failure);
  if (!question) return report(std::nullopt);
  at_sa_[ticket.request] = engine_.submit(std::move(*question), report, kQuestionOptions);
}

// Most joins only repeat an earlier one, and need no command.
void FabricLink::on_joined(const Ticket& ticket, const ipoib::JoinRequest& join,
                           const ipoib::Membership& membership) {
  const Gid group = join.mgid;
  const Lid mlid = membership.path.dlid;
  const QKey qkey = membership.qkey;
  const bool new_qkey = !join.like && std::exchange(qkey_, qkey) != qkey;
  const bool attach =
      join.state == ipoib::JoinState::full && std::exchange(attached_[group], mlid) != mlid;
  if (!new_qkey && !attach) return finish_join(ticket, membership);
  commands_.run(
      "attaching to a group",
      [=](hca::Adapter& adapter) {
        if (new_qkey) adapter.set_qkey(qkey);
        if (attach) adapter.attach(group, mlid);
      },
      [=, this](const Status& status) {
        if (!is_current(ticket)) return;
        if (status) {
          if (new_qkey) data_path_->resources().addresses().set_qkey(qkey);
          return finish_join(ticket, membership);
        }
        if (new_qkey) qkey_.reset();
        stop_receiving(group);
        joins_.emplace_back(ticket.request, to_failure(status.error()));
      });
}

void FabricLink::finish_join(const Ticket& ticket, ipoib::Membership membership) {
  data_path_->resources().acquire(
      membership.path, [this, ticket, membership, owner = &data_path_->resources()](
                           const Result<ipoib::AddressHandle>& handle) mutable {
        if (!is_current(ticket)) return handle ? owner->release(*handle) : void();
        if (!handle) return void(joins_.emplace_back(ticket.request, to_failure(handle.error())));
        membership.handle = *handle;
        joins_.emplace_back(ticket.request, membership);
      });
}

void FabricLink::stop_receiving(const Gid& mgid) {
  if (attached_.erase(mgid) == 0) return;
  commands_.run("detaching from a group", [mgid](hca::Adapter& adapter) { adapter.detach(mgid); });
}

void FabricLink::leave(const Gid& mgid, ipoib::JoinState state) {
  memberships_.give_up({mgid, state});
}

void FabricLink::submit_cleanup(mad::Query<std::monostate> query) {
  engine_.submit(
      std::move(query), [this](const auto&) { --cleanups_; }, kCleanupOptions);
  ++cleanups_;
}

ipoib::Route FabricLink::route(ipoib::AddressHandle handle, Qpn qpn) {
  return data_path_->resources().route(handle, qpn);
}

ipoib::Route FabricLink::route(ipoib::AddressHandle handle,
                               const std::shared_ptr<const ipoib::Steering>& steering) {
  return data_path_->resources().route(handle, steering);
}

void FabricLink::release(ipoib::AddressHandle handle) { data_path_->resources().release(handle); }

bool FabricLink::send(ipoib::Route route, ipoib::EtherType type, ByteView payload,
                      bool for_application) {
  const std::uint32_t length = for_application ? ipoib::kEthernetHeaderSize + payload.size() : 0;
  const bool sent = data_path_->send_control(route, raw(type), payload, length);
  if (sent && !for_application) port_.snapshot.counted.service[Stat::kTxControl].add();
  congested_ |= !sent;
  return sent;
}

void FabricLink::answer(const ipoib::Waiter& waiter, std::optional<ipoib::Drop> refusal) {
  if (waiter.queue < port_.run.tx_queues) {
    port_.queues.tx[waiter.queue]->post_answer({waiter.destination, refusal});
  }
}

void FabricLink::count(ipoib::Drop reason) { port_.snapshot.counted.service.drop_outbound(reason); }

void FabricLink::notice(ipoib::Severity severity, std::string_view text) {
  constexpr std::array kLevels{Level::kDebug, Level::kInfo, Level::kWarning};
  log(kLevels.at(raw(severity)), port_.name, "{}", text);
}

}  // namespace ibpmd::driver
