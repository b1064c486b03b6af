/* A UDP echo server for IPv4, on every UDP port.
 *
 * It is the program that you would write for an Ethernet adapter, less ARP: net_ib answers that
 * for the address in ip=. */
#include <rte_ip.h>
#include <rte_udp.h>

#include "example.h"

#define SWAP(one, other)          \
  do {                            \
    __typeof__(one) kept = (one); \
    (one) = (other);              \
    (other) = kept;               \
  } while (0)

/* Swapping the addresses and ports leaves both checksums right. */
static bool turn_around(struct rte_mbuf* packet) {
  struct rte_ether_hdr* ethernet = rte_pktmbuf_mtod(packet, struct rte_ether_hdr*);
  struct rte_ipv4_hdr* ip = (struct rte_ipv4_hdr*)(ethernet + 1);
  struct rte_udp_hdr* udp = (struct rte_udp_hdr*)(ip + 1);
  if (packet->data_len < sizeof *ethernet + sizeof *ip + sizeof *udp ||
      !rte_is_unicast_ether_addr(&ethernet->dst_addr) ||
      ethernet->ether_type != RTE_BE16(RTE_ETHER_TYPE_IPV4) ||
      ip->version_ihl != RTE_IPV4_VHL_DEF || ip->next_proto_id != IPPROTO_UDP ||
      (ip->fragment_offset & RTE_BE16(RTE_IPV4_HDR_MF_FLAG | RTE_IPV4_HDR_OFFSET_MASK)) != 0) {
    return false;
  }
  SWAP(ethernet->src_addr, ethernet->dst_addr);
  SWAP(ip->src_addr, ip->dst_addr);
  SWAP(udp->src_port, udp->dst_port);
  return true;
}

int main(int argc, char** argv) {
  begin(argc, argv, 1, "--no-pci --vdev net_ib0,ip=10.0.0.2/24");
  start_port(0, 1, (struct rte_eth_conf){0});
  puts("echoing UDP; Ctrl-C ends");

  uint64_t echoed = 0;
  while (!stopping) {
    struct rte_mbuf* packets[BURST];
    const uint16_t count = rte_eth_rx_burst(0, 0, packets, BURST);
    uint16_t replies = 0;
    for (uint16_t i = 0; i < count; i++) {
      if (turn_around(packets[i])) {
        packets[replies++] = packets[i];
      } else {
        rte_pktmbuf_free(packets[i]);
      }
    }
    echoed += send_or_drop(0, packets, replies);
  }
  printf("echoed %" PRIu64 " datagrams\n", echoed);
  return end();
}
