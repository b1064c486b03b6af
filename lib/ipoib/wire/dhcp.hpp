// DHCP between an Ethernet client behind the port and a server on InfiniBand (RFC 4390).
#pragma once

#include <optional>

#include "ibpmd/ipoib/config.hpp"
#include "ibpmd/ipoib/wire/packet.hpp"

namespace ibpmd::ipoib {

struct DhcpRequest {
  Bytes packet;
  std::uint32_t transaction = 0;
  Mac client{};
};

// Nothing unless it is a request straight from an Ethernet client: a relay's is left as it is.
[[nodiscard]] std::optional<DhcpRequest> dhcp_to_infiniband(const IpPacket& packet,
                                                            const Config& config);

// `udp` is as much of a datagram to the client's port as is contiguous, from its header on.
[[nodiscard]] std::optional<std::uint32_t> dhcp_reply_transaction(ByteView udp) noexcept;
// For a reply that has a transaction. Its length does not change.
void dhcp_to_ethernet(ByteSpan udp, Mac client, const Config& config) noexcept;

}  // namespace ibpmd::ipoib
