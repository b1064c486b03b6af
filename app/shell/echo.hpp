// ICMP and ICMPv6 echoes, in both roles.
#pragma once

#include "common/packet.hpp"

namespace ibpmd::shell {

struct Echo {
  std::uint16_t id = 0;
  std::uint16_t sequence = 0;
};

inline constexpr std::size_t kEchoHeaderSize = 8;

[[nodiscard]] Bytes make_echo_request(const app::Endpoints& ends, Echo echo,
                                      std::size_t payload_size);

// Nothing unless it is an intact echo reply.
[[nodiscard]] std::optional<Echo> read_echo_reply(const app::IpFrame& frame);

// These turn a request into its reply, in place. False for any other frame.
[[nodiscard]] bool answer_echo(const app::IpFrame& frame, const rte_ether_addr& own_mac);
[[nodiscard]] bool answer_arp(ByteSpan frame, const rte_ether_addr& own_mac);

}  // namespace ibpmd::shell
