/* Follows a port through adapter resets.
 *
 * The driver recovers by itself: a program needs none of this, unless it wants to tell someone.
 * On the simulator, try `ibpmd-sim fault h1 fatal`. */
#include <poll.h>
#include <rte_pmd_ib.h>
#include <unistd.h>

#include "example.h"

static const char* const event_names[RTE_ETH_EVENT_MAX] = {
    [RTE_ETH_EVENT_INTR_LSC] = "link changed",
    [RTE_ETH_EVENT_ERR_RECOVERING] = "recovering",
    [RTE_ETH_EVENT_RECOVERY_SUCCESS] = "recovered",
    [RTE_ETH_EVENT_RECOVERY_FAILED] = "recovery failed",
    [RTE_ETH_EVENT_INTR_RMV] = "adapter removed",
};

static int mailbox[2];

/* This runs on a thread of the driver's, so it only passes the event on. */
static int pass_on(uint16_t port, enum rte_eth_event_type event, void* context, void* detail) {
  (void)port, (void)context, (void)detail;
  return write(mailbox[1], &event, sizeof event) == sizeof event ? 0 : -1;
}

static void report(enum rte_eth_event_type event) {
  struct rte_pmd_ib_info info;
  must(rte_pmd_ib_get_info(0, &info), "ask net_ib about port 0");
  printf("%s: ", event_names[event]);
  if (event == RTE_ETH_EVENT_ERR_RECOVERING) {
    printf("%s\n", info.reset_causes[0]);
  } else if (info.link_down_reason[0] != '\0') {
    printf("%s, link down: %s\n", rte_pmd_ib_state_name(info.state), info.link_down_reason);
  } else {
    printf("link up, LID %u, QPN %#x, %" PRIu64 " reset(s)\n", info.lid, info.qpn, info.resets);
  }
}

int main(int argc, char** argv) {
  begin(argc, argv, 1, "--no-pci --vdev net_ib0,ip=10.0.0.1/24");
  if (pipe(mailbox) != 0) must(-errno, "make a pipe");
  enum rte_eth_event_type event;
  for (event = 0; event < RTE_ETH_EVENT_MAX; event++) {
    if (event_names[event] == NULL) continue;
    must(rte_eth_dev_callback_register(0, event, pass_on, NULL), "register a callback");
  }
  start_port(0, 1, (struct rte_eth_conf){.intr_conf = {.lsc = 1}});
  puts("waiting for events; Ctrl-C ends");

  struct pollfd waiting = {.fd = mailbox[0], .events = POLLIN};
  while (!stopping) {
    if (poll(&waiting, 1, 100) == 1 && read(mailbox[0], &event, sizeof event) > 0) report(event);
  }
  return end();
}
