// ethdev's operations, by subject. Each function fills in its part of the table.
#pragma once

#include "log.hpp"
#include "port.hpp"

namespace ibpmd::driver {

inline constexpr std::uint16_t kFewestDescriptors = 64;
inline constexpr std::uint16_t kMostDescriptors = 8192;
inline constexpr std::uint16_t kDefaultDescriptors = 1024;
inline constexpr std::uint32_t kMostMacs = 128;

// These two read only shared memory, and so serve secondary processes too.
void add_information(eth_dev_ops& operations);
void add_statistics(eth_dev_ops& operations);

void add_lifecycle(eth_dev_ops& operations);
void add_queues(eth_dev_ops& operations);
void add_filters(eth_dev_ops& operations);
void add_flow_rules(eth_dev_ops& operations);
void add_interrupts(eth_dev_ops& operations);

// At a start: gives the port an eventfd for each receive queue, if it is configured to have them.
void open_interrupts(rte_eth_dev* dev, PortState& port);
// Before the port goes, or is started with other queues.
void close_interrupts(rte_eth_dev* dev) noexcept;

// Before a start: queues that are not set up get a stand-in, which is stopped.
void keep_places_for_queues(rte_eth_dev* dev, PortState& port);

[[nodiscard]] inline Snapshot& snapshot_of(const rte_eth_dev* dev) noexcept {
  return *static_cast<Snapshot*>(dev->data->dev_private);
}

[[nodiscard]] inline bool scatters(const rte_eth_dev* dev) noexcept {
  return (dev->data->dev_conf.rxmode.offloads & RTE_ETH_RX_OFFLOAD_SCATTER) != 0;
}

// No exception may unwind into DPDK's C. A failure is logged once, here, and becomes an errno.
template <class Work>
[[nodiscard]] int guarded(std::string_view port_name, Work work) noexcept {
  try {
    work();
    return 0;
  } catch (...) {
    const Error error = current_error();
    log(Level::kError, port_name, "{}", error.message);
    return -error.code;
  }
}

template <class Work>
[[nodiscard]] int on_port(const rte_eth_dev* dev, Work work) noexcept {
  const std::shared_ptr<Port> port = Port::find(dev->data->port_id);
  return port ? guarded(dev->data->name, [&] { work(*port); }) : -ENODEV;
}

// `work` gets the port's state and its lifecycle, under the control lock.
template <class Work>
[[nodiscard]] int on_locked_port(const rte_eth_dev* dev, Work work) noexcept {
  return on_port(dev, [&](Port& port) { port.with(work); });
}

}  // namespace ibpmd::driver
