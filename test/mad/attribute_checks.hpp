// What must hold for every attribute, whatever the bytes. For the tests and the fuzzer.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "ibpmd/mad/sa.hpp"

namespace ibpmd::mad::test {

template <class Attribute>
void check_attribute(ByteView bytes) {
  const auto attribute = decode<Attribute>(bytes);
  const std::size_t size = encode(Attribute{}).size();
  if (attribute.has_value() != (bytes.size() >= size)) throw std::logic_error{"length check"};
  if (!attribute) return;
  const Bytes again = encode(*attribute);
  if (encode(decode<Attribute>(again).value()) != again) throw std::logic_error{"round trip"};
  for (const Field& each : describe(*attribute)) {
    if (!std::ranges::all_of(each.text, [](char c) { return c >= ' ' && c <= '~'; })) {
      throw std::logic_error{"unprintable text"};
    }
  }
  const Response response{{}, 0, bytes[0], {bytes.begin(), bytes.end()}};
  const auto table = sa::read_table<Attribute>(response);
  if (table && table->size() * response.record_size != bytes.size()) {
    throw std::logic_error{"short table"};
  }
}

template <class... Attributes>
void check_each_attribute(ByteView bytes) {
  (check_attribute<Attributes>(bytes), ...);
}

inline void check_all_attributes(ByteView bytes) {
  check_each_attribute<NodeDescription, NodeInfo, SwitchInfo, PortInfo, PKeyTable,
                       LinearForwardingTable, SmInfo, ClassPortInfo, Notice, InformInfo, NodeRecord,
                       PortInfoRecord, LinkRecord, ServiceRecord, PKeyTableRecord, PathRecord,
                       McMemberRecord, PortCounters, PortCountersExtended>(bytes);
  const Response response{{}, 0, 0, {bytes.begin(), bytes.end()}};
  const auto path = sa::path({}, {}, kDefaultPKey).read(response);
  if (path && !(is_unicast(path->dlid) && bytes_in(path->mtu) != 0)) {
    throw std::logic_error{"unusable path"};
  }
  const auto group = sa::join({}, {}, kDefaultPKey).read(response);
  if (group && !is_multicast(group->mlid)) throw std::logic_error{"unusable group"};
}

}  // namespace ibpmd::mad::test
