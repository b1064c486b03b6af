#include "support/frames.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <stdexcept>

namespace ibpmd::test {
namespace {

using Octets = std::span<const std::uint8_t>;

constexpr std::size_t kIp = 14;  // Where the IP header starts.
constexpr std::size_t kUdpHeader = 8;
constexpr std::size_t kNumber = 4;

// Offsets in the frame.
struct Layout {
  std::uint16_t ether_type;
  int family;
  std::size_t length, protocol, hops, addresses, address_size, udp;
  std::size_t length_counts_from;
};
constexpr Layout kIpv4{0x0800, AF_INET, kIp + 2, kIp + 9, kIp + 8, kIp + 12, 4, kIp + 20, kIp};
constexpr Layout kIpv6{0x86dd,  AF_INET6, kIp + 4,  kIp + 6, kIp + 7,
                       kIp + 8, 16,       kIp + 40, kIp + 40};

std::uint16_t get16(Octets bytes, std::size_t at) { return bytes[at] << 8 | bytes[at + 1]; }

void put16(Frame& frame, std::size_t at, std::size_t value) {
  frame[at] = value >> 8;
  frame[at + 1] = value;
}

// The Internet checksum's sum: 0xffff over bytes that include a right checksum.
std::uint16_t ones_sum(Octets bytes, std::uint32_t sum = 0) {
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) sum += get16(bytes, i);
  if (bytes.size() % 2 != 0) sum += bytes.back() << 8;
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  return sum;
}

std::uint16_t udp_sum(Octets frame, const Layout& layout) {
  const Octets addresses = frame.subspan(layout.addresses, 2 * layout.address_size);
  const Octets datagram = frame.subspan(layout.udp);
  return ones_sum(datagram, ones_sum(addresses, IPPROTO_UDP + datagram.size()));
}

std::uint8_t pattern(std::uint32_t sequence, std::size_t at) { return sequence * 31 + at * 7; }

void put_address(int family, const std::string& text, std::uint8_t* to) {
  if (inet_pton(family, text.c_str(), to) != 1) throw std::invalid_argument{"address " + text};
}

const Layout* udp_layout(Octets frame) {
  for (const Layout* layout : {&kIpv4, &kIpv6}) {
    if (frame.size() >= layout->udp + kUdpHeader && get16(frame, 12) == layout->ether_type &&
        frame[layout->protocol] == IPPROTO_UDP) {
      return layout;
    }
  }
  return nullptr;
}

}  // namespace

Mac neighbour_mac(const std::string& ipv4) {
  Mac mac = {0x06, 0x00};
  put_address(AF_INET, ipv4, &mac[2]);
  return mac;
}

Frame udp_frame(const Flow& flow, std::uint32_t sequence, std::size_t size) {
  const Layout& layout = flow.from.find(':') == std::string::npos ? kIpv4 : kIpv6;
  const std::size_t payload = layout.udp + kUdpHeader;
  Frame frame(std::max(size, payload + kNumber));
  std::ranges::copy(flow.to_mac, frame.begin());
  std::ranges::copy(flow.from_mac, frame.begin() + 6);
  put16(frame, 12, layout.ether_type);

  frame[kIp] = &layout == &kIpv4 ? 0x45 : 0x60;
  put16(frame, layout.length, frame.size() - layout.length_counts_from);
  frame[layout.protocol] = IPPROTO_UDP;
  frame[layout.hops] = 64;
  put_address(layout.family, flow.from, &frame[layout.addresses]);
  put_address(layout.family, flow.to, &frame[layout.addresses + layout.address_size]);
  if (&layout == &kIpv4) put16(frame, kIp + 10, ~ones_sum(Octets{frame}.subspan(kIp, 20)));

  put16(frame, layout.udp, flow.from_port);
  put16(frame, layout.udp + 2, flow.to_port);
  put16(frame, layout.udp + 4, frame.size() - layout.udp);
  put16(frame, payload, sequence >> 16);
  put16(frame, payload + 2, sequence);
  for (std::size_t at = payload + kNumber; at < frame.size(); ++at) {
    frame[at] = pattern(sequence, at);
  }
  const std::uint16_t checksum = ~udp_sum(frame, layout);
  put16(frame, layout.udp + 6, checksum != 0 ? checksum : 0xffff);  // 0 would mean "none".
  return frame;
}

std::vector<Frame> udp_frames(const Flow& flow, std::uint32_t count, std::size_t size,
                              std::uint32_t first) {
  std::vector<Frame> frames;
  frames.reserve(count);
  for (std::uint32_t i = 0; i < count; ++i) frames.push_back(udp_frame(flow, first + i, size));
  return frames;
}

std::optional<std::uint32_t> intact_sequence(Octets frame) {
  const Layout* layout = udp_layout(frame);
  if (layout == nullptr) return {};
  const std::size_t payload = layout->udp + kUdpHeader;
  if (frame.size() < payload + kNumber ||
      get16(frame, layout->length) != frame.size() - layout->length_counts_from ||
      get16(frame, layout->udp + 4) != frame.size() - layout->udp ||
      (layout == &kIpv4 && ones_sum(frame.subspan(kIp, 20)) != 0xffff) ||
      udp_sum(frame, *layout) != 0xffff) {
    return {};
  }
  const std::uint32_t sequence =
      std::uint32_t{get16(frame, payload)} << 16 | get16(frame, payload + 2);
  for (std::size_t at = payload + kNumber; at < frame.size(); ++at) {
    if (frame[at] != pattern(sequence, at)) return {};
  }
  return sequence;
}

bool is_udp(Octets frame) { return udp_layout(frame) != nullptr; }

}  // namespace ibpmd::test
