// One of the self-test's two net_ib devices, for as long as it is plugged in.
#pragma once

#include <rte_dev.h>

#include "common/port.hpp"
#include "ibpmd/ib/text.hpp"
#include "perf/selftest/checks.hpp"

namespace ibpmd::perf {

// The range is set aside for benchmarks, and the LID keeps two hosts that test at once apart.
[[nodiscard]] inline std::string test_address(const Adapter& adapter, unsigned side) {
  return fmt::format("198.{}.{}.{}", 18 + side, raw(adapter.lid) >> 8, raw(adapter.lid) & 0xff);
}

[[nodiscard]] inline app::Endpoints endpoints(const app::Port& port, const Adapter& adapter,
                                              unsigned side, const std::string& to) {
  const app::Ip destination = app::Ip::parse(to, "the peer");
  return {port.mac(), app::default_mac_for(destination),
          app::Ip::parse(test_address(adapter, side), "the source"), destination};
}

class TestDevice {
 public:
  TestDevice(const Adapter& adapter, unsigned side, const std::string& more_arguments)
      : name_{fmt::format("net_ib_selftest{}", side)} {
    const std::string arguments =
        fmt::format("dev={},port={},pkey={},mtu={},id={},ip={}/15,{}", adapter.device, adapter.port,
                    to_string(adapter.pkey), bytes_in(adapter.broadcast.mtu) - 4, 254 + side,
                    test_address(adapter, side), more_arguments);
    if (rte_eal_hotplug_add("vdev", name_.c_str(), arguments.c_str()) != 0 ||
        rte_eth_dev_get_port_by_name(name_.c_str(), &port_id_) != 0) {
      app::fail("net_ib refuses {}: see its message above", arguments);
    }
  }
  TestDevice(const TestDevice&) = delete;
  ~TestDevice() { rte_eal_hotplug_remove("vdev", name_.c_str()); }

  [[nodiscard]] std::uint16_t port_id() const { return port_id_; }

 private:
  std::string name_;
  std::uint16_t port_id_ = 0;
};

}  // namespace ibpmd::perf
