// What a host with several receive QPs adds to its ARP and ND, so that senders can pick the QP of
// the queue that will take each flow. docs/steering.md specifies the format.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ibpmd/base/bytes.hpp"
#include "ibpmd/ib/types.hpp"

namespace ibpmd::ipoib {

struct Steering {
  static constexpr std::size_t kMostQps = 64;
  static constexpr std::size_t kKeySize = 40;
  static constexpr std::size_t kTableSize = 512;
  static constexpr std::uint16_t kKnownHashTypes = 0x3f3f;
  using Table = std::array<std::uint8_t, kTableSize>;

  std::vector<Qpn> qpns;  // The first is the one that broadcasts name.
  std::array<std::uint8_t, kKeySize> key{};
  std::uint16_t hash_types = 0;
  Bytes pattern;  // Indices into `qpns`. Repeated, they fill the table.

  // Nothing for other bytes, another version, or anything that could send a packet to no QP. Bytes
  // after its end are ignored.
  [[nodiscard]] static std::optional<Steering> parse(ByteView bytes);
  // Whether the bytes are meant as one, of any version.
  [[nodiscard]] static bool is_at(ByteView bytes) noexcept;
  [[nodiscard]] Bytes to_bytes() const;

  void set_table(const Table& table);
  [[nodiscard]] Table table() const noexcept;

  bool operator==(const Steering&) const = default;
};

}  // namespace ibpmd::ipoib
