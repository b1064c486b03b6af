// How many frames a link can carry, after what its own layers add to each.
#pragma once

#include <algorithm>
#include <cstddef>

namespace ibpmd::app {

struct LineRate {
  double bits_per_second = 0;  // After line coding. 0 if the port does not say.
  bool infiniband = false;

  // `frame` is as DPDK shows it: with an Ethernet header, and without FCS.
  [[nodiscard]] constexpr std::size_t wire_bytes(std::size_t frame, bool with_grh = false) const {
    if (!infiniband) {
      constexpr std::size_t kShortestFrame = 60, kFcs = 4, kPreambleAndGap = 20;
      return std::max(frame, kShortestFrame) + kFcs + kPreambleAndGap;
    }
    constexpr std::size_t kEthernet = 14, kIpoib = 4, kLrh = 8, kGrh = 40, kBth = 12, kDeth = 8,
                          kIcrc = 4, kVcrc = 2;
    const std::size_t padded_payload = (frame - kEthernet + kIpoib + 3) / 4 * 4;
    return kLrh + (with_grh ? kGrh : 0) + kBth + kDeth + padded_payload + kIcrc + kVcrc;
  }
};

}  // namespace ibpmd::app
