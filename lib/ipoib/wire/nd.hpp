// IPv6 neighbour discovery (RFC 4861), whose link-address option has 8 bytes on Ethernet and 24 on
// InfiniBand (RFC 4391, section 9.3).
#pragma once

#include <optional>

#include "ibpmd/ipoib/wire/packet.hpp"

namespace ibpmd::ipoib {

enum class Medium : std::uint8_t { ethernet, infiniband };

// Flags of a neighbour advertisement.
inline constexpr std::uint8_t kNdRouter = 0x80;
inline constexpr std::uint8_t kNdSolicited = 0x40;
inline constexpr std::uint8_t kNdOverride = 0x20;

struct NdMessage {
  IpPacket packet;
  NdType type{};
  std::uint8_t flags = 0;  // Of an advertisement.
  IpAddress target;        // Unspecified in the two router messages.
  // Whose link address this kind of message carries: the target's or the source's.
  IpAddress subject;
  // Where the first such option starts in the packet, or 0.
  std::uint32_t option_at = 0;
  ByteView steering;  // The body of the option that holds a Steering, or empty.

  // Nothing for a message that a host must discard. The whole packet must be contiguous, and
  // is_nd().
  [[nodiscard]] static std::optional<NdMessage> parse(const IpPacket& packet,
                                                      Medium medium) noexcept;

  [[nodiscard]] std::optional<Mac> mac() const noexcept;
  [[nodiscard]] std::optional<LinkAddress> link_address() const noexcept;
};

// Both leave out link-address options other than the one at `option_at`, and any Steering.
// In place: `packet` is the message's own bytes. Returns the new length, which is no greater.
[[nodiscard]] std::uint32_t nd_to_ethernet(const NdMessage& message, std::uint8_t* packet,
                                           Mac mac) noexcept;
// Without `address`, that option is left out too.
[[nodiscard]] Bytes nd_to_infiniband(const NdMessage& message,
                                     const std::optional<LinkAddress>& address);

// Appends the bytes of a Steering to a whole ND packet, unless it would then be longer than
// `limit`.
void add_steering_option(Bytes& packet, ByteView steering, std::size_t limit);

// A neighbour solicitation or advertisement that carries `own`.
[[nodiscard]] Bytes make_nd(NdType type, std::uint8_t flags, const IpAddress& source,
                            const IpAddress& destination, const IpAddress& target,
                            const LinkAddress& own);

}  // namespace ibpmd::ipoib
