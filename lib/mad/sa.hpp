// Queries for the subnet administrator. Give them to Engine::submit() or Client::call().
#pragma once

#include "ibpmd/mad/attributes.hpp"
#include "ibpmd/mad/engine.hpp"

namespace ibpmd::mad::sa {

// The next four use the component masks of Linux's IPoIB. An answer that is for another GID, or
// has no usable LID or MTU, fails as kMalformed.

// An unknown GID fails with kSaNoRecords.
[[nodiscard]] IBPMD_MAD_API Query<Path> path(const Gid& from, const Gid& to, PKey pkey,
                                             std::uint8_t traffic_class = 0);

// Joins a group that exists, as for IPoIB's broadcast group.
[[nodiscard]] IBPMD_MAD_API Query<McMemberRecord> join(const Gid& group, const Gid& port, PKey pkey,
                                                       JoinState state = JoinState::kFull);

// Joins a group, and creates it if need be, with the Q_Key and the path's parameters of another.
[[nodiscard]] IBPMD_MAD_API Query<McMemberRecord> join_or_create(const Gid& group, const Gid& port,
                                                                 PKey pkey, JoinState state,
                                                                 QKey qkey, const Path& like);

// Membership belongs to the port: this ends it for the kernel and every other process too.
[[nodiscard]] IBPMD_MAD_API Query<std::monostate> leave(const Gid& group, const Gid& port,
                                                        JoinState state);

// Subscriptions belong to the port too, and end when the SM restarts.
[[nodiscard]] IBPMD_MAD_API Query<std::monostate> subscribe(Trap trap);
[[nodiscard]] IBPMD_MAD_API Query<std::monostate> unsubscribe(Trap trap);

// Acknowledges the SA's Reports and passes them on; one may come twice. Needs UmadConfig::reports.
IBPMD_MAD_API void on_report(Engine& engine, std::function<void(const Notice&)> handler);

// Any method on one record. `mask` says which of its fields count, such as NodeRecord::kLid.
template <class Record>
[[nodiscard]] Query<Record> request(Method method, const Record& record, std::uint64_t mask) {
  return {{.method = method,
           .attribute = Record::kId,
           .component_mask = mask,
           .payload = encode(record)},
          read_attribute<Record>};
}

// The one record that matches, or ClassPortInfo.
template <class Record>
[[nodiscard]] Query<Record> get(const Record& match = {}, std::uint64_t mask = 0) {
  return request(Method::kGet, match, mask);
}

// For Query::read. A table that ends inside a record is an error, never a shorter table.
template <class Record>
[[nodiscard]] Reply<std::vector<Record>> read_table(const Response& response) {
  std::vector<Record> records;
  for (ByteView rest = response.payload; !rest.empty(); rest = rest.subspan(response.record_size)) {
    auto record = rest.size() < response.record_size
                      ? std::nullopt
                      : decode<Record>(rest.first(response.record_size));
    if (!record) return Failure{Failure::Kind::kMalformed, 0, "the SA's table has a short record"};
    records.push_back(std::move(*record));
  }
  return records;
}

// Every record that matches; by default, all.
template <class Record>
[[nodiscard]] Query<std::vector<Record>> table(const Record& match = {}, std::uint64_t mask = 0) {
  return {request(Method::kGetTable, match, mask).request, read_table<Record>};
}

}  // namespace ibpmd::mad::sa
