// Translation between Ethernet frames and IPoIB datagrams, for each packet.
//
// This is what bursts read; the service writes it through Tables. Any thread may call any method at
// any time. None takes a lock, allocates or makes a system call. It points only into the
// Registry's pages, so any process that maps those may call it too.
#pragma once

#include <array>
#include <cstdint>
#include <memory_resource>
#include <optional>

#include "ibpmd/base/cache_line.hpp"
#include "ibpmd/ipoib/config.hpp"
#include "ibpmd/ipoib/drop.hpp"
#include "ibpmd/ipoib/fast/slot_table.hpp"
#include "ibpmd/ipoib/link.hpp"
#include "ibpmd/ipoib/wire/address.hpp"
#include "ibpmd/ipoib/wire/headers.hpp"

namespace ibpmd::ipoib {

class Partition;
struct IpPacket;

// How much of an outbound frame must be contiguous, if the frame is that long.
inline constexpr std::uint32_t kOutboundPeek = 128;

struct Outbound {
  enum class Verdict : std::uint8_t {
    send,       // The `length` bytes after the Ethernet header, to `route`.
    drop,       // For `reason`.
    wait,       // There is no route yet. Keep the frame, and tell Interface::on_waiting().
    exception,  // Give a copy of the frame, with its checksums complete, to on_outbound().
  };

  Route route{};
  std::uint32_t length = 0;  // That of the IP packet: Ethernet's padding is left out.
  EtherType type{};          // The same as in the frame.
  Verdict verdict = Verdict::exception;
  Drop reason{};
  bool heard = false;  // With `wait`: the destination exists, and only the SA has to answer.
};

// What a completion says of a datagram.
struct Arrival {
  Lid slid{};
  bool has_grh = false;
  Qpn source_qpn{};
};

struct Inbound {
  // Of the frame, which always starts kFrameLead bytes before the datagram did. 0 means a drop.
  // It is the datagram's length plus kFrameLead, except that ARP and ND shrink, and those are
  // delivered only if they lie wholly in the first segment.
  std::uint32_t length = 0;
  Drop reason{};
};

// Whether a datagram may be ARP or ND, so that Interface::on_control() needs a copy of it. It reads
// the first 45 bytes of the buffer whatever the datagram's length; on_control() checks that.
[[nodiscard]] inline bool is_control(const std::uint8_t* datagram) noexcept {
  if (holds_be16(datagram, raw(EtherType::ipv4))) [[likely]] {
    return false;
  }
  const std::uint8_t* const ip = datagram + kIpoibHeaderSize;
  if (holds_be16(datagram, raw(EtherType::arp))) return true;
  if (!holds_be16(datagram, raw(EtherType::ipv6)) || ip[kIpv6HopLimitAt] != kNdHopLimit) {
    return false;
  }
  // An ICMPv6 type, or the next header after the first extension.
  const std::uint8_t first = ip[kIpv6HeaderSize];
  if (ip[kIpv6ProtocolAt] == kIcmpv6) return is_nd_type(first);
  return is_ipv6_extension(ip[kIpv6ProtocolAt]) && (first == kIcmpv6 || is_ipv6_extension(first));
}

class FastPath {
 public:
  // Never writes to the frame.
  [[nodiscard]] Outbound outbound(const std::uint8_t* frame, std::uint32_t length) const noexcept {
    Route route{};
    if (!outbound_at_once(frame, std::size_t{length} - kEthernetHeaderSize, route)) [[unlikely]] {
      return outbound_in_full(frame, length);
    }
    return {route, length - kEthernetHeaderSize,
            EtherType{load_be<std::uint16_t>(frame + kEtherTypeAt)}, Outbound::Verdict::send};
  }

