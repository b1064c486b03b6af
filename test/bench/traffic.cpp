#include "bench/traffic.hpp"

#include <fmt/core.h>
#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_udp.h>

#include <algorithm>
#include <stdexcept>

#include "support/frames.hpp"

namespace ibpmd::bench {
namespace {

struct Headers {
  rte_ipv4_hdr ip;
  rte_udp_hdr udp;
  std::uint32_t number;
};

constexpr unsigned kFlows = 1000;

}  // namespace

Traffic::Traffic(const Workload& workload)
    : workload_{workload}, size_{workload.frame_size - RTE_ETHER_HDR_LEN}, back_(workload.round) {
  for (const test::Frame& frame : test::udp_frames({.from = "10.0.0.2", .to = "10.0.0.1"},
                                                   workload.round, workload.frame_size)) {
    packets_.insert(packets_.end(), frame.begin() + RTE_ETHER_HDR_LEN, frame.end());
  }
}

void Traffic::next_round() {
  first_number_ += workload_.round;
  for (unsigned index = 0; index < workload_.round; ++index) {
    std::uint8_t* at = &packets_[index * size_];
    auto headers = load<Headers>(at);
    headers.number = first_number_ + index;
    headers.ip.src_addr = big_endian(kSubjectIp + 1 + headers.number % workload_.neighbours);
    headers.ip.hdr_checksum = 0;
    headers.ip.hdr_checksum = rte_ipv4_cksum(&headers.ip);
    headers.udp.src_port = big_endian<std::uint16_t>(1024 + headers.number % kFlows);
    headers.udp.dgram_cksum = 0;  // None: came_back() compares every byte.
    store(at, headers);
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
  const std::uint32_t index = load<Headers>(returned.data()).number - first_number_;
  if (index >= workload_.round || back_[index] || !std::ranges::equal(returned, packet(index))) {
    throw std::runtime_error{"a packet came back damaged, or twice"};
  }
  back_[index] = true;
  --missing_;
}

}  // namespace ibpmd::bench
