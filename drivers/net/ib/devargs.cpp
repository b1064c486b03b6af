#include "devargs.hpp"

#include <fstream>
#include <set>

#include "counters.hpp"
#include "ibpmd/ib/number_base.hpp"

namespace ibpmd::driver {
namespace {

struct Argument {
  std::string_view key;
  std::string_view value;

  [[noreturn]] void reject(std::string_view expected) const {
    fail(EINVAL, "bad device argument {}={}: expected {}", key, value, expected);
  }

  void require_clear_base(unsigned most, UsualBase usual) const {
    if (const auto advice = unclear_base(value, most, usual)) {
      fail(EINVAL, "bad device argument {}={}: {}", key, value, *advice);
    }
  }

  [[nodiscard]] unsigned number(unsigned least, unsigned most) const {
    require_clear_base(most, UsualBase::kDecimal);
    const auto parsed = parse_number(value, most);
    if (!parsed || *parsed < least) reject(fmt::format("a number from {} to {}", least, most));
    return static_cast<unsigned>(*parsed);
  }

  [[nodiscard]] bool flag() const {
    if (value != "0" && value != "1") reject("0 or 1");
    return value == "1";
  }

  [[nodiscard]] Duration milliseconds(unsigned least) const {
    constexpr unsigned kOneDay = 86'400'000;
    return std::chrono::milliseconds{number(least, kOneDay)};
  }
};

void read_device(const Argument& argument, hca::PortChoice& choice) {
  choice.guid = parse_guid(argument.value);
  if (choice.guid) return;
  if (argument.value.empty() || argument.value.starts_with("0x")) {
    argument.reject("a device name such as mlx5_0, or a port GUID such as 0x0002c90300001234");
  }
  choice.device = argument.value;
}

PKey read_pkey(const Argument& argument) {
  argument.require_clear_base(0xffff, UsualBase::kHexadecimal);
  const auto number = parse_number(argument.value, 0xffff);
  const PKey key{static_cast<std::uint16_t>(number.value_or(0))};
  if (partition_of(key) == 0) argument.reject("a P_Key from 0x0001 to 0xffff, other than 0x8000");
  return key;
}

ipoib::IpAddress read_gateway(const Argument& argument) {
  const auto address = ipoib::parse_ip(argument.value);
  if (!address || !address->is_unicast()) argument.reject("a unicast address such as 10.0.0.254");
  return *address;
}

std::optional<hca::Access> read_path(const Argument& argument) {
  if (argument.value == "direct") return hca::Access::kDirect;
  if (argument.value == "verbs") return hca::Access::kVerbs;
  if (argument.value != "auto") argument.reject("auto, direct or verbs");
  return std::nullopt;
}

std::optional<bool> read_flag_or_auto(const Argument& argument) {
  if (argument.value == "0" || argument.value == "1") return argument.value == "1";
  if (argument.value != "auto") argument.reject("auto, 0 or 1");
  return std::nullopt;
}

bool read_auto_or_off(const Argument& argument) {
  if (argument.value != "auto" && argument.value != "0") argument.reject("auto or 0");
  return argument.value == "auto";
}

PollerMode read_poller(const Argument& argument) {
  if (argument.value == "service") return PollerMode::kService;
  if (argument.value == "inline") return PollerMode::kInline;
  if (argument.value != "auto") argument.reject("auto, service or inline");
  return PollerMode::kAuto;
}

bool read_repeatable(const Argument& argument, ipoib::Config& config) {
  if (argument.key == "ip") {
    config.addresses.push_back(parse_own_address(argument.value));
  } else if (argument.key == "gw") {
    config.gateways.push_back(read_gateway(argument));
  } else if (argument.key == "group") {
    config.groups.push_back(parse_group(argument.value));
  } else {
    return false;
  }
  return true;
}

void read_single(const Argument& argument, Devargs& devargs) {
  const std::string_view key = argument.key;
  if (key == "dev") {
    read_device(argument, devargs.choice);
  } else if (key == "port") {
    devargs.choice.port = argument.number(1, 254);
  } else if (key == "pkey") {
    devargs.pkey = read_pkey(argument);
  } else if (key == "path") {
    devargs.path = read_path(argument);
  } else if (key == "relaxed_ordering") {
    devargs.relaxed_ordering = read_flag_or_auto(argument);
  } else if (key == "poller") {
    devargs.poller = read_poller(argument);
  } else if (key == "single_qp") {
    devargs.single_qp = argument.flag();
  } else if (key == "rx_qps") {
    if (argument.value != "auto") devargs.rx_qps = argument.number(1, kMaxQueues);
  } else if (key == "mtu") {
    devargs.mtu = argument.number(68, 16000);
  } else if (key == "compact_av") {
    devargs.compact_av = read_auto_or_off(argument);
  } else if (key == "one_pointer") {
    devargs.one_pointer = read_auto_or_off(argument);
  } else if (key == "id") {
    devargs.ipoib.id = argument.number(0, 255);
  } else if (key == "leave_groups") {
    devargs.leave_groups = read_flag_or_auto(argument);
  } else if (key == "traps") {
    devargs.traps = argument.flag();
  } else if (key == "command_ms") {
    devargs.command_deadline = argument.milliseconds(1);
  } else if (key == "watchdog_ms") {
    devargs.watchdog = argument.milliseconds(0);
  } else if (key == "removal_ms") {
    devargs.removal = argument.milliseconds(1);
  } else if (key == "reset_limit") {
    devargs.reset_limit = argument.number(0, 1'000'000);
  } else {
    fail(EINVAL, "unknown device argument '{}'; the known ones are {}", key, kDevargsSummary);
  }
}

std::string read_interface_attribute(const std::string& interface, std::string_view name) {
  std::string word;
  std::ifstream{fmt::format("/sys/class/net/{}/{}", interface, name)} >> word;
  return word;
}

// The last eight of an IPoIB interface's 20 bytes of address are its port's GUID.
bool resolve_interface(Devargs& devargs) {
  const std::string interface = devargs.choice.device;
  if (interface.empty() || interface.find('/') != std::string::npos) return false;
  std::string address = read_interface_attribute(interface, "address");
  if (address.empty()) return false;
  std::erase(address, ':');
  if (address.size() != 40) return false;
  devargs.choice.guid = parse_guid("0x" + address.substr(24));
  devargs.choice.device.clear();
  const auto pkey = parse_number(read_interface_attribute(interface, "pkey"), 0xffff);
  if (pkey && !devargs.pkey) devargs.pkey = PKey{static_cast<std::uint16_t>(*pkey)};
  return true;
}

// A name with one colon ends in a port number, or else in a PCI device and function.
void resolve_device(Devargs& devargs) {
  hca::PortChoice& choice = devargs.choice;
  const std::size_t colon = choice.device.find(':');
  if (resolve_interface(devargs) || colon == std::string::npos ||
      choice.device.find('.', colon) != std::string::npos)
    return;
  const std::string whole = choice.device;
  const auto port = parse_number(whole.substr(colon + 1), 254);
  if (!port || *port == 0 || colon == 0)
    Argument{"dev", whole}.reject("a device and a port from 1 to 254, such as mlx5_0:1");
  if (choice.port != 0 && choice.port != *port) {
    fail(EINVAL, "dev={} and port={} name different ports: give one of them", whole, choice.port);
  }
  choice.port = *port;
  choice.device.resize(colon);
}

}  // namespace

// rte_kvargs takes 32 arguments at most, and does not say which one it could not read.
Devargs parse_devargs(std::string_view text) {
  Devargs devargs;
  std::set<std::string_view> seen;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), word.size() + 1));
    if (word.empty()) continue;
    const std::size_t equals = std::min(word.find('='), word.size());
    const Argument argument{word.substr(0, equals), word.substr(std::min(equals + 1, word.size()))};
    if (read_repeatable(argument, devargs.ipoib)) continue;
    read_single(argument, devargs);
    if (!seen.insert(argument.key).second) {
      fail(EINVAL, "device argument {}= is given twice; only ip=, gw= and group= may be repeated",
           argument.key);
    }
  }
  if (devargs.single_qp && devargs.rx_qps > 1)
    fail(EINVAL, "single_qp=1 allows one QP: leave rx_qps= out");
  resolve_device(devargs);
  return devargs;
}

ipoib::IpPrefix parse_own_address(std::string_view text) {
  const auto prefix = ipoib::parse_prefix(text);
  if (!prefix) Argument{"ip", text}.reject("a unicast ADDRESS/LENGTH such as 10.0.0.1/24");
  return *prefix;
}

ipoib::IpAddress parse_group(std::string_view text) {
  const auto group = ipoib::parse_ip(text);
  if (!group || !group->is_multicast()) {
    Argument{"group", text}.reject("a multicast address such as 239.1.2.3 or ff05::2");
  }
  return *group;
}

}  // namespace ibpmd::driver