  // The two halves of outbound(), for a caller with a tight loop of its own. True means: send all
  // that follows the Ethernet header, which is `payload` bytes. After false, ask
  // outbound_in_full().
  [[nodiscard, gnu::always_inline]] bool outbound_at_once(const std::uint8_t* frame,
                                                          std::size_t payload,
                                                          Route& route) const noexcept {
    if (payload - kShortestPlain > kLongestPayload - kShortestPlain) [[unlikely]] {
      return false;
    }
    const std::uint8_t* const type = frame + kEtherTypeAt;
    const std::uint8_t* const ip = frame + kEthernetHeaderSize;
    if (!is_plain_ipv4(type, ip, payload, kDhcpServerPort)) [[unlikely]] {
      if (!is_plain_ipv6(type, ip, payload)) return false;
    }
    return route_by_mac(frame, payload, route);
  }
  // For frames that FourAtOnce has checked. The route that a MAC names serves all frames to it that
  // are no longer. The second also takes what testpmd and l2fwd send: a MAC that names nobody.
  [[nodiscard, gnu::always_inline]] bool route_by_mac(const std::uint8_t* frame,
                                                      std::size_t payload,
                                                      Route& route) const noexcept {
    return route_at_once(load_be<std::uint64_t>(frame) & ~std::uint64_t{0xffff}, payload, route);
  }
  [[nodiscard, gnu::always_inline]] bool route_plain_ipv4(const std::uint8_t* frame,
                                                          std::size_t payload,
                                                          Route& route) const noexcept {
    if (route_by_mac(frame, payload, route)) [[likely]] {
      return true;
    }
    return route_by_address(frame, payload, route);
  }
  [[nodiscard]] Outbound outbound_in_full(const std::uint8_t* frame,
                                          std::uint32_t length) const noexcept;

  // For a frame whose verdict is `send` or `wait`. Frames with equal results go the same way, and a
  // frame's result does not depend on what has been resolved.
  [[nodiscard]] std::uint64_t destination_of(const std::uint8_t* frame,
                                             std::uint32_t length) const noexcept;

  // Turns a datagram into a frame, in place. `datagram` points to the IPoIB header, just after the
  // 40 bytes for the GRH. `length` counts from there, and its first `contiguous` bytes are at hand:
  // all of them, or at least 1000.
  [[nodiscard]] Inbound inbound(std::uint8_t* datagram, std::uint32_t length,
                                std::uint32_t contiguous, Arrival arrival) const noexcept {
    if (!inbound_at_once(datagram, length, arrival.slid, arrival.has_grh)) [[unlikely]] {
      return inbound_in_full(datagram, length, contiguous, arrival);
    }
    return {length + kFrameLead};
  }

  // The two halves of inbound(). True means that the frame is ready, kFrameLead bytes longer, and
  // that the datagram was not is_control(). After false nothing has been written.
  [[nodiscard, gnu::always_inline]] bool inbound_at_once(std::uint8_t* datagram,
                                                         std::uint32_t length, Lid slid,
                                                         bool has_grh) const noexcept {
    if (length < kIpoibHeaderSize + kShortestPlain || is_to_group(datagram, has_grh)) [[unlikely]] {
      return false;
    }
    const std::uint8_t* const ip = datagram + kIpoibHeaderSize;
    const std::uint32_t payload = length - kIpoibHeaderSize;
    std::uint64_t source = 0;
    if (is_plain_ipv4(datagram, ip, payload, kDhcpClientPort)) [[likely]] {
      source = senders_[raw(Family::ipv4)][raw(slid)].get();
      if ((source & kOutright) == 0) [[unlikely]] {
        source = sender_among_several(ip, slid);
      }
    } else if (is_plain_ipv6(datagram, ip, payload)) {
      source = senders_[raw(Family::ipv6)][raw(slid)].get();
    }
    const std::uint64_t destination = receiver_.get();
    if ((source & destination & kOutright) == 0) [[unlikely]] {
      return false;
    }
    write_header(datagram, destination, source);
    return true;
  }
  [[nodiscard]] Inbound inbound_in_full(std::uint8_t* datagram, std::uint32_t length,
                                        std::uint32_t contiguous, Arrival arrival) const noexcept;

  // What follows is for the rest of this library.

  // Where a unicast packet goes when its MAC names no neighbour.
  [[nodiscard]] IpAddress next_hop(const IpPacket& packet) const noexcept;
  // Whether the IP destination is a multicast or broadcast address.
  [[nodiscard]] bool is_for_group(const IpPacket& packet) const noexcept;
  // The one peer that is known at a LID, or kNoMac.
  [[nodiscard]] Mac peer_at(Family family, Lid lid) const noexcept;
  [[nodiscard]] bool knows(Mac neighbour) const noexcept {
    return routes_.find(raw(neighbour), false).has_value();
  }
  [[nodiscard]] bool is_own_qp(Qpn qpn) const noexcept;

  // In place of a route's MTU, for a neighbour that has none: the SA has yet to answer, or has said
  // that there is no path.
  static constexpr std::uint32_t kPathPending = 0;
  static constexpr std::uint32_t kPathRefused = 1;

 protected:
  friend class FourAtOnce;

