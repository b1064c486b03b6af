// Registers net_ib with the vdev bus, and makes and removes its ports.
#include <rte_devargs.h>

#include <sstream>

#include "compat/version_check.hpp"
#include "ethdev/operations.hpp"
#include "memory/memory_map.hpp"
#include "multiprocess/secondary.hpp"
#include "tx/offloads.hpp"

namespace ibpmd::driver {
namespace {

using EthdevOwner = std::unique_ptr<rte_eth_dev, int (*)(rte_eth_dev*)>;

// Filled by assignment: C++ wants designated initialisers in order, and DPDK's order changes.
eth_dev_ops secondary_operations() {
  eth_dev_ops operations{};
  add_information(operations);
  add_statistics(operations);
  operations.dev_close = [](rte_eth_dev*) { return 0; };
  operations.tx_done_cleanup = multiprocess::tx_done_cleanup;
  return operations;
}

eth_dev_ops primary_operations() {
  eth_dev_ops operations = secondary_operations();
  add_lifecycle(operations);
  add_queues(operations);
  add_filters(operations);
  add_flow_rules(operations);
  add_interrupts(operations);
  return operations;
}

// These only read DPDK's shared memory. From 25.11 on, ethdev calls them without a check for null.
void add_looks_at_queues(rte_eth_dev& dev) noexcept {
  dev.tx_pkt_prepare = tx_prepare;
  dev.rx_queue_count = [](void* queue) -> QueueCount { return rx_queue_count(queue); };
  dev.rx_descriptor_status = rx_descriptor_status;
  dev.tx_descriptor_status = tx_descriptor_status;
}

void probe_secondary(rte_vdev_device* vdev) {
  static const eth_dev_ops operations = secondary_operations();
  rte_eth_dev* dev = rte_eth_dev_attach_secondary(rte_vdev_device_name(vdev));
  if (dev == nullptr) fail(ENODEV, "the primary process has no such port");
  dev->device = &vdev->device;
  dev->dev_ops = &operations;
  dev->rx_pkt_burst = multiprocess::rx_burst;
  dev->tx_pkt_burst = multiprocess::tx_burst;
  add_looks_at_queues(*dev);
  rte_eth_dev_probing_finish(dev);
}

void describe(rte_eth_dev& dev, const PortState& port, const Lifecycle& lifecycle) noexcept {
  ipoib::store_mac(dev.data->mac_addrs->addr_bytes, lifecycle.network().interface().mac());
  if (port.node != SOCKET_ID_ANY) dev.data->numa_node = port.node;
  port.snapshot.max_tx_queues = port.devargs.single_qp ? 1 : kMaxQueues;
  lifecycle.device().identity.firmware.copy(port.snapshot.firmware.data(),
                                            port.snapshot.firmware.size() - 1);
}

void probe_primary(rte_vdev_device* vdev) {
  static const eth_dev_ops operations = primary_operations();
  const char* arguments = rte_vdev_device_args(vdev);
  Devargs devargs = parse_devargs(arguments != nullptr ? arguments : "");
  (void)MemoryMap::instance();

  EthdevOwner dev{rte_eth_vdev_allocate(vdev, sizeof(Snapshot)), rte_eth_dev_release_port};
  if (!dev) fail(ENOMEM, "cannot allocate an ethdev: there is no free port id, or no DPDK memory");
  // ethdev frees this with rte_free().
  dev->data->mac_addrs = make_array<rte_ether_addr>(SOCKET_ID_ANY, kMostMacs).release();
  dev->data->dev_flags |= RTE_ETH_DEV_INTR_LSC | RTE_ETH_DEV_INTR_RMV |
                          RTE_ETH_DEV_AUTOFILL_QUEUE_XSTATS | RTE_ETH_DEV_FLOW_OPS_THREAD_SAFE;
  dev->dev_ops = &operations;
  dev->rx_pkt_burst = rx_burst;
  dev->tx_pkt_burst = tx_burst;
  add_looks_at_queues(*dev);
  Port::probe(*dev, std::move(devargs))->with([&](PortState& port, const Lifecycle& lifecycle) {
    describe(*dev, port, lifecycle);
  });
  rte_eth_dev_probing_finish(dev.release());
}

int probe(rte_vdev_device* vdev) noexcept {
  const int error = guarded(rte_vdev_device_name(vdev), [vdev] {
    rte_eal_process_type() == RTE_PROC_PRIMARY ? probe_primary(vdev) : probe_secondary(vdev);
  });
  // To EAL, -EEXIST means that the device was probed before, and is no failure.
  return error == -EEXIST ? -EINVAL : error;
}

// Reached after rte_eth_dev_close(), or instead of it, even with the port still started.
int remove_device(rte_vdev_device* vdev) noexcept {
  rte_eth_dev* dev = rte_eth_dev_allocated(rte_vdev_device_name(vdev));
  // A secondary process still finds a port that it has closed, since the primary has it.
  if (dev == nullptr || dev->state == RTE_ETH_DEV_UNUSED) return 0;
  close_interrupts(dev);
  if (const auto port = Port::find(dev->data->port_id)) port->close();
  return rte_eth_dev_release_port(dev);
}

int map_memory(rte_vdev_device* vdev, void* start, std::uint64_t, std::size_t size) noexcept {
  return guarded(rte_vdev_device_name(vdev), [=] {
    MemoryMap::instance().map_external({reinterpret_cast<std::uintptr_t>(start), size});
  });
}

int unmap_memory(rte_vdev_device* vdev, void* start, std::uint64_t, std::size_t size) noexcept {
  return guarded(rte_vdev_device_name(vdev), [=] {
    MemoryMap::instance().unmap_external({reinterpret_cast<std::uintptr_t>(start), size});
  });
}

bool is_among_devargs(std::string_view name) {
  rte_devargs* devargs = nullptr;
  RTE_EAL_DEVARGS_FOREACH("vdev", devargs) {
    if (name == devargs->name) return true;
  }
  return false;
}

// For programs that build EAL's arguments themselves. The bus scans again at each hot plug.
void add_devices_from_environment(void*) noexcept {
  static bool scanned = false;
  const char* const text = secure_getenv("IBPMD_VDEV");
  if (std::exchange(scanned, true) || text == nullptr || rte_eal_process_type() != RTE_PROC_PRIMARY)
    return;
  (void)guarded("net_ib", [text] {
    std::istringstream words{text};
    for (std::string device; std::getline(words >> std::ws, device, ';');) {
      if (device.empty()) continue;
      if (!device.starts_with("net_ib")) {
        fail(EINVAL,
             "IBPMD_VDEV holds what would follow --vdev, such as net_ib0,ip=10.0.0.1/24, with ';' "
             "between ports; not '{:.60}'",
             device);
      }
      if (is_among_devargs(device.substr(0, device.find(',')))) continue;
      if (rte_devargs_add(RTE_DEVTYPE_VIRTUAL, device.c_str()) != 0)
        fail(EINVAL, "EAL refuses '{:.60}' of IBPMD_VDEV", device);
    }
  });
}

// constinit: the registering constructor may run before dynamic initialisers, and one of those
// would then wipe what it registered.
constinit rte_vdev_driver vdev_driver = [] {
  rte_vdev_driver driver{};
  driver.probe = probe;
  driver.remove = remove_device;
  driver.dma_map = map_memory;
  driver.dma_unmap = unmap_memory;
  return driver;
}();

RTE_INIT(register_driver) {
  vdev_driver.driver.name = "net_ib";
  if (!dpdk_matches()) return;
  rte_vdev_register(&vdev_driver);
  rte_vdev_add_custom_scan(add_devices_from_environment, nullptr);
}

}  // namespace
}  // namespace ibpmd::driver
