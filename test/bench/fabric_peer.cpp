#include "bench/fabric_peer.hpp"

#include <fmt/core.h>
#include <rte_arp.h>
#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_thash.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "ibpmd/ipoib/wire/nd.hpp"
#include "ibpmd/sim/control.h"
#include "support/wait.hpp"

namespace ibpmd::bench {
namespace {

// The peer steps the device and empties its queue after each burst, so this few is enough, and
// leaves the cache to the subject. Only a whole round coming back at once needs more.
constexpr unsigned kSendBuffers = 2 * kBurst;
constexpr std::size_t kIpoibHeader = 4;
constexpr std::uint8_t kExperimentalProtocol = 253;

// RFC 4391: hardware type 32, with addresses of 20 bytes.
constexpr std::size_t kArpSize = 56;
constexpr std::size_t kArpOperation = 6;
constexpr std::size_t kArpSenderQpn = 8;
constexpr std::size_t kArpSenderGid = 12;
constexpr std::size_t kArpSenderIp = 28;
constexpr std::size_t kArpTargetHardware = 32;
constexpr std::size_t kArpTargetIp = 52;

unsigned peer_depth(const Workload& workload) { return 2 * workload.round; }

}  // namespace

PausedDevices::PausedDevices() { ibpmd_sim_pause(); }
PausedDevices::~PausedDevices() { ibpmd_sim_resume(); }

FabricPeer::FabricPeer(const Workload& workload)
    : workload_{workload},
      traffic_{workload},
      endpoint_{{.device = kPeerDevice,
                 .depth = peer_depth(workload),
                 .buffers = peer_depth(workload) + kSendBuffers}},
      pins_(workload.neighbours) {
  if (workload.remote) device_core_.emplace();
  for (unsigned index = 1; index < peer_depth(workload); ++index) post_receive(index);
}

void FabricPeer::post_receive(unsigned index) {
  ibv_sge piece{reinterpret_cast<std::uintptr_t>(endpoint_.buffer(index)), kReceiveSize,
                endpoint_.mr->lkey};
  ibv_recv_wr request{index, nullptr, &piece, 1};
  ibv_recv_wr* refused = nullptr;
  require_verb(ibv_post_recv(endpoint_.qp.get(), &request, &refused), "the peer's receive");
}

void FabricPeer::step() {
  device_core_ ? device_core_->run([] { ibpmd_sim_step(); }) : (void)ibpmd_sim_step();
}

std::uint32_t FabricPeer::qpn_for(ByteView packet) const {
  if (workload_.ipv6) return 0;
  std::array<std::uint32_t, 3> tuple{};
  for (std::size_t word = 0; word < tuple.size(); ++word) {
    tuple[word] = load_be<std::uint32_t>(&packet[offsetof(rte_ipv4_hdr, src_addr) + 4 * word]);
  }
  if (!workload_.steers) return pins_[tuple[0] - (kSubjectIp + 1)];
  const ipoib::Steering& steering = steering_.value();
  const std::uint32_t hash = rte_softrss(tuple.data(), tuple.size(), steering.key.data());
  return raw(
      steering
          .qpns[steering.pattern[hash % ipoib::Steering::kTableSize % steering.pattern.size()]]);
}

void FabricPeer::send(std::uint16_t ether_type, ByteView payload, std::uint32_t qpn) {
  std::uint8_t* datagram = endpoint_.buffer(peer_depth(workload_) + sent_ % kSendBuffers);
  store_be<std::uint32_t>(datagram, std::uint32_t{ether_type} << 16);
  std::ranges::copy(payload, datagram + kIpoibHeader);
  ibv_sge piece{reinterpret_cast<std::uintptr_t>(datagram),
                static_cast<std::uint32_t>(kIpoibHeader + payload.size()), endpoint_.mr->lkey};
  const bool ends_burst = ++sent_ % kBurst == 0;
  ibv_send_wr request{};
  request.opcode = IBV_WR_SEND;
  request.sg_list = &piece;
  request.num_sge = 1;
  request.send_flags = ends_burst ? IBV_SEND_SIGNALED : 0;
  request.wr.ud = {endpoint_.peer.get(), qpn != 0 ? qpn : endpoint_.peer_qpn, kQkey};
  ibv_send_wr* refused = nullptr;
  require_verb(ibv_post_send(endpoint_.qp.get(), &request, &refused), "the peer's send");
  if (!ends_burst) return;

  ibv_wc completion{};
  const auto completed = [&] {
    step();
    return ibv_poll_cq(endpoint_.send_cq.get(), 1, &completion) == 1;
  };
  if (!test::eventually(completed) || completion.status != IBV_WC_SUCCESS) {
    throw std::runtime_error{"the peer's sends do not complete"};
  }
}

void FabricPeer::send_arp(std::uint16_t operation, std::uint32_t from_ip, ByteView to_hardware) {
  std::array<std::uint8_t, kArpSize> arp = {0, 32, 0x08, 0x00, 20, 4};
  store_be<std::uint16_t>(&arp[kArpOperation], operation);
  store_be<std::uint32_t>(&arp[kArpSenderQpn], address().qpn);
  store(&arp[kArpSenderGid], endpoint_.gid);
  store_be<std::uint32_t>(&arp[kArpSenderIp], from_ip);
  std::ranges::copy(to_hardware, &arp[kArpTargetHardware]);
  store_be<std::uint32_t>(&arp[kArpTargetIp], kSubjectIp);
  send(RTE_ETHER_TYPE_ARP, arp);
}

void FabricPeer::send_greeting(std::uint32_t from_ip) {
  rte_ipv4_hdr header{};
  header.version_ihl = RTE_IPV4_VHL_DEF;
  header.total_length = big_endian<std::uint16_t>(sizeof header);
  header.time_to_live = 1;
  header.next_proto_id = kExperimentalProtocol;
  header.src_addr = big_endian(from_ip);
  header.dst_addr = big_endian(kSubjectIp);
  header.hdr_checksum = rte_ipv4_cksum(&header);
  send(RTE_ETHER_TYPE_IPV4, {reinterpret_cast<const std::uint8_t*>(&header), sizeof header});
}

void FabricPeer::send_nd(bool solicitation) {
  const ipoib::IpAddress own = ipoib::parse_ip(kPeerIpv6).value();
  const ipoib::IpAddress subject = ipoib::parse_ip(kSubjectIpv6).value();
  const ipoib::LinkAddress link_address{Qpn{address().qpn}, ibpmd::load<Gid>(&endpoint_.gid)};
  send(RTE_ETHER_TYPE_IPV6,
       solicitation
           ? make_nd(ipoib::NdType::solicitation, 0, own, subject, subject, link_address)
           : make_nd(ipoib::NdType::advertisement, ipoib::kNdSolicited | ipoib::kNdOverride, own,
                     subject, own, link_address));
}

void FabricPeer::on_ipv6(ByteView packet) {
  if (packet[offsetof(rte_ipv6_hdr, proto)] != IPPROTO_ICMPV6) return traffic_.came_back(packet);
  if (packet[sizeof(rte_ipv6_hdr)] == raw(ipoib::NdType::solicitation)) return send_nd(false);
  answered_.front() = true;
}

void FabricPeer::on_ipv4(ByteView packet) {
  if (collector_) return collector_(packet);
  if (packet.size() != sizeof(rte_ipv4_hdr)) return traffic_.came_back(packet);
  answered_.at(big_endian(ibpmd::load<rte_ipv4_hdr>(packet.data()).src_addr) - (kSubjectIp + 1)) =
      true;
}

void FabricPeer::on_arp(ByteView arp) {
  if (arp.size() < kArpSize) throw std::runtime_error{"a short ARP packet"};
  const auto target = load_be<std::uint32_t>(&arp[kArpTargetIp]);
  const std::uint32_t neighbour = target - (kSubjectIp + 1);
  if (neighbour >= workload_.neighbours) return;
  pins_[neighbour] = load_be<std::uint32_t>(&arp[kArpSenderQpn]) & 0xffffff;
  steering_ = ipoib::Steering::parse(arp.subspan(kArpSize));
  if (load_be<std::uint16_t>(&arp[kArpOperation]) == RTE_ARP_OP_REQUEST) {
    send_arp(RTE_ARP_OP_REPLY, target, arp.subspan(kArpSenderQpn, kArpSenderIp - kArpSenderQpn));
  } else {
    answered_[neighbour] = true;
  }
}

void FabricPeer::collect(const std::function<void(ByteView)>& take) {
  collector_ = take;
  exchange();
  collector_ = nullptr;
}

void FabricPeer::exchange() {
  step();
  std::array<ibv_wc, kBurst> completions{};
  while (const int count = ibv_poll_cq(endpoint_.receive_cq.get(), kBurst, completions.data())) {
    if (count < 0) throw std::runtime_error{"the peer cannot poll"};
    for (const ibv_wc& completion : std::span{completions}.first(count)) {
      if (completion.status != IBV_WC_SUCCESS || completion.byte_len < kGrhSize + kIpoibHeader) {
        throw std::runtime_error{"the peer received no IPoIB datagram"};
      }
      const ByteView datagram{endpoint_.buffer(completion.wr_id) + kGrhSize,
                              completion.byte_len - kGrhSize};
      const auto header = load_be<std::uint32_t>(datagram.data());
      if (header == RTE_ETHER_TYPE_IPV4 << 16) {
        on_ipv4(datagram.subspan(kIpoibHeader));
      } else if (header == std::uint32_t{RTE_ETHER_TYPE_IPV6} << 16) {
        on_ipv6(datagram.subspan(kIpoibHeader));
      } else if (header == RTE_ETHER_TYPE_ARP << 16) {
        on_arp(datagram.subspan(kIpoibHeader));
      } else {
        throw std::runtime_error{fmt::format("a datagram with the header {:08x}", header)};
      }
      post_receive(completion.wr_id);
    }
  }
}

void FabricPeer::introduce_neighbours(const Work& run_subject) {
  ask_from_each([this](std::uint32_t ip) { send_arp(RTE_ARP_OP_REQUEST, ip); }, run_subject);
  if (workload_.ipv6) ask_from_each([this](std::uint32_t) { send_nd(true); }, run_subject);
}

void FabricPeer::greet(const Work& run_subject) {
  ask_from_each([this](std::uint32_t ip) { send_greeting(ip); }, run_subject);
}

void FabricPeer::ask_from_each(const std::function<void(std::uint32_t)>& ask,
                               const Work& run_subject) {
  constexpr unsigned kAtOnce = 64;
  answered_.assign(workload_.neighbours, false);
  for (unsigned first = 0; first < workload_.neighbours; first += kAtOnce) {
    const unsigned end = std::min(first + kAtOnce, workload_.neighbours);
    const auto all_answered = [&] {
      exchange();
      run_subject();
      exchange();
      return std::all_of(answered_.begin() + first, answered_.begin() + end, std::identity{});
    };
    const auto ask_the_rest = [&] {
      for (unsigned neighbour = first; neighbour < end; ++neighbour) {
        if (!answered_[neighbour]) ask(kSubjectIp + 1 + neighbour);
      }
      return test::eventually(all_answered, std::chrono::milliseconds{100});
    };
    if (!test::eventually(ask_the_rest)) {
      throw std::runtime_error{fmt::format("no answer after {} neighbours", first)};
    }
  }
}

void FabricPeer::load(const Work& between_bursts) {
  traffic_.next_round();
  for (unsigned index = 0; index < workload_.round; ++index) {
    if (index % kBurst == 0) between_bursts();
    const ByteView packet = traffic_.packet(index);
    send(workload_.ipv6 ? RTE_ETHER_TYPE_IPV6 : RTE_ETHER_TYPE_IPV4, packet, qpn_for(packet));
  }
  step();
}

bool FabricPeer::check(const Work& run_subject) {
  exchange();
  if (traffic_.missing() == 0) return true;
  const bool complete = test::eventually([&] {
    run_subject();
    exchange();
    return traffic_.missing() == 0;
  });
  if (!complete) throw std::runtime_error{fmt::format("{} packets were lost", traffic_.missing())};
  return false;
}

}  // namespace ibpmd::bench
