// mad-probe WHAT [ARGUMENT...]: makes one query and prints the answer, for test/e2e to compare with
// infiniband-diags. A line is "name<TAB>text<TAB>the same value as libibmad prints it", and an
// empty line ends each record.
#include <fmt/core.h>

#include <map>

#include "ibpmd/ib/text.hpp"
#include "ibpmd/mad/client.hpp"
#include "ibpmd/mad/perf.hpp"
#include "ibpmd/mad/sa.hpp"
#include "ibpmd/mad/smp.hpp"
#include "libibmad_fields.hpp"

namespace ibpmd::mad::test {
namespace {

using Words = std::vector<std::string>;

template <class Attribute>
void print(const Attribute& attribute) {
  TheirFields theirs = their_fields<Attribute>();
  if constexpr (std::same_as<Attribute, PortInfoRecord>) {
    theirs = their_fields<PortInfo>();
    theirs.insert(theirs.begin(), 3, IB_NO_FIELD);
  }
  std::size_t index = 0;
  for (const Field& field : describe(attribute)) {
    std::array<char, 2048> styled{};
    const MAD_FIELDS id = index < theirs.size() ? theirs[index++] : IB_NO_FIELD;
    if (std::uint64_t value = field.number.value_or(0); field.number && id != IB_NO_FIELD) {
      mad_dump_field(id, styled.data(), styled.size(), &value);
    }
    const std::string_view line = styled.data();
    fmt::print("{}\t{}\t{}\n", field.name, field.text, line.substr(0, line.find('\n')));
  }
  fmt::print("\n");
}

template <class Record>
void print(const std::vector<Record>& table) {
  for (const Record& record : table) print(record);
}

template <class T>
int show(Client& client, Query<T> query) {
  const Reply<T> reply =
      client.call(std::move(query), {.retries = 10, .deadline = std::chrono::seconds{110}});
  if (!reply) throw std::runtime_error{reply.error().message};
  print(*reply);
  return 0;
}

template <class T>
T number(const Words& words, std::size_t index) {
  return static_cast<T>(index < words.size() ? parse_number(words[index]).value() : 0);
}

// A LID, or a route such as "0,1,3"; then the modifier.
template <class Attribute>
int ask_agent(Client& client, const Words& words) {
  const auto modifier = number<std::uint32_t>(words, 1);
  const std::string& target = words.at(0);
  if (target[0] != '0') return show(client, smp::get<Attribute>(number<Lid>(words, 0), modifier));
  smp::Route route;
  for (auto at = target.find(','); at != std::string::npos; at = target.find(',', at + 1)) {
    route.push_back(static_cast<std::uint8_t>(std::stoi(target.substr(at + 1))));
  }
  return show(client, smp::get<Attribute>(route, modifier));
}

template <class Attribute>
int ask_counters(Client& client, const Words& words) {
  const Address node = client.address_of(number<Lid>(words, 0));
  return show(client, perf::get<Attribute>(node, number<std::uint8_t>(words, 1)));
}

// The argument is the SA's key.
template <class Record>
int ask_table(Client& client, const Words& words) {
  auto query = sa::table<Record>();
  query.request.key = number<std::uint64_t>(words, 0);
  return show(client, query);
}

int ask_nodes_by_name(Client& client, const Words& words) {
  return show(client, sa::table(NodeRecord{.description = words.at(0)}, NodeRecord::kDescription));
}

int ask_path(Client& client, const Words& words) {
  const PathRecord match{.dlid = number<Lid>(words, 1), .slid = number<Lid>(words, 0)};
  return show(client, sa::get(match, PathRecord::kSlid | PathRecord::kDlid));
}

int ask_class_port_info(Client& client, const Words& /*words*/) {
  return show(client, sa::get<ClassPortInfo>());
}

int join_broadcast(Client& client, const Words& /*words*/) {
  const Gid group = *parse_gid("ff12:401b:ffff::ffff:ffff");
  return show(client, sa::join(group, client.port().gid, kDefaultPKey));
}

int add_service(Client& client, const Words& words) {
  ServiceRecord record{0x1122334455667788, client.port().gid, kDefaultPKey, UINT32_MAX};
  record.name = words.at(0);
  for (std::size_t i = 0; i < record.data.size(); ++i) record.data[i] = i + 1;
  constexpr std::uint64_t kEveryField = 0x1f'ffff'fff7;
  return show(client, sa::request(Method::kSet, record, kEveryField));
}

int probe(const std::string& what, const Words& words) {
  const std::map<std::string, int (*)(Client&, const Words&)> queries{
      {"NodeDesc", ask_agent<NodeDescription>},
      {"NodeInfo", ask_agent<NodeInfo>},
      {"SwitchInfo", ask_agent<SwitchInfo>},
      {"PortInfo", ask_agent<PortInfo>},
      {"PKeyTable", ask_agent<PKeyTable>},
      {"SMInfo", ask_agent<SmInfo>},
      {"PortCounters", ask_counters<PortCounters>},
      {"PortCountersExtended", ask_counters<PortCountersExtended>},
      {"NodeRecord", ask_table<NodeRecord>},
      {"PortInfoRecord", ask_table<PortInfoRecord>},
      {"LinkRecord", ask_table<LinkRecord>},
      {"ServiceRecord", ask_table<ServiceRecord>},
      {"PKeyTableRecord", ask_table<PKeyTableRecord>},
      {"MCMemberRecord", ask_table<McMemberRecord>},
      {"PathRecord", ask_path},
      {"ClassPortInfo", ask_class_port_info},
      {"nodes-named", ask_nodes_by_name},
      {"join", join_broadcast},
      {"add-service", add_service},
  };
  Result<Client> client = Client::open({.smps = true});
  if (!client) throw std::runtime_error{client.error().message};
  return queries.at(what)(*client, words);
}

}  // namespace
}  // namespace ibpmd::mad::test

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  try {
    return ibpmd::mad::test::probe(argv[1], {argv + 2, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "mad-probe: {}\n", error.what());
    return 1;
  }
}
