#include "ibpmd/ipoib/wire/reports.hpp"

namespace ibpmd::ipoib {
namespace {

enum ReportType : std::uint8_t {
  kIgmp1Report = 0x12,
  kIgmp2Report = 0x16,
  kIgmp2Leave = 0x17,
  kIgmp3Report = 0x22,
  kMld1Report = 131,
  kMld1Done = 132,
  kMld2Report = 143,
};

enum RecordType : std::uint8_t { kIsInclude = 1, kIsExclude, kToInclude, kToExclude, kAllow };

constexpr std::size_t kReportHeaderSize = 8;

std::size_t address_size(Family family) noexcept { return family == Family::ipv4 ? 4 : 16; }

void add_report(std::vector<GroupReport>& reports, Family family, ByteView at, bool listening) {
  if (at.size() < address_size(family)) return;
  const IpAddress group = IpAddress::read(family, at.data());
  if (group.is_multicast() && group.family() == family) reports.push_back({group, listening});
}

// IGMPv3 and MLDv2 differ only in the size of an address.
void add_records(std::vector<GroupReport>& reports, Family family, ByteView message) {
  ByteView rest = message.subspan(kReportHeaderSize);
  for (auto left = load_be<std::uint16_t>(&message[6]); left > 0 && rest.size() >= 4; --left) {
    const std::uint8_t type = rest[0];
    const std::size_t sources = load_be<std::uint16_t>(&rest[2]);
    const std::size_t size = 4 + (1 + sources) * address_size(family) + rest[1] * 4U;
    if (size > rest.size()) return;
    if (type == kIsExclude || type == kToExclude || (type == kAllow && sources > 0)) {
      add_report(reports, family, rest.subspan(4), true);
    } else if (type == kIsInclude || type == kToInclude) {
      add_report(reports, family, rest.subspan(4), sources > 0);
    }
    rest = rest.subspan(size);
  }
}

// Empty unless it is ICMPv6.
ByteView after_hop_by_hop(ByteView options) noexcept {
  if (options.size() < 2 || options[0] != kIcmpv6) return {};
  const std::size_t size = (options[1] + 1U) * 8;
  return size <= options.size() ? options.subspan(size) : ByteView{};
}

}  // namespace

bool may_be_report(const IpPacket& packet) noexcept {
  if (packet.is_ipv4()) return packet.protocol == kIgmp;
  return packet.protocol == kHopByHop ||
         (packet.is_icmpv6() && packet.data[packet.header_size] >= kMld1Report);
}

std::vector<GroupReport> read_reports(const IpPacket& packet) {
  std::vector<GroupReport> reports;
  if (!may_be_report(packet)) return reports;
  const bool ipv4 = packet.is_ipv4();
  const ByteView message =
      packet.protocol == kHopByHop ? after_hop_by_hop(packet.payload()) : packet.payload();
  if (message.size() < kReportHeaderSize) return reports;
  const std::uint8_t type = message[0];
  const ByteView group = message.subspan(ipv4 ? 4 : kReportHeaderSize);
  if (type == (ipv4 ? kIgmp3Report : kMld2Report)) {
    add_records(reports, packet.family, message);
  } else if (type == (ipv4 ? kIgmp2Leave : kMld1Done)) {
    add_report(reports, packet.family, group, false);
  } else if (ipv4 ? type == kIgmp1Report || type == kIgmp2Report : type == kMld1Report) {
    add_report(reports, packet.family, group, true);
  }
  return reports;
}

}  // namespace ibpmd::ipoib
