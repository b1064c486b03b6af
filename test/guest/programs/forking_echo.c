// forking-echo EAL-ARGS: returns each UDP datagram of IPv4 on port 0, and sleeps while none comes.
// It takes one letter at a time on standard input, and prints "done" after each:
//   f  forks a child that keeps the port's descriptors and memory until this process ends
//   x  forks a child that calls exit(), and waits for it
//   q  closes the port, and checks that every mbuf is back in the pool
#include <poll.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_mbuf.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kEchoPort = 0, kEchoBurst = 32, kRingSize = 256, kPoolSize = 1023, kIdleMs = 10 };

static void require(int result, const char* step) {
  if (result < 0) rte_exit(EXIT_FAILURE, "%s: %s\n", step, rte_strerror(-result));
}

static struct rte_mempool* start_echo_port(void) {
  struct rte_mempool* pool =
      rte_pktmbuf_pool_create("echo", kPoolSize, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, SOCKET_ID_ANY);
  if (pool == NULL) require(-rte_errno, "creating the pool");
  // With an offload to do, the driver copies the packet to a buffer of its own. Unlike DPDK's
  // memory that buffer is private, so a fork could part the adapter's pages from ours.
  const struct rte_eth_conf conf = {.txmode = {.offloads = RTE_ETH_TX_OFFLOAD_IPV4_CKSUM}};
  require(rte_eth_dev_configure(kEchoPort, 1, 1, &conf), "configuring");
  require(rte_eth_rx_queue_setup(kEchoPort, 0, kRingSize, SOCKET_ID_ANY, NULL, pool), "rx queue");
  require(rte_eth_tx_queue_setup(kEchoPort, 0, kRingSize, SOCKET_ID_ANY, NULL), "tx queue");
  require(rte_eth_dev_start(kEchoPort), "starting");
  return pool;
}

static bool turn_around(struct rte_mbuf* packet) {
  struct rte_ether_hdr* ethernet = rte_pktmbuf_mtod(packet, struct rte_ether_hdr*);
  struct rte_ipv4_hdr* ip = (struct rte_ipv4_hdr*)(ethernet + 1);
  if (ethernet->ether_type != RTE_BE16(RTE_ETHER_TYPE_IPV4) || ip->next_proto_id != IPPROTO_UDP) {
    return false;
  }
  const rte_be32_t sender = ip->src_addr;
  ip->src_addr = ip->dst_addr;
  ip->dst_addr = sender;
  ip->hdr_checksum = 0;
  ethernet->dst_addr = ethernet->src_addr;
  rte_eth_macaddr_get(kEchoPort, &ethernet->src_addr);
  packet->l2_len = sizeof *ethernet;
  packet->l3_len = sizeof *ip;
  packet->ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM;
  return true;
}

// Whether there was anything to do. A packet that the port does not take yet waits for it.
static bool echo_a_burst(struct rte_mbuf** unsent) {
  for (unsigned count = 0; count < kEchoBurst; ++count) {
    if (*unsent == NULL) {
      if (rte_eth_rx_burst(kEchoPort, 0, unsent, 1) == 0) return count > 0;
      if (!turn_around(*unsent)) {
        rte_pktmbuf_free(*unsent);
        *unsent = NULL;
        continue;
      }
    }
    if (rte_eth_tx_burst(kEchoPort, 0, unsent, 1) == 0) return count > 0;
    *unsent = NULL;
  }
  return true;
}

static void fork_child(bool stays) {
  const pid_t child = fork();
  if (child < 0) require(-errno, "forking");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (stays) pause();
    exit(EXIT_SUCCESS);
  }
  int status = 0;
  if (!stays && (waitpid(child, &status, 0) != child || status != 0)) {
    rte_exit(EXIT_FAILURE, "the child's status is %#x\n", status);
  }
}

int main(int argc, char** argv) {
  setlinebuf(stdout);
  if (rte_eal_init(argc, argv) < 0) require(-rte_errno, "starting EAL");
  struct rte_mempool* pool = start_echo_port();
  puts("forking-echo: ready");
  struct rte_mbuf* unsent = NULL;
  for (char command = 0;;) {
    struct pollfd test = {.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&test, 1, echo_a_burst(&unsent) ? 0 : kIdleMs) <= 0) continue;
    if (read(STDIN_FILENO, &command, 1) != 1 || command == 'q') break;
    fork_child(command == 'f');
    puts("done");
  }
  rte_pktmbuf_free(unsent);
  require(rte_eth_dev_stop(kEchoPort), "stopping");
  require(rte_eth_dev_close(kEchoPort), "closing");
  const unsigned lost = rte_mempool_in_use_count(pool);
  if (lost != 0) rte_exit(EXIT_FAILURE, "%u mbufs did not return to the pool\n", lost);
  return rte_eal_cleanup();
}
