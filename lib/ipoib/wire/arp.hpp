// ARP for IPv4, in its Ethernet form and its InfiniBand form (RFC 4391, section 9.2).
#pragma once

#include <array>
#include <optional>
#include <type_traits>

#include "ibpmd/ipoib/wire/address.hpp"
#include "ibpmd/ipoib/wire/headers.hpp"

namespace ibpmd::ipoib {

enum class ArpOperation : std::uint16_t { request = 1, reply = 2 };

// `Hardware` is Mac or LinkAddress.
template <class Hardware>
struct Arp {
  static constexpr bool kEthernet = std::is_same_v<Hardware, Mac>;
  static constexpr std::size_t kHardwareSize = kEthernet ? kMacSize : LinkAddress::kSize;
  static constexpr std::size_t kSenderAt = 8;
  static constexpr std::size_t kTargetAt = kSenderAt + kHardwareSize + 4;
  static constexpr std::size_t kSize = kTargetAt + kHardwareSize + 4;

  ArpOperation operation{};
  Hardware sender_hardware{};
  IpAddress sender;
  Hardware target_hardware{};
  IpAddress target;

  [[nodiscard]] static std::optional<Arp> parse(ByteView bytes) noexcept {
    if (bytes.size() < kSize || load<Preamble>(bytes.data()) != kPreamble) return std::nullopt;
    Arp arp;
    arp.operation = ArpOperation{load_be<std::uint16_t>(&bytes[kPreamble.size()])};
    read_party(&bytes[kSenderAt], arp.sender_hardware, arp.sender);
    read_party(&bytes[kTargetAt], arp.target_hardware, arp.target);
    if (!arp.is_request() && arp.operation != ArpOperation::reply) return std::nullopt;
    if (arp.sender.is_multicast() || arp.sender.is_broadcast()) return std::nullopt;
    return arp;
  }

  [[nodiscard]] std::array<std::uint8_t, kSize> to_bytes() const noexcept {
    std::array<std::uint8_t, kSize> bytes{};
    store(bytes.data(), kPreamble);
    store_be<std::uint16_t>(&bytes[kPreamble.size()], raw(operation));
    write_party(&bytes[kSenderAt], sender_hardware, sender);
    write_party(&bytes[kTargetAt], target_hardware, target);
    return bytes;
  }

  [[nodiscard]] bool is_request() const noexcept { return operation == ArpOperation::request; }

 private:
  using Preamble = std::array<std::uint8_t, 6>;
  static constexpr Preamble kPreamble{
      0, kEthernet ? kEthernetHardware : kInfinibandHardware, 0x08, 0x00, kHardwareSize, 4};

  static void read_party(const std::uint8_t* from, Hardware& hardware, IpAddress& ip) noexcept {
    if constexpr (kEthernet) {
      hardware = load_mac(from);
    } else {
      hardware = LinkAddress::read(from);
    }
    ip = IpAddress::read(Family::ipv4, from + kHardwareSize);
  }

  static void write_party(std::uint8_t* to, const Hardware& hardware,
                          const IpAddress& ip) noexcept {
    if constexpr (kEthernet) {
      store_mac(to, hardware);
    } else {
      hardware.write(to);
    }
    store_be<std::uint32_t>(to + kHardwareSize, ip.low32());
  }
};

using EthernetArp = Arp<Mac>;
using IpoibArp = Arp<LinkAddress>;

}  // namespace ibpmd::ipoib
