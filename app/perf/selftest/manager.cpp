// Where subnet managers differ from OpenSM, and what a virtual function may not do.
#include <unistd.h>

#include "ibpmd/mad/client.hpp"
#include "ibpmd/mad/sa.hpp"
#include "ibpmd/mad/smp.hpp"
#include "perf/selftest/checks.hpp"

namespace ibpmd::perf {
namespace {

using mad::JoinState;

// For a query that a healthy SA may drop, so that the silence takes 3 s.
constexpr mad::Options kOptional{.retries = 1};

// The SA has answered other queries by now, so this is its policy.
bool is_withheld(const mad::Failure& failure) {
  return failure.kind == mad::Failure::Kind::kTimeout ||
         failure.kind == mad::Failure::Kind::kRefused;
}

class ManagerChecks {
 public:
  ManagerChecks(const Adapter& adapter, mad::Client client)
      : adapter_{adapter},
        client_{std::move(client)},
        // Not IPoIB's signature, and unique to this port and process.
        mgid_{Gid::from(
            0xff12'7e57'0000'0000 | std::uint64_t{raw(adapter.pkey)} << 16 | (::getpid() & 0xffff),
            adapter.gid.guid())} {}

  ManagerChecks(const ManagerChecks&) = delete;
  ManagerChecks& operator=(const ManagerChecks&) = delete;
  ~ManagerChecks() { leave_all(); }

  Finding create_group() {
    const auto first = join(JoinState::kFull);
    if (!first) {
      return explain_failed_join(client_, adapter_, join_query(JoinState::kFull).request,
                                 first.error());
    }
    group_ = *first;
    const auto again = join(JoinState::kFull);
    if (!again) return {kFail, "a repeated join is refused: " + again.error().message};
    if (again->mlid != first->mlid) return {kFail, "a repeated join changes the group's MLID"};
    return {kOk, "a group can be created, and joined again"};
  }

  Finding join_to_send() {
    const auto words = [this](JoinState state) { return join(state) ? "accepted" : "refused"; };
    const char* const non_member = words(JoinState::kSendOnlyNonMember);
    return {kNote, fmt::format("JoinState 4 is {}, and 8 is {}", non_member,
                               words(JoinState::kSendOnlyFull))};
  }

  Finding fetch_table() {
    const auto nodes = client_.call(mad::sa::table<mad::NodeRecord>(), kOptional);
    if (!nodes && is_withheld(nodes.error())) {
      return {kNote, nodes.error().message +
                         "; this SA keeps its tables from hosts, and only the shell needs them"};
    }
    if (!nodes) return {kFail, nodes.error().message};
    const auto is_ours = [&](const auto& node) {
      return node.info.port_guid == adapter_.gid.guid();
    };
    return {std::ranges::any_of(*nodes, is_ours) ? kOk : kNote,
            fmt::format("{} node records came by RMPP", nodes->size())};
  }

  Finding await_trap() {
    if (!client_.transport().receives_reports()) return {kSkip, "another process receives them"};
    const auto subscribed = client_.call(mad::sa::subscribe(mad::Trap::kGroupDeleted));
    if (!subscribed) return {kNote, subscribed.error().message};
    bool reported = false;
    mad::sa::on_report(client_.engine(),
                       [&](const mad::Notice& notice) { reported |= notice.subject() == mgid_; });
    leave_all();
    for (const Instant end = Clock::now() + std::chrono::seconds{3};
         !reported && Clock::now() < end;) {
      client_.poll(std::chrono::milliseconds{50});
    }
    client_.engine().serve(mad::Class::kSa, {});
    std::ignore = client_.call(mad::sa::unsubscribe(mad::Trap::kGroupDeleted));
    if (reported) return {kOk, "the SA reported that our group was deleted"};
    return {kNote, "the SA takes a subscription, but did not report our group's end"};
  }

  Finding send_smp() {
    const auto reply = client_.call(mad::smp::get<mad::NodeInfo>(adapter_.lid), {.retries = 1});
    if (reply) return {kOk, "this port can send them"};
    return {kNote, reply.error().message + "; only the shell's 'smp' needs them"};
  }

  Finding count_datagrams() {
    app::Words counts;
    for (const mad::Counter& counter : client_.engine().counters()) {
      if (counter.value != 0) counts.push_back(fmt::format("{} {}", counter.name, counter.value));
    }
    return {kNote, app::join(counts, ", ")};
  }

  [[nodiscard]] const mad::McMemberRecord& group() const { return group_; }

 private:
  [[nodiscard]] mad::Query<mad::McMemberRecord> join_query(JoinState state) const {
    return mad::sa::join_or_create(mgid_, adapter_.gid, adapter_.pkey, state,
                                   adapter_.broadcast.qkey, adapter_.broadcast.path());
  }

  mad::Reply<mad::McMemberRecord> join(JoinState state) {
    auto reply = client_.call(join_query(state));
    if (reply) joined_.insert(joined_.begin(), state);
    return reply;
  }

  void leave_all() {
    for (const JoinState state : std::exchange(joined_, {})) {
      std::ignore = client_.call(mad::sa::leave(mgid_, adapter_.gid, state), {.retries = 1});
    }
  }

  const Adapter& adapter_;
  mad::Client client_;
  const Gid mgid_;
  mad::McMemberRecord group_;
  std::vector<JoinState> joined_;  // The newest first.
};

}  // namespace

Finding explain_failed_join(mad::Client& client, const Adapter& adapter, const mad::Request& join,
                            const mad::Failure& failure) {
  std::optional<mad::Reply<mad::McMemberRecord>> group;
  if (const auto question = mad::question_after(join, failure)) {
    group = client.call(*question, kOptional);
  }
  const mad::Diagnosis found =
      mad::diagnose_join(join, failure, {adapter.active_mtu, client.port().mbps}, group);
  return {kFail, found.cause, found.fix};
}

void check_manager(const Adapter& adapter, Findings& findings) {
  auto client = mad::Client::open(
      {.device = adapter.device, .port = adapter.port, .smps = true, .reports = true});
  if (!client) app::fail("{}", client.error().message);
  ManagerChecks checks{adapter, std::move(*client)};
  if (findings.check("joins", [&] { return checks.create_group(); })) {
    check_multicast_echo(adapter, checks.group(), findings);
    findings.check("send-only joins", [&] { return checks.join_to_send(); });
    findings.check("traps", [&] { return checks.await_trap(); });
  }
  findings.check("SA tables", [&] { return checks.fetch_table(); });
  findings.check("SMPs", [&] { return checks.send_smp(); });
  findings.check("management datagrams", [&] { return checks.count_datagrams(); });
}

}  // namespace ibpmd::perf
