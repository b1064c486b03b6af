/* An Ethernet-to-InfiniBand gateway: hosts on both sides share one IP subnet.
 *
 * It only copies frames. net_ib translates ARP, neighbour discovery and DHCP, and answers on the
 * fabric for each address that an Ethernet host uses. Give the IPoIB hosts an MTU of 1500. */
#include "example.h"

static uint16_t copy_burst(uint16_t from, uint16_t to) {
  struct rte_mbuf* packets[BURST];
  return send_or_drop(to, packets, rte_eth_rx_burst(from, 0, packets, BURST));
}

int main(int argc, char** argv) {
  begin(argc, argv, 2, "--no-pci --vdev net_ib0 --vdev net_af_packet0,iface=eth1");
  for (uint16_t port = 0; port < 2; port++) {
    start_port(port, 1, (struct rte_eth_conf){0});
    /* Frames are for the hosts behind us, not for our own MAC. Some drivers never filter. */
    const int result = rte_eth_promiscuous_enable(port);
    if (result != -ENOTSUP) must(result, "make a port promiscuous");
  }
  puts("forwarding; Ctrl-C ends");

  uint64_t forwarded[2] = {0};
  while (!stopping) {
    forwarded[0] += copy_burst(0, 1);
    forwarded[1] += copy_burst(1, 0);
  }
  printf("forwarded %" PRIu64 " frames from port 0, and %" PRIu64 " from port 1\n", forwarded[0],
         forwarded[1]);
  return end();
}
