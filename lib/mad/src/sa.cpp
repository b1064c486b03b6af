#include "ibpmd/mad/sa.hpp"

#include <fmt/core.h>

#include "ibpmd/ib/text.hpp"

namespace ibpmd::mad::sa {
namespace {

using Member = McMemberRecord;

constexpr std::uint64_t kMembershipMask = Member::kMgid | Member::kPortGid | Member::kJoinState;
constexpr std::uint8_t kExactly = 2;  // A selector.

// An address handle made from a lie would send packets to the wrong place, or never be made.
std::optional<Failure> check_path(const Path& path, const Gid& asked, bool usable_lid) {
  if (path.dgid == asked && usable_lid && bytes_in(path.mtu) != 0) return std::nullopt;
  return Failure{
      Failure::Kind::kMalformed, 0,
      fmt::format("the SA's record for {} is unusable: it has GID {}, LID {:#x} and MTU "
                  "code {}",
                  to_string(asked), to_string(path.dgid), raw(path.dlid), raw(path.mtu))};
}

Reply<std::monostate> read_nothing(const Response& /*response*/) { return {}; }

Query<Member> join_as(const Member& member, std::uint64_t mask) {
  return {request(Method::kSet, member, mask).request,
          [group = member.mgid](const Response& response) -> Reply<Member> {
            Reply<Member> record = read_attribute<Member>(response);
            if (!record) return record;
            const Gid& asked = group == Gid{} ? record->mgid : group;  // Zero: the SA picks one.
            auto failure = check_path(record->path(), asked, is_multicast(record->mlid));
            return failure ? Reply<Member>{std::move(*failure)} : record;
          }};
}

Query<std::monostate> set_subscription(Trap trap, bool subscribe) {
  const InformInfo info{.first_lid = kPermissiveLid,
                        .generic = true,
                        .subscribe = subscribe,
                        .type = 0xffff,
                        .trap = trap,
                        .qpn = Qpn{1},
                        .response_time = 18,  // 4.096 us times 2 to this power: about a second.
                        .producer = 0xffffff};
  return {request(Method::kSet, info, 0).request, read_nothing};
}

}  // namespace

Query<Path> path(const Gid& from, const Gid& to, PKey pkey, std::uint8_t traffic_class) {
  constexpr std::uint64_t kMask = PathRecord::kDgid | PathRecord::kSgid |
                                  PathRecord::kTrafficClass | PathRecord::kNumPaths |
                                  PathRecord::kPKey;
  const PathRecord match{
      .dgid = to, .sgid = from, .traffic_class = traffic_class, .num_paths = 1, .pkey = pkey};
  return {get(match, kMask).request, [to](const Response& response) -> Reply<Path> {
            const Reply<PathRecord> record = read_attribute<PathRecord>(response);
            if (!record) return record.error();
            // OpenSM answers for a link-local GID with the subnet's own prefix.
            const Gid asked = Gid::from(record->dgid.prefix(), to.guid());
            const bool usable =
                to.is_multicast() ? is_multicast(record->dlid) : is_unicast(record->dlid);
            auto failure = check_path(record->path(), asked, usable);
            return failure ? Reply<Path>{std::move(*failure)} : Reply<Path>{record->path()};
          }};
}

Query<Member> join(const Gid& group, const Gid& port, PKey pkey, JoinState state) {
  return join_as({.mgid = group, .port_gid = port, .pkey = pkey, .join_state = state},
                 kMembershipMask | Member::kPKey);
}

Query<Member> join_or_create(const Gid& group, const Gid& port, PKey pkey, JoinState state,
                             QKey qkey, const Path& like) {
  return join_as({.mgid = group,
                  .port_gid = port,
                  .qkey = qkey,
                  .mtu_selector = kExactly,
                  .mtu = like.mtu,
                  .traffic_class = like.traffic_class,
                  .pkey = pkey,
                  .rate_selector = kExactly,
                  .rate = like.rate,
                  .sl = like.sl,
                  .flow_label = like.flow_label,
                  .hop_limit = like.hop_limit,
                  .join_state = state},
                 kMembershipMask | Member::kPKey | Member::kQKey | Member::kMtu | Member::kRate |
                     Member::kTrafficClass | Member::kSl | Member::kFlowLabel | Member::kHopLimit);
}

Query<std::monostate> leave(const Gid& group, const Gid& port, JoinState state) {
  const Member member{.mgid = group, .port_gid = port, .join_state = state};
  return {request(Method::kDelete, member, kMembershipMask).request, read_nothing};
}

Query<std::monostate> subscribe(Trap trap) { return set_subscription(trap, true); }

Query<std::monostate> unsubscribe(Trap trap) { return set_subscription(trap, false); }

void on_report(Engine& engine, std::function<void(const Notice&)> handler) {
  engine.serve(
      Class::kSa, [handler = std::move(handler)](const Request& report) -> std::optional<Answer> {
        const auto notice = decode<Notice>(report.payload);
        if (report.method != Method::kReport || report.attribute != Notice::kId || !notice) {
          return std::nullopt;
        }
        if (handler) handler(*notice);
        return Answer{.payload = encode(*notice)};
      });
}

}  // namespace ibpmd::mad::sa
