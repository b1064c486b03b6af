#include "ibpmd/sim/daemon/status.hpp"

#include <arpa/inet.h>
#include <jansson.h>

namespace ibpmd::sim {
namespace {

constexpr const char* kTallyNames[] = {
#define IBPMD_SIM_NAME(name) #name,
    IBPMD_SIM_COUNTERS(IBPMD_SIM_NAME)
#undef IBPMD_SIM_NAME
};

std::string gid_text(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, gid.bytes.data(), text.data(), text.size());
}

std::string guid_text(Guid guid) { return fmt::format("{:#018x}", raw(guid)); }
std::string pkey_text(PKey pkey) { return fmt::format("{:#06x}", raw(pkey)); }

std::string joined(const Words& words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) text.append(text.empty() ? "" : separator).append(word);
  return text;
}

const char* health_name(const Device& device) {
  if (device.health == Health::kWorking) return device.wedged ? "wedged" : "working";
  return device.health == Health::kFailed ? "failed" : "removed";
}

// In the words that would inject them.
Words active_faults(const HostPort& port) {
  const Device& device = port.device;
  Words faults;
  if (device.wedged) faults.emplace_back("wedge");
  if (device.ports.front().board->stalled_below) faults.emplace_back("stall");
  if (device.commands_until_failure)
    faults.push_back(fmt::format("fail-command {}", device.commands_until_failure));
  if (port.port.unplugged) faults.emplace_back("link-down");
  if (port.mad_delay != Duration{})
    faults.push_back(fmt::format(
        "mad-delay {}", std::chrono::duration<double, std::milli>(port.mad_delay).count()));
  if (port.mad_loss > 0) faults.push_back(fmt::format("mad-loss {}", port.mad_loss));
  if (port.sa_restricted) faults.emplace_back("sa-restrict");
  if (port.board->loss > 0) faults.push_back(fmt::format("loss {}", port.board->loss.load()));
  return faults;
}

std::string host_of_member(Subnet& subnet, const Gid& gid) {
  for (const HostPort* port : subnet.ports())
    if (port->port.guid() == gid.guid()) return port->device.host.name;
  return gid_text(gid);
}

json_t* json_strings(const Words& words) {
  json_t* list = json_array();
  for (const std::string& word : words) json_array_append_new(list, json_string(word.c_str()));
  return list;
}

json_t* json_tallies(const Tallies& tallies, size_t first, size_t end) {
  json_t* object = json_object();
  for (size_t i = first; i < end; ++i)
    json_object_set_new(object, kTallyNames[i], json_integer(tallies.values[i]));
  return object;
}

json_t* with_tallies(json_t* object, const Tallies& tallies) {
  json_object_set_new(object, "resources", json_tallies(tallies, 0, Tallies::kFirstTotal));
  json_object_set_new(object, "counters",
                      json_tallies(tallies, Tallies::kFirstTotal, Tallies::kCount));
  return object;
}

json_t* json_port(const HostPort& host_port) {
  const Port& port = host_port.port;
  Words pkeys;
  for (unsigned index = 0; index < port.pkey_count(); ++index)
    pkeys.push_back(pkey_text(port.pkey(index)));
  while (!pkeys.empty() && pkeys.back() == pkey_text({})) pkeys.pop_back();
  return json_pack("{si ss ss ss si si ss si sf so so}", "port", port.number, "guid",
                   guid_text(port.guid()).c_str(), "gid", gid_text(port.gid(0)).c_str(), "state",
                   state_name(shown_state(host_port)).data(), "lid", raw(port.lid()), "sm_lid",
                   get<int>(port.info, port_info::kSmLid), "link_layer",
                   host_port.traits.ethernet ? "Ethernet" : "InfiniBand", "mtu",
                   bytes_in(port.mtu()), "gbps", port.rate.gbps(), "pkeys", json_strings(pkeys),
                   "faults", json_strings(active_faults(host_port)));
}

json_t* json_host(Subnet& subnet, const Host& host) {
  json_t* devices = json_array();
  Tallies of_host;
  for (const Device& device : host.devices) {
    json_t* ports = json_array();
    Tallies of_device;
    for (const HostPort& port : device.ports) {
      json_array_append_new(ports, json_port(port));
      of_device.add(subnet.processes().tallies(port));
    }
    of_host.add(of_device);
    json_t* entry =
        json_pack("{ss ss ss ss si so}", "name", device.name.c_str(), "description",
                  device.node.name.c_str(), "guid", guid_text(device.node.guid).c_str(), "state",
                  health_name(device), "resets", device.incarnation - 1, "ports", ports);
    json_array_append_new(devices, with_tallies(entry, of_device));
  }
  const Lid lid = host.devices.empty() ? Lid{} : host.devices[0].ports[0].port.lid();
  return with_tallies(
      json_pack("{ss si so}", "name", host.name.c_str(), "lid", raw(lid), "devices", devices),
      of_host);
}

