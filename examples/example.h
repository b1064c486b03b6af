/* What every DPDK example here starts and ends with. None of it is special to InfiniBand. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <rte_ethdev.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { BURST = 32, DESCRIPTORS = 512 };

static atomic_bool stopping;

static inline void ask_to_stop(int signal_number) {
  (void)signal_number;
  stopping = true;
}

static inline void must(int result, const char* step) {
  if (result < 0) rte_exit(EXIT_FAILURE, "cannot %s: %s\n", step, rte_strerror(-result));
}

static inline void begin(int argc, char** argv, unsigned ports, const char* usage) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  /* EAL returns how many arguments it took, and the examples have none of their own. */
  if (rte_eal_init(argc, argv) != argc - 1 || rte_eth_dev_count_avail() != ports) {
    rte_exit(EXIT_FAILURE, "usage: %s %s\n", program_invocation_short_name, usage);
  }
  signal(SIGINT, ask_to_stop);
  signal(SIGTERM, ask_to_stop);
}

/* With several queues, RSS spreads the flows over them. */
static inline void start_port(uint16_t port, uint16_t queues, struct rte_eth_conf conf) {
  const int socket = rte_eth_dev_socket_id(port);
  char name[RTE_MEMPOOL_NAMESIZE];
  snprintf(name, sizeof name, "mbufs%u", port);
  struct rte_mempool* pool = rte_pktmbuf_pool_create(name, (queues + 2) * 3 * DESCRIPTORS, 128, 0,
                                                     RTE_MBUF_DEFAULT_BUF_SIZE, socket);
  if (pool == NULL) must(-rte_errno, "make a pool");

  if (queues > 1) {
    conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    conf.rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_IPV4 | RTE_ETH_RSS_NONFRAG_IPV4_UDP;
  }
  must(rte_eth_dev_configure(port, queues, queues, &conf), "configure a port");
  for (uint16_t queue = 0; queue < queues; queue++) {
    must(rte_eth_rx_queue_setup(port, queue, DESCRIPTORS, socket, NULL, pool), "set up a queue");
    must(rte_eth_tx_queue_setup(port, queue, DESCRIPTORS, socket, NULL), "set up a queue");
  }
  must(rte_eth_dev_start(port), "start a port");
}

static inline uint16_t send_or_drop(uint16_t port, struct rte_mbuf** packets, uint16_t count) {
  const uint16_t sent = rte_eth_tx_burst(port, 0, packets, count);
  rte_pktmbuf_free_bulk(packets + sent, count - sent);
  return sent;
}

static inline int end(void) {
  uint16_t port;
  RTE_ETH_FOREACH_DEV(port) {
    must(rte_eth_dev_stop(port), "stop a port");
    must(rte_eth_dev_close(port), "close a port");
  }
  return rte_eal_cleanup() == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

#endif
