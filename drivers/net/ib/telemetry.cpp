// The telemetry commands under /net_ib.
#include "compat/version_check.hpp"
#include "ibpmd/ib/text.hpp"
#include "inspection.hpp"

namespace ibpmd::driver {
namespace {

// A reply has 16 KiB, so long lists come a page at a time.
constexpr std::size_t kPageSize = 64;

struct Question {
  std::shared_ptr<Port> port;
  std::size_t first = 0;
};

// PORT_ID, or PORT_ID,FIRST.
Question read_question(std::string_view text) {
  const std::size_t comma = text.find(',');
  const auto port_id = parse_number(text.substr(0, comma), UINT16_MAX);
  const auto first = comma == text.npos ? 0 : parse_number(text.substr(comma + 1));
  Question question{port_id ? Port::find(*port_id) : nullptr, first.value_or(0)};
  if (!question.port || !first) fail(EINVAL, "not a net_ib port");
  return question;
}

template <void (*Answer)(const Question&, rte_tel_data*)>
int answer_with(const char*, const char* parameters, rte_tel_data* reply) noexcept {
  try {
    const Question question = read_question(parameters != nullptr ? parameters : "");
    rte_tel_data_start_dict(reply);
    Answer(question, reply);
    return 0;
  } catch (...) {
    return -current_error().code;
  }
}

void add_text(rte_tel_data* dictionary, const char* name, std::string_view text) {
  rte_tel_data_add_dict_string(dictionary, name,
                               std::string{text.substr(0, RTE_TEL_MAX_STRING_LEN - 1)}.c_str());
}

// Entries are named by their number, since a name cannot hold the dots of an address.
template <class List, class Describe>
void add_page(const Question& question, rte_tel_data* reply, List list, Describe describe) {
  const auto entries = question.port->with([&](PortState&, const Lifecycle& lifecycle) {
    return list(lifecycle.network().interface());
  });
  add_number(reply, "count", entries.size());
  const std::size_t first = std::min(question.first, entries.size());
  for (std::size_t index = first; index < std::min(first + kPageSize, entries.size()); ++index) {
    std::unique_ptr<rte_tel_data, void (*)(rte_tel_data*)> entry{rte_tel_data_alloc(),
                                                                 rte_tel_data_free};
    if (!entry) throw std::bad_alloc{};
    rte_tel_data_start_dict(entry.get());
    describe(entries[index], entry.get());
    const std::string name = std::to_string(index);
    rte_tel_data_add_dict_container(reply, name.c_str(), entry.release(), 0);
  }
}

void tell_info(const Question& question, rte_tel_data* reply) {
  for (const Fact& fact : facts_about(inspect(*question.port))) {
    fact.number ? add_number(reply, fact.name.c_str(), *fact.number)
                : add_text(reply, fact.name.c_str(), fact.text);
  }
}

void tell_neighbours(const Question& question, rte_tel_data* reply) {
  add_page(
      question, reply, [](const auto& interface) { return interface.neighbours(Clock::now()); },
      [](const ipoib::NeighbourInfo& neighbour, rte_tel_data* entry) {
        add_text(entry, "address", to_string(neighbour.address));
        add_text(entry, "mac", to_string(neighbour.mac));
        add_text(entry, "state", neighbour.state);
        add_text(entry, "gid", ibpmd::to_string(neighbour.link_address.gid));
        add_number(entry, "qpn", raw(neighbour.link_address.qpn));
        add_number(entry, "lid", raw(neighbour.lid));
        add_number(entry, "mtu", neighbour.mtu);
        add_number(entry, "waiting", neighbour.waiting);
      });
}

void tell_groups(const Question& question, rte_tel_data* reply) {
  add_page(
      question, reply, [](const auto& interface) { return interface.groups(); },
      [](const ipoib::GroupInfo& group, rte_tel_data* entry) {
        add_text(entry, "address", to_string(group.address));
        add_text(entry, "mgid", ibpmd::to_string(group.mgid));
        add_text(entry, "state", group.state);
        add_number(entry, "mlid", raw(group.mlid));
        add_number(entry, "join_state", raw(group.join_state));
      });
}

void tell_sa(const Question& question, rte_tel_data* reply) {
  question.port->with([=](PortState&, const Lifecycle& lifecycle) {
    const mad::Engine& engine = lifecycle.network().engine();
    add_number(reply, "lid", raw(engine.sa_address().lid));
    add_number(reply, "pkey_index", engine.sa_address().pkey_index);
    add_number(reply, "pending", engine.pending());
    for (const mad::Counter& counter : engine.counters()) {
      add_number(reply, counter.name.data(), counter.value);
    }
  });
}

void tell_recovery(const Question& question, rte_tel_data* reply) {
  const rte_pmd_ib_info info = inspect(*question.port);
  add_text(reply, "state", rte_pmd_ib_state_name(info.state));
  add_number(reply, "resets", info.resets);
  add_text(reply, "last_cause", info.reset_causes[0]);
  question.port->with([=](PortState& port, const Lifecycle& lifecycle) {
    add_text(reply, "last_error", lifecycle.recovery().last_error().message);
    add_number(reply, "mbufs_held", port.snapshot[Gauge::kMbufsHeld].get());
    add_number(reply, "mbufs_quarantined", port.snapshot[Gauge::kMbufsQuarantined].get());
  });
}

int tell_ports(const char*, const char*, rte_tel_data* reply) noexcept {
  rte_tel_data_start_array(reply, RTE_TEL_INT_VAL);
  for (std::uint16_t port_id = 0; port_id < RTE_MAX_ETHPORTS; ++port_id) {
    if (Port::find(port_id)) rte_tel_data_add_array_int(reply, port_id);
  }
  return 0;
}

RTE_INIT(register_telemetry) {
  if (!dpdk_matches()) return;
  rte_telemetry_register_cmd("/net_ib/list", tell_ports, "The net_ib ports. Takes no parameters");
  rte_telemetry_register_cmd("/net_ib/info", answer_with<tell_info>,
                             "Addresses and state. Parameters: int port_id");
  rte_telemetry_register_cmd("/net_ib/neighbours", answer_with<tell_neighbours>,
                             "64 neighbours. Parameters: int port_id[,int first]");
  rte_telemetry_register_cmd("/net_ib/groups", answer_with<tell_groups>,
                             "64 multicast groups. Parameters: int port_id[,int first]");
  rte_telemetry_register_cmd("/net_ib/sa", answer_with<tell_sa>,
                             "The SA and MAD counters. Parameters: int port_id");
  rte_telemetry_register_cmd("/net_ib/recovery", answer_with<tell_recovery>,
                             "Resets and quarantine. Parameters: int port_id");
}

}  // namespace
}  // namespace ibpmd::driver
