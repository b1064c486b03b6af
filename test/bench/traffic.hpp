// The packets of a round: numbered UDP, and the check that each came back as it left.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/subject.hpp"
#include "ibpmd/base/bytes.hpp"

namespace ibpmd::bench {

inline constexpr std::uint32_t kSubjectIp = 0x0a000001;  // Its neighbours follow it.
inline constexpr const char* kSubjectAddress = "10.0.0.1/16";
inline constexpr const char* kSubjectIpv6 = "fd00::1";
inline constexpr const char* kPeerIpv6 = "fd00::2";
inline constexpr unsigned kFlows = 1000;

class Traffic {
 public:
  explicit Traffic(const Workload& workload);

  // Gives every packet a new number, source address and port.
  void next_round();
  [[nodiscard]] ByteView packet(unsigned index) const;
  // Throws if it is no packet of this round, differs from it, or has been here before.
  void came_back(ByteView returned);
  [[nodiscard]] unsigned missing() const { return missing_; }

 private:
  Workload workload_;
  std::size_t size_;
  std::size_t udp_at_;
  Bytes packets_;
  std::vector<bool> back_;
  std::uint32_t first_number_ = 0;
  unsigned missing_ = 0;
};

}  // namespace ibpmd::bench
