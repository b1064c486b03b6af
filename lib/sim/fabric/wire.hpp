// Packets as they are on a cable, and in a capture file.
#pragma once

#include <chrono>

#include "ibpmd/sim/fabric/model.hpp"

namespace ibpmd::sim::wire {

// From the local route header to the invariant CRC.
Bytes encode(const Header& header, ByteView payload);
// Empty for anything but a whole unreliable datagram. The CRC is not checked.
std::optional<Packet> decode(ByteView bytes);

// A pcap file of ERF InfiniBand records, which hold the variant CRC too.
Bytes capture_header();
Bytes capture_record(ByteView encoded, std::chrono::system_clock::time_point when);

}  // namespace ibpmd::sim::wire