json_t* json_group(Subnet& subnet, const Gid& mgid, const Managers::Group& group) {
  json_t* members = json_array();
  for (const auto& [gid, join_state] : group.members)
    json_array_append_new(
        members, json_pack("{ss ss si}", "host", host_of_member(subnet, gid).c_str(), "gid",
                           gid_text(gid).c_str(), "join_state", join_state));
  return json_pack("{ss si ss sI si so}", "mgid", gid_text(mgid).c_str(), "mlid", raw(group.mlid),
                   "pkey", pkey_text(group.pkey).c_str(), "qkey", json_int_t{raw(group.qkey)},
                   "mtu", bytes_in(group.mtu), "members", members);
}

std::string port_row(Subnet& subnet, const HostPort& port) {
  const Tallies tallies = subnet.processes().tallies(port);
  const Device& device = port.device;
  Words notes = active_faults(port);
  if (device.health != Health::kWorking) notes.emplace_back(health_name(device));
  if (port.traits.ethernet) notes.emplace_back("Ethernet");
  for (size_t i = raw(Tally::violations); i < Tallies::kCount; ++i)
    if (tallies.values[i]) notes.push_back(fmt::format("{}={}", kTallyNames[i], tallies.values[i]));
  return fmt::format("{:<5} {:<10} {:<6} {:>4} {} {:>3} {:>3} {:>3} {:>9} {:>9}{}{}\n",
                     device.host.name, fmt::format("{}/{}", device.name, port.port.number),
                     state_name(shown_state(port)), raw(port.port.lid()),
                     guid_text(port.port.guid()), tallies[Tally::qps], tallies[Tally::cqs],
                     tallies[Tally::mrs], tallies[Tally::sent], tallies[Tally::received],
                     notes.empty() ? "" : "  ", joined(notes, ", "));
}

}  // namespace

std::string status_text(Subnet& subnet, const Managers::Survey& survey) {
  subnet.processes().collect();
  std::string text = survey.managers.empty() ? "No subnet manager runs.\n" : "";
  for (const Managers::Summary& manager : survey.managers)
    text += fmt::format("OpenSM on {}, LID {}: {}\n", manager.port->device.host.name,
                        raw(manager.port->port.lid()), manager.state);
  text += "HOST  PORT       STATE   LID GUID               QPs CQs MRs      SENT  RECEIVED\n";
  for (const Host& host : subnet.hosts()) {
    if (host.devices.empty()) text += fmt::format("{:<5} no device\n", host.name);
    for (const Device& device : host.devices)
      for (const HostPort& port : device.ports)
        if (!host.is_switch()) text += port_row(subnet, port);
  }
  if (!survey.groups.empty()) text += fmt::format("{:<34} MLID    MTU MEMBERS\n", "GROUP");
  for (const auto& [mgid, group] : survey.groups) {
    Words members;
    for (const auto& member : group.members)
      members.push_back(host_of_member(subnet, member.first));
    text += fmt::format("{:<34} {:#06x} {:>4} {}\n", gid_text(mgid), raw(group.mlid),
                        bytes_in(group.mtu), members.empty() ? "-" : joined(members, " "));
  }
  return text;
}

std::string status_json(Subnet& subnet, const Managers::Survey& survey) {
  subnet.processes().collect();
  json_t *managers = json_array(), *hosts = json_array(), *switches = json_array(),
         *groups = json_array();
  for (const Managers::Summary& manager : survey.managers)
    json_array_append_new(
        managers, json_pack("{ss si si ss}", "host", manager.port->device.host.name.c_str(), "lid",
                            raw(manager.port->port.lid()), "pid", manager.pid, "state",
                            manager.state.c_str()));
  for (const Host& host : subnet.hosts())
    json_array_append_new(host.is_switch() ? switches : hosts, json_host(subnet, host));
  for (const auto& [mgid, group] : survey.groups)
    json_array_append_new(groups, json_group(subnet, mgid, group));
  const std::unique_ptr<json_t, decltype(&json_delete)> status(
      json_pack("{si si ss so so so so}", "version", 1, "pid", getpid(), "hca",
                subnet.options().hca == Hca::kMlx5 ? "mlx5" : "mlx4", "sms", managers, "hosts",
                hosts, "switches", switches, "groups", groups),
      json_delete);
  const std::unique_ptr<char, decltype(&free)> text(json_dumps(status.get(), JSON_INDENT(1)), free);
  return std::string(text.get()) + "\n";
}

}  // namespace ibpmd::sim
