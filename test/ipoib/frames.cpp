#include "frames.hpp"

#include <algorithm>
#include <string>

namespace ibpmd::ipoib::test {
namespace {

unsigned internet_checksum(Bytes bytes) {
  if (bytes.size() % 2 != 0) bytes.push_back(0);
  unsigned sum = 0;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    sum += bytes[at] * 256U + bytes[at + 1];
    if (sum > 0xffff) sum -= 0xffff;
  }
  return 0xffff - sum;
}

unsigned pseudo_checksum(const Bytes& addresses, std::uint8_t protocol, const Bytes& payload) {
  return internet_checksum(cat({addresses, be16(protocol), be16(payload.size()), payload}));
}

}  // namespace

IpAddress ip(std::string_view text) { return parse_ip(text).value(); }

Bytes hex(std::string_view digits) {
  std::string plain{digits};
  std::erase_if(plain, [](char digit) { return digit == ' ' || digit == ':'; });
  Bytes bytes;
  for (std::size_t at = 0; at < plain.size(); at += 2) {
    bytes.push_back(std::stoi(plain.substr(at, 2), nullptr, 16));
  }
  return bytes;
}

Bytes cat(std::initializer_list<Bytes> parts) {
  Bytes all;
  for (const Bytes& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

Bytes slice(const Bytes& bytes, std::size_t from, std::size_t count) {
  from = std::min(from, bytes.size());
  return {bytes.begin() + from, bytes.begin() + from + std::min(count, bytes.size() - from)};
}

Bytes be16(unsigned value) {
  return {static_cast<std::uint8_t>(value >> 8), static_cast<std::uint8_t>(value)};
}
Bytes be32(std::uint32_t value) { return cat({be16(value >> 16), be16(value)}); }
Bytes bytes_of(Mac mac) { return cat({be16(raw(mac) >> 32), be32(raw(mac))}); }

Bytes bytes_of(const IpAddress& address) {
  return {address.bytes.begin() + (address.is_ipv4() ? 12 : 0), address.bytes.end()};
}

Bytes bytes_of(const LinkAddress& address, std::uint8_t flags) {
  return cat({be32(std::uint32_t{flags} << 24 | raw(address.qpn)),
              Bytes(address.gid.bytes.begin(), address.gid.bytes.end())});
}

Bytes ethernet(Mac destination, Mac source, std::uint16_t type, const Bytes& payload) {
  return cat({bytes_of(destination), bytes_of(source), be16(type), payload});
}

std::uint16_t type_of(const Bytes& ip_packet) { return ip_packet.at(0) >> 4 == 6 ? kIp6 : kIp4; }

Bytes ethernet(Mac destination, Mac source, const Bytes& ip_packet) {
  return ethernet(destination, source, type_of(ip_packet), ip_packet);
}

Bytes ip_packet(const IpAddress& source, const IpAddress& destination, std::uint8_t protocol,
                Bytes payload) {
  const Bytes addresses = cat({bytes_of(source), bytes_of(destination)});
  if (protocol == 17 || protocol == 58) {
    std::uint8_t* const field = &payload.at(protocol == 17 ? 6 : 2);
    store_be<std::uint16_t>(field, 0);
    store_be<std::uint16_t>(field, pseudo_checksum(addresses, protocol, payload));
  }
  if (!source.is_ipv4()) {
    return cat({hex("60000000"), be16(payload.size()), {protocol, 255}, addresses, payload});
  }
  Bytes header =
      cat({hex("4500"), be16(20 + payload.size()), be32(0), {64, protocol, 0, 0}, addresses});
  store_be<std::uint16_t>(&header[10], internet_checksum(header));
  return cat({header, payload});
}

Bytes udp(const IpAddress& source, const IpAddress& destination, const Bytes& data, unsigned port) {
  return ip_packet(source, destination, 17,
                   cat({be16(1234), be16(port), be16(8 + data.size()), be16(0), data}));
}

Bytes with_extension(const Bytes& ipv6_packet, std::uint8_t type, std::size_t units) {
  return cat({slice(ipv6_packet, 0, 4),
              be16(ipv6_packet.size() - 40 + units * 8),
              {type},
              slice(ipv6_packet, 7, 33),
              {ipv6_packet[6], static_cast<std::uint8_t>(units - 1)},
              Bytes(units * 8 - 2),
              slice(ipv6_packet, 40)});
}

bool checksums_hold(const Bytes& packet) {
  if (type_of(packet) == kIp6) {
    return pseudo_checksum(slice(packet, 8, 32), packet[6], slice(packet, 40)) == 0;
  }
  return internet_checksum(slice(packet, 0, 20)) == 0 &&
         pseudo_checksum(slice(packet, 12, 8), packet[9], slice(packet, 20)) == 0;
}

Bytes arp(unsigned operation, const Bytes& sender_hardware, const IpAddress& sender,
          const IpAddress& target, Bytes target_hardware) {
  target_hardware.resize(sender_hardware.size());
  return cat({hex(sender_hardware.size() == 6 ? "0001 0800 06 04" : "0020 0800 14 04"),
              be16(operation), sender_hardware, bytes_of(sender), target_hardware,
              bytes_of(target)});
}

Bytes nd_option(std::uint8_t type, const Bytes& hardware) {
  return hardware.size() == 6 ? cat({{type, 1}, hardware}) : cat({{type, 3, 0, 0}, hardware});
}

Bytes nd(std::uint8_t type, std::uint8_t flags, const IpAddress& source,
         const IpAddress& destination, const IpAddress& target, const Bytes& options) {
  return ip_packet(source, destination, 58,
                   cat({{type, 0, 0, 0, flags, 0, 0, 0}, bytes_of(target), options}));
}

Bytes bootp(std::uint8_t operation, std::uint8_t hardware_type, const Bytes& hardware,
            std::uint32_t transaction, const Bytes& options, std::uint32_t client_ip) {
  const auto length = static_cast<std::uint8_t>(hardware.size());
  return cat({{operation, hardware_type, length, 0},
              be32(transaction),
              be32(0),
              be32(client_ip),
              Bytes(12),
              hardware,
              Bytes(208 - length),
              hex("63825363"),
              options,
              {255}});
}

}  // namespace ibpmd::ipoib::test
