// Receive interrupts. They are eventfds of the driver's own, so they last through a reset. The
// service waits for the CQs' events, and whoever puts a packet in a lane signals the queue.
#include <rte_interrupts.h>

#include "ethdev/operations.hpp"

namespace ibpmd::driver {
namespace {

int enable_interrupt(rte_eth_dev* dev, std::uint16_t index) noexcept {
  auto* const queue = static_cast<RxQueue*>(dev->data->rx_queues[index]);
  if (queue == nullptr || queue->inbox.eventfd < 0) return -ENOTSUP;
  queue->is_asleep = true;
  queue->inbox.wants_interrupt = true;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (queue->waiting() != 0) queue->inbox.interrupt_if_wanted();
  snapshot_of(dev).alarm.wake();
  return 0;
}

int disable_interrupt(rte_eth_dev* dev, std::uint16_t index) noexcept {
  auto* const queue = static_cast<RxQueue*>(dev->data->rx_queues[index]);
  if (queue == nullptr || queue->inbox.eventfd < 0) return -ENOTSUP;
  queue->inbox.wants_interrupt = false;
  queue->is_asleep = false;
  return 0;
}

}  // namespace

void open_interrupts(rte_eth_dev* dev, PortState& port) {
  const unsigned count = dev->data->dev_conf.intr_conf.rxq != 0 ? dev->data->nb_rx_queues : 0;
  // The same eventfds serve the next run, so the application's epoll set stays right.
  if (count != port.interrupts.size() || dev->intr_handle == nullptr) {
    close_interrupts(dev);
    port.interrupts.clear();
    for (unsigned index = 0; index < count; ++index) {
      if (!port.interrupts.emplace_back(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) {
        fail(errno, "cannot create an eventfd: {}", errno_text(errno));
      }
    }
  }
  for (unsigned index = 0; index < dev->data->nb_rx_queues; ++index) {
    RxQueue& queue = *port.queues.rx[index];
    queue.inbox.eventfd = count != 0 ? port.interrupts[index].get() : -1;
    queue.inbox.wants_interrupt = queue.is_asleep = false;
  }
  if (count == 0 || dev->intr_handle != nullptr) return;
  rte_intr_handle* const handle = dev->intr_handle =
      rte_intr_instance_alloc(RTE_INTR_INSTANCE_F_PRIVATE);
  if (handle == nullptr || rte_intr_vec_list_alloc(handle, nullptr, static_cast<int>(count)) != 0) {
    close_interrupts(dev);
    fail(ENOMEM, "there is no memory for the receive interrupts");
  }
  rte_intr_type_set(handle, RTE_INTR_HANDLE_VDEV);
  rte_intr_fd_set(handle, -1);
  rte_intr_efd_counter_size_set(handle, sizeof(eventfd_t));
  rte_intr_nb_efd_set(handle, static_cast<int>(count));
  rte_intr_max_intr_set(handle, static_cast<int>(count) + 1);
  for (int index = 0; index < static_cast<int>(count); ++index) {
    rte_intr_vec_list_index_set(handle, index, RTE_INTR_VEC_RXTX_OFFSET + index);
    rte_intr_efds_index_set(handle, index, port.interrupts[index].get());
  }
}

void close_interrupts(rte_eth_dev* dev) noexcept {
  rte_intr_handle* const handle = std::exchange(dev->intr_handle, nullptr);
  if (handle == nullptr) return;
  rte_intr_free_epoll_fd(handle);
  rte_intr_vec_list_free(handle);
  rte_intr_instance_free(handle);
}

void add_interrupts(eth_dev_ops& operations) {
  operations.rx_queue_intr_enable = enable_interrupt;
  operations.rx_queue_intr_disable = disable_interrupt;
}

}  // namespace ibpmd::driver
