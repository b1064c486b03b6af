// The device arguments: --vdev net_ib0,KEY=VALUE,...
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "hca/device.hpp"
#include "hca/rings.hpp"
#include "ibpmd/base/time.hpp"
#include "ibpmd/ipoib/config.hpp"

namespace ibpmd::driver {

enum class PollerMode : std::uint8_t { kAuto, kService, kInline };

struct Devargs {
  [[nodiscard]] std::uint16_t rx_qps_for(std::uint16_t queues) const noexcept {
    return single_qp ? 1 : std::min(rx_qps.value_or(queues), queues);
  }

  hca::PortChoice choice;
  std::optional<PKey> pkey;
  ipoib::Config ipoib;  // Without the GUID and the P_Key, which come from the port.
  std::optional<hca::Access> path;
  std::optional<bool> relaxed_ordering;  // Nothing for auto.
  PollerMode poller = PollerMode::kAuto;
  bool single_qp = false;
  std::optional<std::uint16_t> rx_qps;  // Nothing for one for each queue.
  std::optional<std::uint16_t> mtu;     // Nothing for the link's.
  bool compact_av = true;               // These two: if the self-check proves them.
  bool one_pointer = true;
  std::optional<bool> leave_groups;  // Nothing for when it is safe.
  bool traps = false;
  Duration command_deadline = std::chrono::seconds{2};
  Duration watchdog = std::chrono::seconds{2};  // Zero turns it off.
  Duration removal = std::chrono::minutes{1};
  unsigned reset_limit = 8;  // Zero for none, and no back-off.
};

inline constexpr char kDevargsSummary[] =
    "dev=<name[:port]|guid|pci|interface> port=<number> pkey=<key> ip=<address/length> "
    "gw=<address> group=<address> "
    "path=<auto|direct|verbs> poller=<auto|service|inline> single_qp=<0|1> id=<0-255> "
    "leave_groups=<auto|0|1> traps=<0|1> command_ms=<ms> watchdog_ms=<ms> removal_ms=<ms> "
    "reset_limit=<number> relaxed_ordering=<auto|0|1> rx_qps=<auto|1-64> mtu=<bytes> "
    "compact_av=<auto|0> one_pointer=<auto|0>";

// These throw a Failure that names the argument and what it takes.
[[nodiscard]] Devargs parse_devargs(std::string_view text);
[[nodiscard]] ipoib::IpPrefix parse_own_address(std::string_view text);
[[nodiscard]] ipoib::IpAddress parse_group(std::string_view text);

}  // namespace ibpmd::driver
