#include "ibpmd/sim/fabric/wire.hpp"

#include <endian.h>

namespace ibpmd::sim::wire {
namespace {

constexpr size_t kLrhSize = 8, kTransportSize = 20, kIcrcSize = 4;
constexpr Field kVl{0, 4}, kSl{8, 4}, kNextHeader{14, 2}, kDlid{16, 16}, kWords{37, 11},
    kSlid{48, 16};
constexpr Field kTrafficClass{4, 8}, kFlowLabel{12, 20}, kHopLimit{56, 8};
// The base transport header, and the datagram header after it.
constexpr Field kOpcode{0, 8}, kSolicited{8, 1}, kMigrated{9, 1}, kPadding{10, 2}, kPKey{16, 16},
    kReserved{32, 8}, kDestinationQp{40, 24}, kPsn{72, 24}, kQKey{96, 32}, kSourceQp{136, 24},
    kImmediate{160, 32};
constexpr unsigned kLocal = 2, kGlobal = 3, kManagementVl = 15;
constexpr unsigned kUdSend = 0x64, kUdSendWithImmediate = 0x65;

// Both CRCs start from all ones, take the low bit first, and are sent inverted.
template <class Word, Word kReflectedPolynomial>
Word crc(ByteView bytes) {
  static constexpr auto kTable = [] {
    std::array<Word, 256> table{};
    for (unsigned byte = 0; byte < table.size(); ++byte) {
      Word value = byte;
      for (int bit = 0; bit < 8; ++bit) value = value >> 1 ^ (value & 1 ? kReflectedPolynomial : 0);
      table[byte] = value;
    }
    return table;
  }();
  Word value = ~Word{0};
  for (const uint8_t byte : bytes) value = value >> 8 ^ kTable[(value ^ byte) & 0xff];
  return ~value;
}

// The fields that may change on the way count as all ones.
uint32_t invariant_crc(Bytes packet, bool has_grh) {
  const ByteSpan rest = ByteSpan(packet).subspan(kLrhSize);
  if (has_grh) {
    std::fill_n(packet.begin(), kLrhSize, 0xff);
    for (const Field field : {kTrafficClass, kFlowLabel, kHopLimit}) put(rest, field, field.max());
  }
  put(packet, kVl, kVl.max());
  put(rest.subspan(has_grh ? kGrhSize : 0), kReserved, kReserved.max());
  return crc<uint32_t, 0xedb88320>(packet);
}

}  // namespace

Bytes encode(const Header& header, ByteView payload) {
  Bytes bytes(header.words(payload.size()) * 4 - kIcrcSize);
  put(bytes, kVl, header.destination_qp == mad::kSmiQp ? kManagementVl : 0);
  put(bytes, kSl, header.sl);
  put(bytes, kNextHeader, header.has_grh ? kGlobal : kLocal);
  put(bytes, kDlid, header.dlid);
  put(bytes, kWords, header.words(payload.size()));
  put(bytes, kSlid, header.slid);
  if (header.has_grh) header.write_grh(&bytes[kLrhSize], payload.size());

  const ByteSpan transport = ByteSpan(bytes).subspan(kLrhSize + (header.has_grh ? kGrhSize : 0));
  put(transport, kOpcode, header.has_immediate ? kUdSendWithImmediate : kUdSend);
  put(transport, kSolicited, header.solicited);
  put(transport, kMigrated, header.source_qp > mad::kGsiQp);  // As real adapters do.
  put(transport, kPadding, -payload.size() % 4);
  put(transport, kPKey, header.pkey);
  put(transport, kDestinationQp, header.destination_qp);
  put(transport, kPsn, header.psn);
  put(transport, kQKey, header.qkey);
  put(transport, kSourceQp, header.source_qp);
  if (header.has_immediate) put(transport, kImmediate, header.immediate);
  std::ranges::copy(payload, transport.last(round_up(payload.size(), 4)).begin());
  append(bytes, bytes_of(htole32(invariant_crc(bytes, header.has_grh))));
  return bytes;
}

std::optional<Packet> decode(ByteView bytes) {
  if (bytes.size() < kLrhSize || get(bytes, kWords) * 4 != bytes.size() ||
      get(bytes, kNextHeader) < kLocal)
    return std::nullopt;
  Header header{.slid = get<Lid>(bytes, kSlid),
                .dlid = get<Lid>(bytes, kDlid),
                .sl = get<uint8_t>(bytes, kSl),
                .has_grh = get(bytes, kNextHeader) == kGlobal};
  if (bytes.size() < header.words(0) * 4) return std::nullopt;
  ByteView rest = bytes.subspan(kLrhSize);
  if (header.has_grh) {
    header.grh = {get<uint32_t>(rest, kFlowLabel), get<uint8_t>(rest, kTrafficClass),
                  get<uint8_t>(rest, kHopLimit), load<Gid>(&rest[8]), load<Gid>(&rest[24])};
    rest = rest.subspan(kGrhSize);
  }
  header.has_immediate = get(rest, kOpcode) == kUdSendWithImmediate;
  const size_t overhead = header.transport_size(0) + get(rest, kPadding);
  if ((!header.has_immediate && get(rest, kOpcode) != kUdSend) || rest.size() < overhead ||
      rest.size() - overhead > kMaxPayload)
    return std::nullopt;
  header.solicited = get(rest, kSolicited);
  header.pkey = get<PKey>(rest, kPKey);
  header.destination_qp = get<Qpn>(rest, kDestinationQp);
  header.psn = get<uint32_t>(rest, kPsn);
  header.qkey = get<QKey>(rest, kQKey);
  header.source_qp = get<Qpn>(rest, kSourceQp);
  if (header.has_immediate) header.immediate = get<uint32_t>(rest, kImmediate);
  const size_t start = kTransportSize + (header.has_immediate ? 4 : 0);
  return Packet{header, to_bytes(rest.subspan(start, rest.size() - overhead))};
}

Bytes capture_header() {
  constexpr uint32_t kLinkTypeErf = 197;
  const struct {
    uint32_t magic = 0xa1b2c3d4;
    uint16_t major = 2, minor = 4;
    uint32_t zone = 0, accuracy = 0, snap_length = 65535, link_type = kLinkTypeErf;
  } header;
  return to_bytes(bytes_of(header));
}

Bytes capture_record(ByteView encoded, std::chrono::system_clock::time_point when) {
  constexpr uint8_t kErfInfiniBand = 21, kErfVaryingLength = 4;
  constexpr uint64_t kMillion = 1'000'000;
  const uint64_t microseconds = when.time_since_epoch() / std::chrono::microseconds(1);
  const auto seconds = static_cast<uint32_t>(microseconds / kMillion);
  const auto fraction = static_cast<uint32_t>(microseconds % kMillion);
  const auto wire_size = static_cast<uint16_t>(encoded.size() + 2);
  const auto size = static_cast<uint16_t>(16 + wire_size);
  const struct {
    std::array<uint32_t, 4> pcap;
    uint64_t time;
    uint8_t type, flags;
    uint16_t record_size, lost, wire_size;
  } header{{seconds, fraction, size, size},
           htole64(uint64_t{seconds} << 32 | (uint64_t{fraction} << 32) / kMillion),
           kErfInfiniBand,
           kErfVaryingLength,
           big_endian(size),
           0,
           big_endian(wire_size)};
  Bytes record = to_bytes(bytes_of(header));
  append(record, encoded);
  const uint16_t variant_crc = crc<uint16_t, 0xd008>(encoded);
  append(record, bytes_of(htole16(variant_crc)));
  return record;
}

}  // namespace ibpmd::sim::wire
