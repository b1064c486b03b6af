#include "shell/echo.hpp"

#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>
#include <rte_arp.h>

#include <numeric>

namespace ibpmd::shell {
namespace {

struct EchoCodes {
  std::uint8_t protocol;
  std::uint8_t request;
  std::uint8_t reply;
};

EchoCodes codes_for(std::uint8_t ip_version) {
  return ip_version == 4 ? EchoCodes{IPPROTO_ICMP, ICMP_ECHO, ICMP_ECHOREPLY}
                         : EchoCodes{IPPROTO_ICMPV6, ICMP6_ECHO_REQUEST, ICMP6_ECHO_REPLY};
}

bool is_echo(const app::IpFrame& frame, std::uint8_t EchoCodes::*type) {
  const EchoCodes codes = codes_for(frame.version());
  return frame.protocol() == codes.protocol && frame.message()[0] == codes.*type &&
         frame.checksums_hold();
}

}  // namespace

Bytes make_echo_request(const app::Endpoints& ends, Echo echo, std::size_t payload_size) {
  const EchoCodes codes = codes_for(ends.destination.version);
  Bytes message(kEchoHeaderSize + payload_size);
  message[0] = codes.request;
  store_be<std::uint16_t>(&message[4], echo.id);
  store_be<std::uint16_t>(&message[6], echo.sequence);
  std::iota(message.begin() + kEchoHeaderSize, message.end(), 0);
  return app::make_frame(ends, codes.protocol, message);
}

std::optional<Echo> read_echo_reply(const app::IpFrame& frame) {
  if (!is_echo(frame, &EchoCodes::reply)) return std::nullopt;
  return Echo{load_be<std::uint16_t>(&frame.message()[4]),
              load_be<std::uint16_t>(&frame.message()[6])};
}

bool answer_echo(const app::IpFrame& frame, const rte_ether_addr& own_mac) {
  if (!is_echo(frame, &EchoCodes::request)) return false;
  frame.message()[0] = codes_for(frame.version()).reply;
  frame.turn_around(own_mac);
  frame.fill_checksums();
  return true;
}

bool answer_arp(ByteSpan frame, const rte_ether_addr& own_mac) {
  if (frame.size() < RTE_ETHER_HDR_LEN + sizeof(rte_arp_hdr) ||
      load_be<std::uint16_t>(&frame[12]) != RTE_ETHER_TYPE_ARP) {
    return false;
  }
  auto arp = load<rte_arp_hdr>(&frame[RTE_ETHER_HDR_LEN]);
  const rte_arp_ipv4 asked = arp.arp_data;
  // To answer a probe or an announcement would be to dispute its sender's address.
  if (big_endian(arp.arp_opcode) != RTE_ARP_OP_REQUEST || arp.arp_hlen != RTE_ETHER_ADDR_LEN ||
      asked.arp_sip == 0 || asked.arp_sip == asked.arp_tip) {
    return false;
  }
  arp.arp_opcode = big_endian<std::uint16_t>(RTE_ARP_OP_REPLY);
  arp.arp_data = {own_mac, asked.arp_tip, asked.arp_sha, asked.arp_sip};
  store(frame.data(), asked.arp_sha);
  store(&frame[RTE_ETHER_ADDR_LEN], own_mac);
  store(&frame[RTE_ETHER_HDR_LEN], arp);
  return true;
}

}  // namespace ibpmd::shell
