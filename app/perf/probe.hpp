// What ibpmd-perf puts in a UDP datagram. Numbers are big-endian.
#pragma once

#include <netinet/in.h>

#include <optional>

#include "common/packet.hpp"

namespace ibpmd::perf {

inline constexpr std::uint16_t kUdpPort = 18515;
// A flow's source port is this plus its number.
inline constexpr std::uint16_t kFirstSourcePort = 49152;
inline constexpr unsigned kMostFlows = 16384;

struct Probe {
  enum class Kind : std::uint8_t {
    kData,
    kHello,    // Before a run. It also has the neighbour resolved.
    kQuery,    // After a run, until the counts stand still.
    kReport,   // The answer to either; a PeerReport follows.
    kGoodbye,  // `sequence` is the number of packets that were sent.
  };

  // It fills a 64-byte IPv4 frame exactly.
  static constexpr std::size_t kSize = 22;
  static constexpr std::size_t kKindAt = 1, kRunAt = 2, kNumberAt = 6, kStampAt = 14;
  static constexpr unsigned kSequenceBits = 48;
  static constexpr std::uint8_t kFormat = 0xb1;

  Kind kind = Kind::kData;
  std::uint32_t run = 0;
  std::uint16_t flow = 0;
  std::uint64_t sequence = 0;
  std::uint64_t stamp = 0;  // When the packet was due, in the sender's cycles.

  void write(std::uint8_t* to) const {
    to[0] = kFormat;
    to[kKindAt] = static_cast<std::uint8_t>(kind);
    store_be<std::uint32_t>(to + kRunAt, run);
    store_be<std::uint64_t>(to + kNumberAt, std::uint64_t{flow} << kSequenceBits | sequence);
    store_be<std::uint64_t>(to + kStampAt, stamp);
  }

  // Nothing for other traffic. The checksums are the caller's to check.
  [[nodiscard]] static std::optional<Probe> read(const app::IpFrame& frame) {
    const ByteView udp = frame.message();
    if (frame.protocol() != IPPROTO_UDP || udp.size() < app::kUdpHeaderSize + kSize) return {};
    const std::uint8_t* const from = &udp[app::kUdpHeaderSize];
    const bool on_our_port =
        load_be<std::uint16_t>(&udp[0]) == kUdpPort || load_be<std::uint16_t>(&udp[2]) == kUdpPort;
    if (!on_our_port || from[0] != kFormat) return {};
    const auto number = load_be<std::uint64_t>(from + kNumberAt);
    return Probe{Kind{from[kKindAt]}, load_be<std::uint32_t>(from + kRunAt),
                 static_cast<std::uint16_t>((number >> kSequenceBits) % kMostFlows),
                 number & ((std::uint64_t{1} << kSequenceBits) - 1),
                 load_be<std::uint64_t>(from + kStampAt)};
  }
};

[[nodiscard]] constexpr std::size_t smallest_frame(std::uint8_t ip_version) {
  return app::transport_offset(ip_version) + app::kUdpHeaderSize + Probe::kSize;
}

// What a receiver has seen of one run.
struct PeerReport {
  std::uint64_t reflects = 0;
  std::uint64_t largest_frame = 0;
  std::uint64_t received = 0;
  std::uint64_t reordered = 0;
  std::uint64_t duplicated = 0;
  std::uint64_t corrupt = 0;

  [[nodiscard]] Bytes encode(std::uint32_t run) const {
    Bytes payload(Probe::kSize + sizeof *this);
    Probe{.kind = Probe::Kind::kReport, .run = run}.write(payload.data());
    std::uint8_t* to = &payload[Probe::kSize];
    for (const auto field : {reflects, largest_frame, received, reordered, duplicated, corrupt}) {
      store_be<std::uint64_t>(to, field);
      to += sizeof field;
    }
    return payload;
  }

  [[nodiscard]] static std::optional<PeerReport> read(const app::IpFrame& frame) {
    const ByteView fields = frame.message().subspan(app::kUdpHeaderSize + Probe::kSize);
    if (fields.size() < sizeof(PeerReport)) return std::nullopt;
    const auto at = [&](std::size_t index) { return load_be<std::uint64_t>(&fields[8 * index]); };
    return PeerReport{at(0), at(1), at(2), at(3), at(4), at(5)};
  }
};

}  // namespace ibpmd::perf
