// FastPath's commonest cases, plain unicast IPv4 and IPv6, for four packets at once. It either does
// for all four just what FastPath would, or declines and writes nothing.
#pragma once

#include "ibpmd/base/lanes.hpp"
#include "ibpmd/ipoib/fast/fast_path.hpp"

namespace ibpmd::ipoib {

class FourAtOnce {
 public:
  // Of each packet this much is read, from its IP header on, whatever its length.
  static constexpr std::uint32_t kPeek = kIpv4HeaderSize + kUdpDestinationAt + 2;

  // Faults, where FastPath::route_by_mac() must not be asked. `payloads` are the lengths after the
  // Ethernet headers.
  template <Family Version>
  [[nodiscard, gnu::always_inline]] static U32x4 check_outbound(
      const Four<const std::uint8_t*>& frames, U32x4 payloads) noexcept {
    return check<Version, kEthernetHeaderSize, kEtherTypeAt, kDhcpServerPort>(frames, payloads) |
           where_greater(payloads, kEach<kLongestPayload>);
  }

  // FastPath::inbound_at_once(), if `faults` has none either. `payloads` are the lengths after the
  // IPoIB headers.
  template <Family Version>
  [[nodiscard, gnu::always_inline]] static bool inbound(const FastPath& fast,
                                                        const Four<std::uint8_t*>& datagrams,
                                                        U32x4 payloads, U32x4 slids,
                                                        U32x4 grh_flags, U32x4 faults) noexcept {
    faults |= check<Version, kIpoibHeaderSize, 0, kDhcpClientPort>(datagrams, payloads);
    if (!is_zero(faults | grh_flags)) [[unlikely]] {
      const U32x4 prefixes =
          big_endian(words_at(datagrams, std::ptrdiff_t{kGrhDestinationAt} - kGrhSize));
      if (!is_zero(faults | (grh_flags & where_equal(prefixes >> 24, kEach<0xff>)))) return false;
    }
    const auto& senders = fast.senders_[raw(Version)];
    Four<std::uint64_t> sources = four_of([&](int lane) { return senders[slids[lane]].get(); });
    const std::uint64_t to = fast.receiver_.get();
    // Outright senders end in the same EtherType.
    if ((to & sources[0] & sources[1] & sources[2] & sources[3] & FastPath::kOutright) == 0)
        [[unlikely]] {
      if (Version == Family::ipv6 || (to & FastPath::kOutright) == 0) return false;
      // Or else the compiler saves each lane for this rare path, in the common one.
      const volatile U32x4 saved = slids;
      const U32x4 lids = saved;
#pragma GCC unroll 4
      for (int lane = 0; lane < 4; ++lane) {
        if ((sources[lane] & FastPath::kOutright) != 0) continue;
        sources[lane] = fast.sender_among_several(datagrams[lane] + kIpoibHeaderSize,
                                                  static_cast<Lid>(lids[lane]));
        if (sources[lane] == 0) return false;
      }
    }
#pragma GCC unroll 4
    for (int lane = 0; lane < 4; ++lane) FastPath::write_header(datagrams[lane], to, sources[lane]);
    return true;
  }

 private:
  // FastPath::is_plain_ipv4(), or is_plain_ipv6() with TCP or UDP; and that the packet is long
  // enough for it.
  template <Family Version, int IpAt, int TypeAt, std::uint32_t DhcpPort, class Byte>
  [[nodiscard, gnu::always_inline]] static U32x4 check(const Four<Byte*>& starts,
                                                       U32x4 lengths) noexcept {
    constexpr std::uint32_t kEtherType =
        raw(Version == Family::ipv4 ? EtherType::ipv4 : EtherType::ipv6);
    // The word before the IP header has the EtherType in one half or the other.
    constexpr unsigned kTypeShift = 8 * (IpAt - TypeAt - 2);
    constexpr std::uint32_t kType = big_endian(kEtherType << kTypeShift);
    constexpr std::uint32_t kTypeMask = big_endian(0xffffU << kTypeShift);
    const auto [before, first] = word_pairs_at(starts, IpAt - 4);
    const U32x4 wrong_type = (before & kEach<kTypeMask>)^kEach<kType>;
    if constexpr (Version == Family::ipv6) {
      const U32x4 second = big_endian(words_at(starts, IpAt + kIpv6LengthAt));
      const U32x4 protocols = second & kEach<0xff00>;
      return wrong_type | ((first & kEach<big_endian(0xfU << 28)>)^kEach<big_endian(6U << 28)>) |
             (((second >> 16) + kEach<kIpv6HeaderSize>)^lengths) |
             ~(where_equal(protocols, kEach<kTcp << 8>) | where_equal(protocols, kEach<kUdp << 8>));
    } else {
      const U32x4 ports = words_at(starts, IpAt + kIpv4HeaderSize) & kEach<big_endian(0xffffU)>;
      return wrong_type |
             ((big_endian(first) &
               kEach<FastPath::kVersionAndLength>)^(lengths + kEach<kIpv4WithoutOptions << 24>)) |
             where_equal(ports, kEach<big_endian(DhcpPort)>) |
             where_greater(kEach<FastPath::kShortestPlain>, lengths);
    }
  }
};

}  // namespace ibpmd::ipoib
