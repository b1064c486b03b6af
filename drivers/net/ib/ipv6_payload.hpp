// What follows an IPv6 packet's extension headers.
#pragma once

#include <netinet/in.h>
#include <rte_ip.h>

#include <cstdint>

namespace ibpmd::driver {

struct Ipv6Payload {
  std::uint8_t protocol;  // IPPROTO_FRAGMENT for any fragment.
  std::uint32_t offset;   // From the IPv6 header. Beyond the length, if the packet is cut short.
  bool routed;            // A routing header holds the destination that L4 checksums cover.
};

// `length` covers the fixed header at least.
[[nodiscard]] inline Ipv6Payload find_ipv6_payload(const std::uint8_t* ip,
                                                   std::uint32_t length) noexcept {
  constexpr std::uint32_t kUnit = 8;
  Ipv6Payload payload{ip[offsetof(rte_ipv6_hdr, proto)], sizeof(rte_ipv6_hdr), false};
  while (payload.offset + kUnit <= length &&
         (payload.protocol == IPPROTO_HOPOPTS || payload.protocol == IPPROTO_ROUTING ||
          payload.protocol == IPPROTO_DSTOPTS)) {
    const std::uint8_t* extension = ip + payload.offset;
    const std::uint8_t segments_left = extension[3];
    payload.routed |= payload.protocol == IPPROTO_ROUTING && segments_left != 0;
    payload.protocol = extension[0];
    payload.offset += (extension[1] + 1U) * kUnit;
  }
  return payload;
}

}  // namespace ibpmd::driver
