/* The poller, the MAD service and the workers, each on an lcore of its own.
 *
 *   adapter -> net_ib0_poller -> a ring for each queue -> a worker for each queue
 *              net_ib0_mad: joins, paths, ARP and recovery
 *
 * EAL's -s option gives services their lcores too. This does it by hand, to choose which. */
#include <rte_service.h>
#include <unistd.h>

#include "example.h"

static struct __rte_cache_aligned worker {
  uint16_t queue;
  uint64_t packets;
} workers[RTE_MAX_LCORE];

static int work(void* argument) {
  struct worker* self = argument;
  while (!stopping) {
    struct rte_mbuf* packets[BURST];
    const uint16_t count = rte_eth_rx_burst(0, self->queue, packets, BURST);
    self->packets += count; /* A flow always comes to the same worker, in order. */
    rte_pktmbuf_free_bulk(packets, count);
  }
  return 0;
}

static void run_service(const char* name, unsigned lcore) {
  uint32_t service;
  must(rte_service_get_by_name(name, &service), "find net_ib0's services");
  must(rte_service_lcore_add(lcore), "make a service lcore");
  must(rte_service_map_lcore_set(service, lcore, 1), "map a service");
  must(rte_service_runstate_set(service, 1), "enable a service");
  must(rte_service_lcore_start(lcore), "start a service lcore");
  printf("lcore %u: %s\n", lcore, name);
}

int main(int argc, char** argv) {
  begin(argc, argv, 1, "-l 0-4 --no-pci --vdev net_ib0,ip=10.0.0.2/24");
  const unsigned lcores = rte_lcore_count();
  if (lcores < 4) rte_exit(EXIT_FAILURE, "give at least 4 lcores, as with -l 0-3\n");

  /* A service lcore is no longer a worker, so the next worker is another each time. */
  run_service("net_ib0_poller", rte_get_next_lcore(-1, 1, 0));
  run_service("net_ib0_mad", rte_get_next_lcore(-1, 1, 0));
  const uint16_t queues = lcores - 3;
  start_port(0, queues, (struct rte_eth_conf){0});

  uint16_t queue = 0;
  unsigned lcore;
  RTE_LCORE_FOREACH_WORKER(lcore) {
    workers[queue].queue = queue;
    must(rte_eal_remote_launch(work, &workers[queue], lcore), "launch a worker");
    printf("lcore %u: queue %u\n", lcore, queue++);
  }
  puts("counting packets; Ctrl-C ends");
  while (!stopping) usleep(100000);

  RTE_LCORE_FOREACH_WORKER(lcore) rte_eal_wait_lcore(lcore);
  for (queue = 0; queue < queues; queue++) {
    printf("queue %u: %" PRIu64 " packets\n", queue, workers[queue].packets);
  }
  return end();
}
