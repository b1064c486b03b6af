// What the user chose for one interface.
#pragma once

#include <cstdint>
#include <vector>

#include "ibpmd/ib/types.hpp"
#include "ibpmd/ipoib/wire/address.hpp"

namespace ibpmd::ipoib {

struct Config {
  static constexpr std::size_t kMaxAddresses = 1024;
  static constexpr std::size_t kMaxGroups = 4096;

  Guid port_guid{};
  PKey pkey = kDefaultPKey;  // Only the partition matters here, not the membership bit.
  std::uint8_t id = 0;
  std::vector<IpPrefix> addresses{};  // To answer for.
  std::vector<IpAddress> gateways{};
  std::vector<IpAddress> groups{};
};

}  // namespace ibpmd::ipoib
