#include "inspection.hpp"

#define IBPMD_EXPORT extern "C" [[gnu::visibility("default")]]

namespace ibpmd::driver {
namespace {

// `work` returns the result. Failures are the caller's to report, so they are not logged.
template <class Work>
int serve_call(std::uint16_t port_id, bool arguments_valid, Work work) noexcept {
  if (rte_eth_dev_is_valid_port(port_id) == 0) return -ENODEV;
  try {
    const std::shared_ptr<Port> port = Port::find(port_id);
    if (!port) return -ENOTSUP;
    return arguments_valid ? work(*port) : -EINVAL;
  } catch (...) {
    return -current_error().code;
  }
}

template <class Work>
int on_interface(std::uint16_t port_id, bool arguments_valid, Work work) noexcept {
  return serve_call(port_id, arguments_valid, [&](Port& port) {
    return port.with(
        [&](PortState&, Lifecycle& lifecycle) { return work(lifecycle.network().interface()); });
  });
}

template <class Entry, class List, class Convert>
int fill_list(std::uint16_t port_id, Entry* out, std::size_t room, List list,
              Convert convert) noexcept {
  return on_interface(port_id, out != nullptr || room == 0, [&](const ipoib::Interface& interface) {
    const auto entries = list(interface);
    for (std::size_t index = 0; index < std::min(room, entries.size()); ++index) {
      convert(entries[index], out[index] = {});
    }
    return static_cast<int>(entries.size());
  });
}

template <class Value>
int change(std::uint16_t port_id, const char* text, Value (*parse)(std::string_view),
           Status (ipoib::Interface::*method)(const Value&, Instant)) noexcept {
  return on_interface(port_id, text != nullptr, [&](ipoib::Interface& interface) {
    value_or_throw((interface.*method)(parse(text), Clock::now()));
    return 0;
  });
}

rte_pmd_ib_ip to_public(const ipoib::IpAddress& address) {
  rte_pmd_ib_ip ip{};
  ip.version = address.is_ipv4() ? 4 : 6;
  std::copy(address.bytes.begin() + (address.is_ipv4() ? 12 : 0), address.bytes.end(), ip.bytes);
  return ip;
}

int send_request(Port& port, const rte_pmd_ib_mad_request& given, rte_pmd_ib_mad_response& out) {
  const auto* data = static_cast<const std::uint8_t*>(given.data);
  mad::Request request{.mgmt_class = mad::Class{given.mgmt_class},
                       .method = mad::Method{given.method},
                       .attribute = given.attribute,
                       .modifier = given.modifier,
                       .component_mask = given.component_mask,
                       .payload = {data, data + given.length}};
  if (given.lid != 0) request.to = mad::Address{.lid = Lid{given.lid}};
  mad::Options options;
  options.deadline = std::chrono::milliseconds{given.timeout_ms != 0 ? given.timeout_ms : 5000};
  const mad::Reply<mad::Response> reply = port.call(std::move(request), options);
  out.length = reply ? reply->payload.size() : 0;
  out.record_size = reply ? reply->record_size : 0;
  out.status = reply ? 0 : reply.error().status;
  if (!reply) return -mad::to_error(reply.error()).code;
  std::copy_n(reply->payload.begin(), std::min(out.room, out.length),
              static_cast<std::uint8_t*>(out.data));
  return 0;
}

}  // namespace

IBPMD_EXPORT int rte_pmd_ib_get_info(std::uint16_t port_id, rte_pmd_ib_info* info) {
  return serve_call(port_id, info != nullptr, [=](Port& port) {
    *info = inspect(port);
    return 0;
  });
}

IBPMD_EXPORT const char* rte_pmd_ib_state_name(rte_pmd_ib_state state) {
  constexpr std::array kNames{"stopped",   "running",   "quiescing", "closing",
                              "reopening", "rejoining", "wedged",    "failed"};
  return static_cast<std::size_t>(state) < kNames.size() ? kNames[state] : "unknown";
}

IBPMD_EXPORT int rte_pmd_ib_get_neighbours(std::uint16_t port_id, rte_pmd_ib_neighbour* list,
                                           std::size_t room) {
  return fill_list(
      port_id, list, room, [](const auto& interface) { return interface.neighbours(Clock::now()); },
      [](const ipoib::NeighbourInfo& from, rte_pmd_ib_neighbour& to) {
        to.ip = to_public(from.address);
        to.resolved = from.mtu != 0;
        ipoib::store_mac(to.mac.addr_bytes, from.mac);
        store(to.gid, from.link_address.gid);
        to.qpn = raw(from.link_address.qpn);
        to.lid = raw(from.lid);
        to.mtu = from.mtu;
      });
}

IBPMD_EXPORT int rte_pmd_ib_get_groups(std::uint16_t port_id, rte_pmd_ib_group* list,
                                       std::size_t room) {
  return fill_list(
      port_id, list, room, [](const auto& interface) { return interface.groups(); },
      [](const ipoib::GroupInfo& from, rte_pmd_ib_group& to) {
        store(to.mgid, from.mgid);
        to.mlid = raw(from.mlid);
        to.joined = from.state == "joined";
        to.send_only = from.join_state != ipoib::JoinState::full;
      });
}

IBPMD_EXPORT int rte_pmd_ib_get_addresses(std::uint16_t port_id, rte_pmd_ib_address* list,
                                          std::size_t room) {
  return fill_list(
      port_id, list, room, [](const auto& interface) { return interface.claims(); },
      [](const ipoib::ClaimInfo& from, rte_pmd_ib_address& to) {
        to.ip = to_public(from.address);
        to.configured = from.answered;
        ipoib::store_mac(to.mac.addr_bytes, from.mac);
      });
}

IBPMD_EXPORT int rte_pmd_ib_add_address(std::uint16_t port_id, const char* address) {
  return change(port_id, address, parse_own_address, &ipoib::Interface::add_address);
}

IBPMD_EXPORT int rte_pmd_ib_remove_address(std::uint16_t port_id, const char* address) {
  return change(port_id, address, parse_own_address, &ipoib::Interface::remove_address);
}

IBPMD_EXPORT int rte_pmd_ib_join_group(std::uint16_t port_id, const char* group) {
  return change(port_id, group, parse_group, &ipoib::Interface::join_group);
}

IBPMD_EXPORT int rte_pmd_ib_leave_group(std::uint16_t port_id, const char* group) {
  return change(port_id, group, parse_group, &ipoib::Interface::leave_group);
}

IBPMD_EXPORT int rte_pmd_ib_send_mad(std::uint16_t port_id, const rte_pmd_ib_mad_request* request,
                                     rte_pmd_ib_mad_response* response) {
  const bool valid = request != nullptr && response != nullptr &&
                     (request->data != nullptr || request->length == 0) &&
                     (response->data != nullptr || response->room == 0) &&
                     (mad::Class{request->mgmt_class} == mad::Class::kSa ||
                      mad::Class{request->mgmt_class} == mad::Class::kPerf);
  return serve_call(port_id, valid,
                    [=](Port& port) { return send_request(port, *request, *response); });
}

}  // namespace ibpmd::driver
