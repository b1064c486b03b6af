#include "inspection.hpp"

#include "ibpmd/ib/text.hpp"

namespace ibpmd::driver {
namespace {

template <std::size_t Size>
void copy_text(char (&to)[Size], const std::string& text) {
  text.copy(to, Size - 1);
}

}  // namespace

rte_pmd_ib_info inspect(Port& port) {
  rte_pmd_ib_info info{};
  info.mad_on_service = port.mad_is_on_service();
  port.with([&](PortState& state, const Lifecycle& lifecycle) {
    const hca::OpenPort& device = lifecycle.device();
    copy_text(info.device, device.status.device);
    info.port_number = device.identity.port;
    info.port_guid = raw(device.identity.guid);
    store(info.gid, device.status.gid);
    info.lid = raw(device.status.lid);
    info.sm_lid = raw(device.status.sm_lid);
    info.lanes = device.status.lanes;
    info.lane_mbps = device.status.lane_mbps;
    info.pkey = raw(lifecycle.network().interface().config().pkey);
    if (const DataPath* path = lifecycle.data_path()) {
      info.qpn = raw(path->receive_qpn());
      info.poller_on_service = path->receivers().first().runs_on_service();
      info.rx_qps = path->receivers().qpns().size();
      info.compact_av = path->has_compact_av();
      info.one_pointer = !path->has_scratch();
      if (path->pkey()) {
        info.pkey = raw(path->pkey()->key);
        info.path =
            path->access() == hca::Access::kDirect ? RTE_PMD_IB_PATH_DIRECT : RTE_PMD_IB_PATH_VERBS;
      }
    }
    if (const auto group = lifecycle.broadcast_group()) {
      info.qkey = raw(group->qkey);
      info.link_mtu = ipoib::ip_mtu(group->path.mtu);
    }
    info.state = lifecycle.state();
    info.resets = state.snapshot.counted.service[Stat::kResets].get();
    copy_text(info.link_down_reason, lifecycle.link_down_reason());
    static_assert(Recovery::kCausesKept == RTE_PMD_IB_CAUSES);
    auto* cause_text = std::begin(info.reset_causes);
    for (const std::string& cause : lifecycle.recovery().causes()) copy_text(*cause_text++, cause);
  });
  return info;
}

std::vector<Fact> facts_about(const rte_pmd_ib_info& info) {
  std::vector<Fact> facts;
  const auto text = [&](std::string name, std::string value) {
    facts.push_back({std::move(name), std::move(value), std::nullopt});
  };
  const auto number = [&](std::string name, std::uint64_t value) {
    facts.push_back({std::move(name), std::to_string(value), value});
  };
  text("device", info.device);
  number("port", info.port_number);
  text("port_guid", to_string(Guid{info.port_guid}));
  text("gid", to_string(load<Gid>(info.gid)));
  number("lid", info.lid);
  number("sm_lid", info.sm_lid);
  number("qpn", info.qpn);
  text("pkey", to_string(PKey{info.pkey}));
  number("qkey", info.qkey);
  number("link_mtu", info.link_mtu);
  // Apart, because telemetry cuts a string off at 127 characters.
  const std::string reason = info.link_down_reason;
  const std::size_t cause_end = reason.find("; ");
  text("link_down_reason", reason.substr(0, cause_end));
  text("link_down_fix", cause_end == std::string::npos ? "" : reason.substr(cause_end + 2));
  text("path", std::array{"none", "direct", "verbs"}.at(info.path));
  text("poller", info.poller_on_service != 0 ? "service" : "inline");
  number("rx_qps", info.rx_qps);
  number("compact_av", info.compact_av);
  number("one_pointer", info.one_pointer);
  text("mad", info.mad_on_service != 0 ? "service" : "thread");
  text("state", rte_pmd_ib_state_name(info.state));
  number("resets", info.resets);
  for (unsigned index = 0; index < RTE_PMD_IB_CAUSES; ++index) {
    if (info.reset_causes[index][0] == '\0') break;
    text(fmt::format("reset_cause_{}", index), info.reset_causes[index]);
  }
  return facts;
}

}  // namespace ibpmd::driver
