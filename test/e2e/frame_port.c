// frame-port EAL-ARGS -- PROMISCUOUS MTU DESCRIPTOR
// Joins port 0 to a packet socket, one frame in each message, until the socket's other end closes.
#include <poll.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { kPort = 0, kBurst = 32, kDescriptors = 1024, kMbufs = 4095, kLongestFrame = 9216 };

static void check(int result, const char* step) {
  if (result < 0) rte_exit(EXIT_FAILURE, "%s: %s\n", step, rte_strerror(-result));
}

static struct rte_mempool* start_port(bool promiscuous, uint32_t mtu) {
  struct rte_mempool* pool = rte_pktmbuf_pool_create(
      "frames", kMbufs, 0, 0, RTE_PKTMBUF_HEADROOM + kLongestFrame, SOCKET_ID_ANY);
  if (pool == NULL) check(-rte_errno, "creating the pool");
  const struct rte_eth_conf conf = {.rxmode = {.mtu = mtu}};
  check(rte_eth_dev_configure(kPort, 1, 1, &conf), "configuring");
  check(rte_eth_rx_queue_setup(kPort, 0, kDescriptors, SOCKET_ID_ANY, NULL, pool), "receive queue");
  check(rte_eth_tx_queue_setup(kPort, 0, kDescriptors, SOCKET_ID_ANY, NULL), "send queue");
  if (promiscuous) check(rte_eth_promiscuous_enable(kPort), "promiscuous mode");
  check(rte_eth_dev_start(kPort), "starting");
  return pool;
}

static uint16_t port_to_socket(int descriptor) {
  struct rte_mbuf* frames[kBurst];
  const uint16_t count = rte_eth_rx_burst(kPort, 0, frames, kBurst);
  for (uint16_t i = 0; i < count; ++i) {
    send(descriptor, rte_pktmbuf_mtod(frames[i], void*), frames[i]->data_len, MSG_NOSIGNAL);
  }
  rte_pktmbuf_free_bulk(frames, count);
  return count;
}

static struct rte_mbuf* read_frame(int descriptor, struct rte_mempool* pool) {
  struct rte_mbuf* frame = rte_pktmbuf_alloc(pool);
  if (frame == NULL) check(-ENOMEM, "allocating a frame");
  const ssize_t length = recv(descriptor, rte_pktmbuf_mtod(frame, void*), kLongestFrame, 0);
  if (length > 0 && rte_pktmbuf_append(frame, (uint16_t)length) != NULL) return frame;
  rte_pktmbuf_free(frame);
  return NULL;
}

static void relay(int descriptor, struct rte_mempool* pool) {
  struct rte_mbuf* unsent = NULL;  // The port would not take it yet.
  for (;;) {
    const bool idle = port_to_socket(descriptor) == 0;
    if (unsent != NULL && rte_eth_tx_burst(kPort, 0, &unsent, 1) == 1) unsent = NULL;
    struct pollfd test = {.fd = descriptor, .events = unsent != NULL ? POLLRDHUP : POLLIN};
    if (poll(&test, 1, idle ? 1 : 0) <= 0) continue;
    if (unsent != NULL) break;
    unsent = read_frame(descriptor, pool);
    if (unsent == NULL) break;
  }
  rte_pktmbuf_free(unsent);
}

int main(int argc, char** argv) {
  const int used = rte_eal_init(argc, argv);
  if (used < 0 || argc - used != 4) {
    rte_exit(EXIT_FAILURE, "usage: frame-port EAL-ARGS -- PROMISCUOUS MTU DESCRIPTOR\n");
  }
  argv += used;
  struct rte_mempool* pool = start_port(atoi(argv[1]) != 0, (uint32_t)atoi(argv[2]));
  puts("frame-port: ready");
  relay(atoi(argv[3]), pool);

  check(rte_eth_dev_stop(kPort), "stopping");
  check(rte_eth_dev_close(kPort), "closing");
  const unsigned lost = rte_mempool_in_use_count(pool);
  if (lost != 0) rte_exit(EXIT_FAILURE, "%u mbufs did not come home\n", lost);
  return rte_eal_cleanup();
}