  // Only as part of Tables, whose memory starts as zeros.
  FastPath(const Config& config, const Partition& partition, std::pmr::memory_resource& pages)
      : config_{config.port_guid, config.pkey, config.id},
        gateways_{config.gateways.begin(), config.gateways.end(), &pages},
        partition_{partition} {}
  ~FastPath() = default;

  static constexpr std::uint32_t kVersionAndLength = 0xff00ffff;  // Of IPv4's first word.
  static constexpr std::uint32_t kShortestPlain = kIpv4HeaderSize + kUdpHeaderSize;
  // The last two bytes of a word of senders_ or receiver_: not zero if it can be stored as it is.
  static constexpr std::uint64_t kOutright = big_endian(std::uint64_t{0xffff});
  static constexpr std::uint64_t kDetailLidMask = 0xffff;
  // By IPv6 next header: the version's bits, or none where ND may follow. One table lookup in place
  // of a comparison for each.
  static constexpr std::array<std::uint8_t, 256> kVersionMasks = [] {
    std::array<std::uint8_t, 256> masks{};
    for (unsigned protocol = 0; protocol < masks.size(); ++protocol) {
      masks[protocol] = protocol == kIcmpv6 || is_ipv6_extension(protocol) ? 0 : 0xf0;
    }
    return masks;
  }();
  static constexpr std::size_t kLids = 0x10000;
  static constexpr std::uint64_t kAnswered = std::uint64_t{1} << 48;  // Above a claim's MAC.
  using RouteTable = SlotTable<17>;

  // Whether a packet is well formed and unpadded, and cannot be DHCP, ND or have IPv4 options. At
  // least kShortestPlain bytes of it are there.
  [[nodiscard, gnu::always_inline]] static bool is_plain_ipv4(const std::uint8_t* type,
                                                              const std::uint8_t* ip,
                                                              std::uint32_t length,
                                                              std::uint16_t dhcp_port) noexcept {
    if (!holds_be16(type, raw(EtherType::ipv4))) [[unlikely]] {
      return false;
    }
    if (((load_be<std::uint32_t>(ip) & kVersionAndLength) - length) != kIpv4WithoutOptions << 24)
        [[unlikely]] {
      return false;
    }
    if (holds_be16(ip + kIpv4HeaderSize + kUdpDestinationAt, dhcp_port)) [[unlikely]] {
      return false;
    }
    return true;
  }
  [[nodiscard, gnu::always_inline]] static bool is_plain_ipv6(const std::uint8_t* type,
                                                              const std::uint8_t* ip,
                                                              std::uint32_t length) noexcept {
    return holds_be16(type, raw(EtherType::ipv6)) &&
           (ip[0] & kVersionMasks[ip[kIpv6ProtocolAt]]) == 0x60 &&
           load_be<std::uint16_t>(ip + kIpv6LengthAt) + kIpv6HeaderSize == length;
  }

  // For a LID with many IPv4 addresses, as a host of containers has. 0 if it takes a search to
  // tell.
  [[nodiscard, gnu::always_inline]] std::uint64_t sender_among_several(const std::uint8_t* ip,
                                                                       Lid slid) const noexcept {
    const std::uint64_t mac = raw(ipv4_neighbour_mac(load_be<std::uint32_t>(ip + kIpv4SourceAt)));
    const bool is_there = routes_.is_in_first_slot(mac) &&
                          static_cast<Lid>(details_[mac % RouteTable::kSize].get()) == slid;
    return is_there ? big_endian(mac << 16 | raw(EtherType::ipv4)) : 0;
  }

  [[gnu::always_inline]] static void write_header(std::uint8_t* datagram, std::uint64_t destination,
                                                  std::uint64_t source) noexcept {
    store(datagram - kFrameLead, destination);
    store(datagram - kFrameLead + kMacSize, source);
  }

  // `head` is the MAC, shifted left by 16.
  [[nodiscard, gnu::always_inline]] bool route_at_once(std::uint64_t head, std::size_t payload,
                                                       Route& route) const noexcept {
    std::uint64_t word = 0;
    const bool found = routes_.find_at_once(head, payload, word);
    route = Route{word};
    return found;
  }

  // For plain IPv4 to a MAC that is not multicast, not ours, and not of a kind that we make up.
  [[nodiscard, gnu::always_inline]] bool route_by_address(const std::uint8_t* frame,
                                                          std::size_t payload,
                                                          Route& route) const noexcept {
    const std::uint8_t first = frame[0];
    if ((first & 1) != 0 || first == 0x06 || first == 0x0a || first == 0x0e || !gateways_.empty() ||
        load_mac(frame) == own_mac()) {
      return false;
    }
    const auto address = load_be<std::uint32_t>(frame + kEthernetHeaderSize + kIpv4DestinationAt);
    return route_at_once(raw(ipv4_neighbour_mac(address)) << 16, payload, route);
  }

