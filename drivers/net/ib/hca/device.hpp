// Finds an InfiniBand port, opens its device and reads its state. Every call here can block.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "hca/handles.hpp"
#include "ibpmd/ib/types.hpp"
#include "memory/shared.hpp"

namespace ibpmd::driver::hca {

// Which port the user wants. What is left out matches any.
struct PortChoice {
  std::string device;
  std::optional<Guid> guid;
  std::uint8_t port = 0;
};

// What stays the same while the device is open.
struct Identity {
  std::string device;  // Its name when it was opened.
  std::string firmware;
  std::uint8_t port = 0;
  Guid guid{};
  Guid node_guid{};
  Mtu max_mtu{};
  int numa_node = -1;
  bool is_mlx5 = false;
  bool requires_grh = false;
};

struct PortStatus {
  std::string device;  // Its name now: udev may rename a device at any time.
  ibv_port_state state = IBV_PORT_DOWN;
  std::uint8_t physical_state = 0;
  Lid lid{};
  Lid sm_lid{};
  std::uint8_t sm_sl = 0;
  Gid gid;
  Mtu active_mtu{};
  std::uint8_t lanes = 0;
  std::uint32_t lane_mbps = 0;
  std::vector<PKey> pkeys;

  [[nodiscard]] bool active() const noexcept { return state == IBV_PORT_ACTIVE; }
  // The rate by which a link is sold, which up to FDR includes its line coding.
  [[nodiscard]] std::uint32_t nominal_mbps() const noexcept {
    return lanes * (lane_mbps < 10000 ? lane_mbps / 4 * 5 : (lane_mbps + 999) / 1000 * 1000);
  }
};

struct PKeyEntry {
  PKey key{};
  std::uint16_t index = 0;

  bool operator==(const PKeyEntry&) const = default;
};

// The entry for a partition, a full membership before a limited one; without `wanted`, index 0.
[[nodiscard]] std::optional<PKeyEntry> find_pkey(const PortStatus& status,
                                                 std::optional<PKey> wanted);

// The adapter would have registered the memory with the other PCIe ordering.
class OrderingRefused : public Failure {
  using Failure::Failure;
};

// The present names of the devices with this node GUID. No adapter gets a command.
[[nodiscard]] std::vector<std::string> devices_with(Guid node_guid);

class Device {
 public:
  // Takes the first usable InfiniBand port that matches, active ones first.
  explicit Device(const PortChoice& choice);

  [[nodiscard]] ibv_context* context() const noexcept { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const noexcept { return domain_.get(); }
  [[nodiscard]] const Identity& identity() const noexcept { return identity_; }

  // The P_Key table takes a file read for each entry, so it is read only when asked for.
  const PortStatus& query(bool with_pkeys);

  // Datagrams that found no receive buffer, on any QP of the port. Only mlx5 counts them.
  [[nodiscard]] std::optional<std::uint32_t> out_of_buffer() const;

  [[nodiscard]] AddressHandle make_address(const Path& path, bool with_grh) const;

  // Whether the adapter may reorder its PCIe accesses to the memory that is registered from now on.
  void set_relaxed_ordering(bool relaxed) noexcept { relaxed_ordering_ = relaxed; }
  // Some new adapters register memory in no other way.
  [[nodiscard]] bool requires_relaxed_ordering() const;
  [[nodiscard]] MemoryRegion register_memory(void* start, std::size_t length, bool writable) const;

  // Zeroed pages for rings and buffers. They stay until release_memory() or the close, because DPDK
  // would give them to the application while a QP that could not be destroyed still writes there.
  [[nodiscard]] std::uint8_t* allocate(std::size_t size, std::size_t alignment = 1) const {
    return memory_.emplace_back(size, identity_.numa_node, alignment).data();
  }
  void release_memory() noexcept { memory_.clear(); }

 private:
  mutable std::list<SharedBuffer> memory_;
  Context context_;
  ProtectionDomain domain_;
  Identity identity_;
  PortStatus status_;
  bool relaxed_ordering_ = false;
};

}  // namespace ibpmd::driver::hca
