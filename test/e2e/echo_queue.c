// Returns UDP over IPv4 to its sender, on the one queue that its argument names, and writes that
// queue's number into the first byte of the payload. As the primary process it sets up two queues.
// With the argument "none" it makes no burst, and with "sleeper" it echoes on queue 0, and waits
// for an interrupt whenever that is empty. On SIGUSR1 it reads a command: see obey().
#include <rte_ethdev.h>
#include <rte_flow.h>
#include <rte_ip.h>
#include <rte_udp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kQueues = 2, kBurst = 32 };

static volatile sig_atomic_t ending, has_command;

static void on_signal(int number) { *(number == SIGTERM ? &ending : &has_command) = 1; }

static void check(int result, const char* step) {
  if (result < 0) rte_exit(EXIT_FAILURE, "cannot %s: %s\n", step, rte_strerror(-result));
}

static void start_port(bool interrupts) {
  struct rte_eth_conf conf = {.intr_conf.rxq = interrupts,
                              .rxmode.mq_mode = RTE_ETH_MQ_RX_RSS,
                              .rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_UDP};
  check(rte_eth_dev_configure(0, kQueues, kQueues, &conf), "configure");
  // A process that is killed inside a ring, or a cache, of a pool can ruin that for the others.
  struct rte_mempool* pool = rte_pktmbuf_pool_create_by_ops(
      "mbufs", 8192, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, SOCKET_ID_ANY, "lf_stack");
  check(pool ? 0 : -rte_errno, "make a pool");
  for (int queue = 0; queue < kQueues; ++queue) {
    check(rte_eth_rx_queue_setup(0, queue, 512, SOCKET_ID_ANY, NULL, pool), "set up a queue");
    // So large that their rings have hugepages to themselves.
    check(rte_eth_tx_queue_setup(0, queue, 8192, SOCKET_ID_ANY, NULL), "set up a queue");
  }
  check(rte_eth_dev_start(0), "start");
}

static bool turn_round(struct rte_mbuf* mbuf, uint8_t queue) {
  struct rte_ether_hdr* ethernet = rte_pktmbuf_mtod(mbuf, struct rte_ether_hdr*);
  struct rte_ipv4_hdr* ip = (void*)(ethernet + 1);
  struct rte_udp_hdr* udp = (void*)(ip + 1);
  if (ethernet->ether_type != RTE_BE16(RTE_ETHER_TYPE_IPV4)) return false;
  *ethernet = (struct rte_ether_hdr){ethernet->src_addr, ethernet->dst_addr, ethernet->ether_type};
  const rte_be32_t source = ip->src_addr;
  ip->src_addr = ip->dst_addr;
  ip->dst_addr = source;
  udp->dgram_cksum = 0;
  *(uint8_t*)(udp + 1) = queue;
  return true;
}

static void send_everything_to(uint16_t queue) {
  const struct rte_flow_attr attributes = {.ingress = 1};
  const struct rte_flow_item pattern[] = {{.type = RTE_FLOW_ITEM_TYPE_UDP}, {0}};
  const struct rte_flow_action_queue to = {queue};
  const struct rte_flow_action actions[] = {{RTE_FLOW_ACTION_TYPE_QUEUE, &to}, {0}};
  check(rte_flow_create(0, &attributes, pattern, actions, NULL) ? 0 : -rte_errno, "add a rule");
}

static void obey(uint8_t queue) {
  char command = 0;
  int result = 0;
  has_command = 0;
  if (read(STDIN_FILENO, &command, 1) != 1) return;
  if (command == 's') result = rte_eth_dev_stop(0);
  if (command == 'g') result = rte_eth_dev_start(0);
  if (command == 'r') send_everything_to(1);
  if (command == 'c') result = rte_eth_tx_done_cleanup(0, queue, 0);
  if (command == 'f' && (result = fork()) == 0) {
    while (read(STDIN_FILENO, &command, 1) != 0) continue;
    _exit(0);
  }
  printf("%c gave %d\n", command, result);
}

static void sleep_until_interrupt(void) {
  struct rte_epoll_event event;
  check(rte_eth_dev_rx_intr_enable(0, 0), "enable the interrupt");
  (void)rte_epoll_wait_interruptible(RTE_EPOLL_PER_THREAD, &event, 1, -1);
  check(rte_eth_dev_rx_intr_disable(0, 0), "disable the interrupt");
}

int main(int argc, char** argv) {
  check(rte_eal_init(argc, argv) < 0 ? -rte_errno : 0, "start EAL");
  const bool sleeps = strcmp(argv[argc - 1], "sleeper") == 0;
  const uint8_t queue = sleeps ? 0 : argv[argc - 1][0] - '0';
  const bool primary = rte_eal_process_type() == RTE_PROC_PRIMARY;
  if (primary) start_port(sleeps);
  if (sleeps) {
    check(rte_eth_dev_rx_intr_ctl_q(0, 0, RTE_EPOLL_PER_THREAD, RTE_INTR_EVENT_ADD, NULL),
          "listen for interrupts");
  }
  (void)signal(SIGTERM, on_signal);
  (void)signal(SIGUSR1, on_signal);
  printf("echoing\n");
  while (!ending && queue >= kQueues) pause();
  while (!ending) {
    if (has_command) obey(queue);
    struct rte_mbuf* mbufs[kBurst];
    const int count = rte_eth_rx_burst(0, queue, mbufs, kBurst);
    for (int index = 0; index < count; ++index) {
      if (!turn_round(mbufs[index], queue) || rte_eth_tx_burst(0, queue, &mbufs[index], 1) == 0) {
        rte_pktmbuf_free(mbufs[index]);
      }
    }
    // The secondary stays busy, so that a signal finds it in a burst.
    if (!primary) (void)rte_eth_tx_burst(0, queue, mbufs, 0);
    if (primary && count == 0) sleeps ? sleep_until_interrupt() : (void)usleep(100);
  }
  if (primary) check(rte_eth_dev_stop(0), "stop");
  return rte_eal_cleanup();
}