  [[nodiscard]] static bool is_to_group(const std::uint8_t* datagram, bool has_grh) noexcept {
    return has_grh && (datagram - kGrhSize)[kGrhDestinationAt] == 0xff;
  }

  struct Delivery;
  struct Subnet {
    Word length_plus_one;  // Zero when free.
    std::array<Word, 2> address;

    [[nodiscard]] std::optional<IpPrefix> get() const noexcept {
      const std::uint64_t length = length_plus_one.get();
      if (length == 0) return std::nullopt;
      const std::array words{address[0].get(), address[1].get()};
      return IpPrefix{load<IpAddress>(words.data()), static_cast<std::uint8_t>(length - 1)};
    }
  };

  [[nodiscard]] std::span<const Subnet> subnets() const noexcept {
    return {subnets_.data(), subnet_count_.get()};
  }

  [[nodiscard]] static std::uint64_t key_of(std::uint64_t hash) noexcept { return hash >> 16 | 1; }
  [[nodiscard]] static std::uint64_t key_of(const IpAddress& address) noexcept {
    return key_of(hash_of(address));
  }
  [[nodiscard]] static std::uint64_t key_of(const Gid& gid) noexcept {
    return key_of(hash_words(gid.prefix(), raw(gid.guid())));
  }
  [[nodiscard]] static std::uint64_t dhcp_key(std::uint32_t transaction) noexcept {
    return std::uint64_t{1} << 32 | transaction;
  }

  [[nodiscard]] Outbound to_group(Mac source, const IpPacket& packet) const noexcept;
  [[nodiscard]] std::optional<RouteTable::Entry> find_neighbour(const IpAddress& address,
                                                                bool mark) const noexcept;
  [[nodiscard]] std::optional<Drop> filter_group(const std::uint8_t* grh,
                                                 Arrival arrival) const noexcept;
  [[nodiscard]] Inbound deliver_ip(Delivery& delivery, EtherType type) const noexcept;
  [[nodiscard]] Inbound deliver_arp(Delivery& delivery) const noexcept;
  [[nodiscard]] Inbound deliver_nd(Delivery& delivery, const IpPacket& packet) const noexcept;
  [[nodiscard]] Mac sender_of(const IpPacket& packet, Lid slid) const noexcept;
  [[nodiscard]] Mac receiver_of(const IpAddress& destination, Lid slid) const noexcept;
  [[nodiscard]] Mac own_mac() const noexcept { return mac_in(receiver_.get()); }
  // Of a word of senders_ or receiver_.
  [[nodiscard]] static Mac mac_in(std::uint64_t word) noexcept {
    return Mac{big_endian(word) >> 16};
  }
  [[nodiscard]] bool is_bridging() const noexcept;
  [[nodiscard]] bool is_answered(const IpAddress& address) const noexcept;

  RouteTable routes_;  // By MAC.
  // By family and LID: bytes 6 to 13 of the frame, with the EtherType zero unless it is outright.
  std::array<std::array<Word, kLids>, 2> senders_;
  Word receiver_;  // Our MAC, then two bytes that are zero while bridging.
  Word link_up_;
  Word all_multicast_;
  Word prober_;  // The MAC that last sent an ARP probe.
  std::array<Word, 2> gid_;
  Word loopback_limit_;  // Not zero in loopback mode, where every packet takes the next.
  Word loopback_route_;
  std::array<Word, 2 * Steering::kMostQps + 1> qpns_;
  const Config config_;  // Without its lists.
  const std::pmr::vector<IpAddress> gateways_;
  const Partition& partition_;

  // Entries never move, so a change to one subnet does not disturb a reader of another.
  Word subnet_count_;
  std::array<Subnet, Config::kMaxAddresses> subnets_;

  // For each slot of routes_: the rest of its address's hash, and its LID.
  std::array<Word, RouteTable::kSize> details_;
  std::array<std::array<Word, kLids>, 2> answerers_;
  SlotTable<14> groups_;
  SlotTable<15> subscriptions_;
  SlotTable<14> claims_;
  SlotTable<10> dhcp_clients_;
  alignas(kCacheLineSize) mutable Word suspect_;
};

}  // namespace ibpmd::ipoib
