// DPDK's driver headers, and every difference between its versions.
#pragma once

#include <bus_driver.h>
#include <ethdev_driver.h>
#include <ethdev_vdev.h>
#include <pthread.h>
#include <rte_flow.h>
#include <rte_malloc.h>
#include <rte_mbuf.h>
#include <rte_ring.h>
#include <rte_telemetry.h>
#include <rte_version.h>

#include <array>
#include <cstdint>
#include <utility>

#define IBPMD_DPDK_AT_LEAST(year, month) (RTE_VERSION >= RTE_VERSION_NUM(year, month, 0, 0))

namespace ibpmd::driver {

// Since 24.11 rte_ring_elem.h declares these outside its `extern "C"`. Most of DPDK's headers
// include that one, so it cannot be wrapped; within this namespace, these hide its declarations.
extern "C" {
ssize_t rte_ring_get_memsize_elem(unsigned element_size, unsigned count);
rte_ring* rte_ring_create_elem(const char* name, unsigned element_size, unsigned count, int node,
                               unsigned flags);
}

// Starts a thread that EAL keeps off the data-plane CPUs. Returns 0 or an errno.
template <void (*Body)(void*)>
int create_control_thread(pthread_t& thread, const char* name, void* argument) {
#if IBPMD_DPDK_AT_LEAST(23, 11)
  rte_thread_t created{};
  const int error = rte_thread_create_control(
      &created, name, [](void* given) { return Body(given), 0U; }, argument);
  thread = static_cast<pthread_t>(created.opaque_id);
#else
  const int error = rte_ctrl_thread_create(
      &thread, name, nullptr, [](void* given) -> void* { return Body(given), nullptr; }, argument);
#endif
  return error < 0 ? -error : error;
}

inline void add_number(rte_tel_data* dictionary, const char* name, std::uint64_t value) {
#if IBPMD_DPDK_AT_LEAST(23, 3)
  rte_tel_data_add_dict_uint(dictionary, name, value);
#else
  rte_tel_data_add_dict_u64(dictionary, name, value);
#endif
}

// rte_flow_ops, whose header distributions no longer install. It has always started like this, and
// grows with each release, which finds null for all that it has added.
struct FlowOperations {
  using Attributes = const rte_flow_attr*;
  using Actions = const rte_flow_action*;

  int (*validate)(rte_eth_dev*, Attributes, const rte_flow_item*, Actions, rte_flow_error*);
  rte_flow* (*create)(rte_eth_dev*, Attributes, const rte_flow_item*, Actions, rte_flow_error*);
  int (*destroy)(rte_eth_dev*, rte_flow*, rte_flow_error*);
  int (*flush)(rte_eth_dev*, rte_flow_error*);
  int (*query)(rte_eth_dev*, rte_flow*, Actions, void*, rte_flow_error*);
  int (*isolate)(rte_eth_dev*, int, rte_flow_error*);
  std::array<void (*)(), 250> others{};
};

// `Get` takes the device and returns a span, which RTE_PTYPE_UNKNOWN follows.
template <auto Get>
#if IBPMD_DPDK_AT_LEAST(24, 3)
const std::uint32_t* ptypes_operation(rte_eth_dev* dev, std::size_t* count) noexcept {
  *count = Get(dev).size();
#else
const std::uint32_t* ptypes_operation(rte_eth_dev* dev) noexcept {
#endif
  return Get(dev).data();
}

// `Get` takes the device, the port's statistics, and the queues', which may be null.
#if IBPMD_DPDK_AT_LEAST(25, 11)
using QueueStats = eth_queue_stats;
using QueueCount = int;
template <auto Get>
constexpr eth_stats_get_t stats_operation = Get;
#else
using QueueStats = rte_eth_stats;
using QueueCount = std::uint32_t;
template <auto Get>
int stats_operation(rte_eth_dev* dev, rte_eth_stats* stats) noexcept {
  return Get(dev, stats, stats);
}
#endif

}  // namespace ibpmd::driver
