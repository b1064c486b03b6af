#include "bench/traffic.hpp"

#include <fmt/core.h>
#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_udp.h>

#include <algorithm>
#include <stdexcept>

#include "support/frames.hpp"

namespace ibpmd::bench {

Traffic::Traffic(const Workload& workload)
    : workload_{workload},
      size_{workload.frame_size - RTE_ETHER_HDR_LEN},
      udp_at_{workload.ipv6 ? sizeof(rte_ipv6_hdr) : sizeof(rte_ipv4_hdr)},
      back_(workload.round) {
  const test::Flow flow =
      workload.ipv6 ? test::Flow{kPeerIpv6, kSubjectIpv6} : test::Flow{"10.0.0.2", "10.0.0.1"};
  for (const test::Frame& frame : test::udp_frames(flow, workload.round, workload.frame_size)) {
    packets_.insert(packets_.end(), frame.begin() + RTE_ETHER_HDR_LEN, frame.end());
  }
}

void Traffic::next_round() {
  first_number_ += workload_.round;
  for (unsigned index = 0; index < workload_.round; ++index) {
    std::uint8_t* const packet = &packets_[index * size_];
    std::uint8_t* const udp = packet + udp_at_;
    const std::uint32_t number = first_number_ + index;
    store(udp + sizeof(rte_udp_hdr), number);
    store_be<std::uint16_t>(udp + offsetof(rte_udp_hdr, src_port), 1024 + number % kFlows);
    store<std::uint16_t>(udp + offsetof(rte_udp_hdr, dgram_cksum),
                         0);  // came_back() compares every byte.
    if (workload_.ipv6) continue;
    auto ip = load<rte_ipv4_hdr>(packet);
    ip.src_addr = big_endian(kSubjectIp + 1 + number % workload_.neighbours);
    ip.hdr_checksum = 0;
    ip.hdr_checksum = rte_ipv4_cksum(&ip);
    store(packet, ip);
    if (workload_.checksums)
      store(udp + offsetof(rte_udp_hdr, dgram_cksum), rte_ipv4_udptcp_cksum(&ip, udp));
  }
  back_.assign(workload_.round, false);
  missing_ = workload_.round;
}

ByteView Traffic::packet(unsigned index) const {
  return ByteView{packets_}.subspan(index * size_, size_);
}

void Traffic::came_back(ByteView returned) {
  if (returned.size() != size_) {
    throw std::runtime_error{fmt::format("sent {} bytes, got {}", size_, returned.size())};
  }
  const std::uint32_t index =
      load<std::uint32_t>(&returned[udp_at_ + sizeof(rte_udp_hdr)]) - first_number_;
  if (index >= workload_.round || back_[index] || !std::ranges::equal(returned, packet(index))) {
    throw std::runtime_error{"a packet came back damaged, or twice"};
  }
  back_[index] = true;
  --missing_;
}

}  // namespace ibpmd::bench
