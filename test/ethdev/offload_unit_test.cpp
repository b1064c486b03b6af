#include <gtest/gtest.h>
#include <rte_errno.h>

#include <deque>
#include <functional>
#include <random>

#include "ethdev/packets.hpp"
#include "ibpmd/base/bytes.hpp"
#include "plain_ipv4.hpp"
#include "rx/offloads.hpp"
#include "tx/offloads.hpp"

namespace ibpmd::test {
namespace {

using driver::OffloadedFrames;

// A chain without a pool. Each segment is its own allocation, so that ASan sees any overrun.
class HeapChain {
 public:
  explicit HeapChain(const Frame& frame, std::size_t segment_size = 60000) {
    std::size_t start = 0;
    do {
      const std::size_t end = std::min(start + segment_size, frame.size());
      add(Frame(frame.begin() + start, frame.begin() + end));
      if (start == 0 && end != frame.size()) add({});
      start = end;
    } while (start < frame.size());
    get()->pkt_len = frame.size();
    get()->nb_segs = mbufs_.size();
  }

  rte_mbuf* get() { return &mbufs_.front(); }
  const std::deque<Frame>& buffers() const { return buffers_; }

 private:
  void add(Frame bytes) {
    rte_mbuf* previous = mbufs_.empty() ? nullptr : &mbufs_.back();
    rte_mbuf& mbuf = mbufs_.emplace_back();
    mbuf.data_len = bytes.size();
    bytes.reserve(driver::kPlainIpv4Readable);
    mbuf.buf_len = bytes.capacity();
    rte_mbuf_refcnt_set(&mbuf, 1);
    mbuf.buf_addr = buffers_.emplace_back(std::move(bytes)).data();
    if (previous != nullptr) previous->next = &mbuf;
  }

  std::deque<Frame> buffers_;
  std::deque<rte_mbuf> mbufs_;
};

std::vector<Frame> written(const rte_mbuf* mbuf) {
  const OffloadedFrames plan{mbuf};
  std::vector<Frame> frames;
  for (unsigned index = 0; plan.valid() && index < plan.count(); ++index) {
    Frame& frame = frames.emplace_back(plan.longest());
    frame.resize(plan.write(index, frame.data()));
  }
  return frames;
}

struct Annotation {
  std::uint32_t type;
  std::uint64_t flags;
  bool operator==(const Annotation&) const = default;
};

Annotation annotated(const Frame& frame, std::size_t segment_size = 60000,
                     std::uint64_t offloads = driver::kRxChecksumOffloads) {
  HeapChain chain{frame, segment_size};
  driver::annotate(driver::choose_simd(), std::array{chain.get()}, offloads);
  return {chain.get()->packet_type, chain.get()->ol_flags};
}

std::vector<Packet> tcp_and_udp_shapes() {
  std::vector<Packet> packets = every_ip_shape(IPPROTO_TCP);
  for (const Packet& packet : every_ip_shape(IPPROTO_UDP)) packets.push_back(packet);
  for (Packet& packet : packets) packet.payload = random_bytes(333, 1);
  return packets;
}

TEST(ChecksumUnit, AgreesWithDpdkAtEveryLengthAndLosesNoCarry) {
  const auto agrees = [](const Frame& bytes) {
    const auto at = [&](driver::Simd simd) {
      return driver::with_simd(simd, [&](auto level) {
        return driver::Checksum{}.add<level>(bytes.data(), bytes.size()).sum();
      });
    };
    const std::uint16_t expected = rte_raw_cksum(bytes.data(), bytes.size());
    return at(driver::Simd::kPortable) == expected && at(driver::choose_simd()) == expected;
  };
  for (unsigned length = 1; length < 200; ++length) {
    EXPECT_TRUE(agrees(random_bytes(length, length))) << length;
  }
  for (const unsigned length : {65535, 65536}) EXPECT_TRUE(agrees(Frame(length, 0xff))) << length;
}

// Mostly plain IPv4, on either side of the length that is summed without a loop.
Packet random_packet(std::mt19937& random) {
  Packet packet{
      .protocol = static_cast<std::uint8_t>(random() % 2 == 0 ? IPPROTO_TCP : IPPROTO_UDP),
      .options = random() % 40 == 0,
      .ip_id = static_cast<std::uint16_t>(random())};
  packet.payload = random_bytes(random() % (random() % 4 == 0 ? 300 : 40), random());
  return packet;
}

void damage_now_and_then(Frame& frame, std::mt19937& random) {
  const unsigned kind = random() % 24;
  if (kind < 2) frame[12 + random() % (frame.size() - 12)] ^= 1 << random() % 8;
  if (kind == 2) frame.resize(14 + random() % (frame.size() - 14));
  if (kind == 3) frame.push_back(0xee);
}

TEST(RxOffloadUnit, ABurstIsJudgedAsItsFramesAreInPieces) {
  std::mt19937 random{11};
  for (unsigned round = 0; round < 3000; ++round) {
    const std::uint64_t offloads = round % 2 == 0 ? driver::kRxChecksumOffloads : random();
    std::deque<HeapChain> chains;
    std::vector<rte_mbuf*> burst;
    std::vector<Annotation> expected;
    for (unsigned left = 1 + random() % 9; left > 0; --left) {
      Frame frame = random_packet(random).frame();
      damage_now_and_then(frame, random);
      burst.push_back(chains.emplace_back(frame).get());
      expected.push_back(annotated(frame, 13, offloads));
    }
    driver::annotate(round % 3 == 0 ? driver::Simd::kPortable : driver::choose_simd(), burst,
                     offloads);
    for (std::size_t index = 0; index < burst.size(); ++index) {
      ASSERT_EQ((Annotation{burst[index]->packet_type, burst[index]->ol_flags}), expected[index])
          << "frame " << index << " of round " << round;
    }
  }
}

TEST(TxOffloadUnit, InPlaceAFrameIsFinishedAsItsCopyWouldBeOrNotTouched) {
  constexpr std::uint64_t kRequests = RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_L4_MASK;
  struct Case {
    Frame given;
    std::uint64_t flags;
    std::vector<Frame> copies;
    bool is_ordinary;
  };
  std::mt19937 random{12};
  for (unsigned round = 0; round < 3000; ++round) {
    std::deque<HeapChain> chains;
    std::vector<rte_mbuf*> burst;
    std::vector<Case> cases;
    for (unsigned left = 1 + random() % 9; left > 0; --left) {
      const Packet packet = random_packet(random);
      Frame frame = packet.unfinished_frame();
      damage_now_and_then(frame, random);
      rte_mbuf* const mbuf = burst.emplace_back(chains.emplace_back(frame).get());
      packet.ask_for_offloads(mbuf);
      const unsigned oddity = random() % 40;
      if (oddity == 0) mbuf->ol_flags &= ~RTE_MBUF_F_TX_IP_CKSUM;
      if (oddity == 1) mbuf->ol_flags &= ~RTE_MBUF_F_TX_L4_MASK;
      if (oddity == 2) mbuf->ol_flags ^= RTE_MBUF_F_TX_TCP_CKSUM ^ RTE_MBUF_F_TX_UDP_CKSUM;
      if (oddity == 3) mbuf->l3_len = 24;
      std::vector<Frame> copies = written(mbuf);
      if (oddity == 4) mbuf->ol_flags &= ~kRequests;
      if (oddity == 5) rte_mbuf_refcnt_set(mbuf, 2);
      if (oddity == 6) mbuf->ol_flags |= RTE_MBUF_F_INDIRECT;
      if (oddity == 7) mbuf->data_off = 1000;
      if (oddity == 8) ++mbuf->pkt_len;
      if (oddity >= 4 && oddity <= 8) copies.clear();
      cases.push_back(
          {frame, mbuf->ol_flags, copies,
           (oddity < 2 || oddity > 8) && !packet.options && frame == packet.unfinished_frame()});
    }
    std::array<std::uint64_t, 12> flags{};
    driver::finish_checksums_in_place(
        round % 3 == 0 ? driver::Simd::kPortable : driver::choose_simd(), burst, flags.data());
    for (std::size_t index = 0; index < burst.size(); ++index) {
      SCOPED_TRACE(testing::Message() << "frame " << index << " of round " << round);
      const Case& each = cases[index];
      const bool finished = burst[index]->ol_flags != each.flags;
      ASSERT_EQ(flags[index], each.flags);
      ASSERT_TRUE(finished || !each.is_ordinary);
      ASSERT_EQ(burst[index]->ol_flags, finished ? each.flags & ~kRequests : each.flags);
      ASSERT_EQ(std::vector<Frame>{chains[index].buffers().front()},
                finished ? each.copies : std::vector<Frame>{each.given});
    }
  }
}

TEST(RxOffloadUnit, RightChecksumsAreGoodHoweverTheFrameIsScatteredOrPadded) {
  for (const Packet& packet : tcp_and_udp_shapes()) {
    Frame frame = packet.frame();
    frame.insert(frame.end(), 5, 0xee);
    for (const std::size_t segment_size : {1, 17, 101, 2048}) {
      const auto [type, flags] = annotated(frame, segment_size);
      EXPECT_EQ(flags,
                RTE_MBUF_F_RX_L4_CKSUM_GOOD | (packet.ipv4() ? RTE_MBUF_F_RX_IP_CKSUM_GOOD : 0));
      const std::uint32_t l3[2][2] = {{RTE_PTYPE_L3_IPV6, RTE_PTYPE_L3_IPV6_EXT},
                                      {RTE_PTYPE_L3_IPV4, RTE_PTYPE_L3_IPV4_EXT}};
      EXPECT_EQ(type, RTE_PTYPE_L2_ETHER | l3[packet.ipv4()][packet.options] |
                          (packet.protocol == IPPROTO_TCP ? RTE_PTYPE_L4_TCP : RTE_PTYPE_L4_UDP));
    }
  }
}

TEST(RxOffloadUnit, DamageIsBadAtItsOwnLayer) {
  Frame frame = Packet{}.frame();
  frame[14 + 8] ^= 1;
  EXPECT_EQ(annotated(frame).flags, RTE_MBUF_F_RX_IP_CKSUM_BAD | RTE_MBUF_F_RX_L4_CKSUM_GOOD);
  for (const Packet& packet : tcp_and_udp_shapes()) {
    frame = packet.frame();
    frame.back() ^= 1;
    EXPECT_EQ(annotated(frame).flags & RTE_MBUF_F_RX_L4_CKSUM_MASK,
              packet.options ? RTE_MBUF_F_RX_L4_CKSUM_UNKNOWN : RTE_MBUF_F_RX_L4_CKSUM_BAD);
  }
}

TEST(RxOffloadUnit, ACutFrameIsNeverGood) {
  for (const Packet& packet : tcp_and_udp_shapes()) {
    for (Frame frame = packet.frame(); !frame.empty();) {
      frame.pop_back();
      EXPECT_NE(annotated(frame).flags & RTE_MBUF_F_RX_L4_CKSUM_MASK, RTE_MBUF_F_RX_L4_CKSUM_GOOD);
    }
  }
}

TEST(RxOffloadUnit, OnlyIpv4MayOmitTheUdpChecksum) {
  for (const Packet& packet : every_ip_shape(IPPROTO_UDP)) {
    Frame frame = packet.frame();
    store<std::uint16_t>(&frame[packet.l4_checksum_offset()], 0);
    EXPECT_EQ(annotated(frame).flags & RTE_MBUF_F_RX_L4_CKSUM_MASK,
              packet.ipv4() ? RTE_MBUF_F_RX_L4_CKSUM_UNKNOWN : RTE_MBUF_F_RX_L4_CKSUM_BAD);
  }
}

TEST(RxOffloadUnit, JudgesOnlyWhatWasAskedAndCanBeJudged) {
  Frame frame = Packet{}.frame();
  EXPECT_EQ(annotated(frame, 2048, RTE_ETH_RX_OFFLOAD_TCP_CKSUM).flags, 0);
  frame[14 + 6] = 0x20;
  EXPECT_EQ(annotated(frame).type & RTE_PTYPE_L4_MASK, RTE_PTYPE_L4_FRAG);
  EXPECT_EQ(annotated(frame).flags & RTE_MBUF_F_RX_L4_CKSUM_MASK, 0);
  frame[13] = 0x06;
  EXPECT_EQ(annotated(frame).type, RTE_PTYPE_L2_ETHER_ARP);
  EXPECT_EQ(annotated(frame).flags, 0);
}

TEST(TxOffloadUnit, FinishesChecksumsKeepsPaddingAndLeavesTheMbufAlone) {
  for (const Packet& packet : tcp_and_udp_shapes()) {
    for (const std::size_t segment_size : {1, 17, 2048}) {
      Frame given = packet.unfinished_frame();
      Frame expected = packet.frame();
      given.push_back(0xee);
      expected.push_back(0xee);
      HeapChain chain{given, segment_size};
      packet.ask_for_offloads(chain.get());
      const std::deque<Frame> before = chain.buffers();
      EXPECT_EQ(written(chain.get()), std::vector<Frame>{expected});
      EXPECT_EQ(chain.buffers(), before);
    }
  }
}

TEST(TxOffloadUnit, FinishesOnlyTheChecksumThatWasAskedFor) {
  const Packet packet;
  HeapChain chain{packet.unfinished_frame()};
  packet.ask_for_offloads(chain.get());
  chain.get()->ol_flags &= ~RTE_MBUF_F_TX_L4_MASK;
  Frame expected = packet.frame();
  expected[packet.l4_checksum_offset()] = packet.unfinished_frame()[packet.l4_checksum_offset()];
  EXPECT_EQ(written(chain.get()), std::vector<Frame>{expected});
}

TEST(TxOffloadUnit, AUdpChecksumOfZeroIsSentAsAllOnes) {
  Packet packet{.payload = {0, 0}};
  const unsigned field = packet.l4_checksum_offset();
  packet.payload = {packet.frame()[field], packet.frame()[field + 1]};
  HeapChain chain{packet.unfinished_frame()};
  packet.ask_for_offloads(chain.get());
  EXPECT_EQ(load<std::uint16_t>(&written(chain.get()).at(0)[field]), 0xffff);
  std::array<std::uint64_t, 4> flags{};
  driver::finish_checksums_in_place(driver::choose_simd(), std::array{chain.get()}, flags.data());
  EXPECT_EQ(load<std::uint16_t>(&chain.buffers().front()[field]), 0xffff);
}

TEST(TxOffloadUnit, SegmentsTcp) {
  for (Packet packet : every_ip_shape(IPPROTO_TCP)) {
    for (const std::size_t size : {0, 1, 1399, 1400, 2798, 65535}) {
      packet.payload = random_bytes(size, 2);
      HeapChain chain{packet.unfinished_frame(), 1001};
      packet.ask_for_offloads(chain.get(), 1399);
      EXPECT_EQ(written(chain.get()), packet.segments(1399)) << size;
    }
  }
}

TEST(TxOffloadUnit, PrepareStopsAtWhatDisagreesWithThePacket) {
  const Packet tcp{.protocol = IPPROTO_TCP};
  const auto error_after = [&](const Packet& packet, const std::function<void(rte_mbuf*)>& spoil) {
    HeapChain good{tcp.frame()};
    HeapChain bad{packet.frame()};
    tcp.ask_for_offloads(good.get(), 10);
    packet.ask_for_offloads(bad.get());
    spoil(bad.get());
    std::array mbufs = {good.get(), bad.get(), good.get()};
    const unsigned passed = driver::tx_prepare(nullptr, mbufs.data(), mbufs.size());
    return passed == 1 ? rte_errno : -static_cast<int>(passed);
  };
  const auto set_byte = [](std::size_t offset, std::uint8_t value) {
    return [=](rte_mbuf* mbuf) { rte_pktmbuf_mtod(mbuf, std::uint8_t*)[offset] = value; };
  };
  const auto add_flags = [](std::uint64_t flags) {
    return [=](rte_mbuf* mbuf) { mbuf->ol_flags |= flags; };
  };
  const Packet ipv6{.from = "fd00::1", .to = "fd00::2", .options = true};
  EXPECT_EQ(error_after(tcp, [](rte_mbuf*) {}), -3);
  EXPECT_EQ(error_after(tcp, [](rte_mbuf* mbuf) { mbuf->l2_len = 18; }), EINVAL);
  EXPECT_EQ(error_after(tcp, [](rte_mbuf* mbuf) { mbuf->l3_len = 24; }), EINVAL);
  EXPECT_EQ(error_after(tcp, [](rte_mbuf* mbuf) { ++mbuf->pkt_len; }), EINVAL);
  EXPECT_EQ(error_after(tcp, [](rte_mbuf* mbuf) { ++mbuf->nb_segs; }), EINVAL);
  EXPECT_EQ(error_after(tcp, add_flags(RTE_MBUF_F_TX_TCP_SEG)), EINVAL) << "no segment size";
  EXPECT_EQ(error_after(tcp, add_flags(RTE_MBUF_F_TX_IPV6)), EINVAL);
  EXPECT_EQ(error_after(tcp, set_byte(14 + 2, 1)), EINVAL) << "longer than the mbuf";
  EXPECT_EQ(error_after(tcp, set_byte(14 + 6, 0x20)), EINVAL) << "a fragment";
  EXPECT_EQ(error_after(tcp, set_byte(14 + 9, IPPROTO_UDP)), EINVAL);
  EXPECT_EQ(error_after(ipv6, add_flags(RTE_MBUF_F_TX_IP_CKSUM)), EINVAL);
  EXPECT_EQ(error_after(ipv6, set_byte(14 + 6, IPPROTO_ROUTING)), EINVAL);
  EXPECT_EQ(error_after(tcp, add_flags(RTE_MBUF_F_TX_VLAN)), ENOTSUP);
  EXPECT_EQ(error_after(tcp, add_flags(RTE_MBUF_F_TX_UDP_SEG)), ENOTSUP);
  EXPECT_EQ(error_after(tcp, add_flags(RTE_MBUF_F_TX_TUNNEL_VXLAN)), ENOTSUP);
}

TEST(TxOffloadUnit, WhateverPassesAsValidComesOutWithGoodChecksums) {
  std::mt19937 random{7};
  const std::vector<Packet> shapes = tcp_and_udp_shapes();
  unsigned accepted = 0;
  for (unsigned round = 0; round < 5000; ++round) {
    const Packet& packet = shapes[random() % shapes.size()];
    Frame frame = packet.frame();
    frame[12 + random() % 70] = random();
    if (random() % 4 == 0) frame.resize(random() % frame.size());
    annotated(frame, 1 + random() % 200);
    HeapChain chain{frame, 1 + random() % 200};
    packet.ask_for_offloads(chain.get(), packet.protocol == IPPROTO_TCP ? random() % 3 * 99 : 0);
    if (random() % 8 == 0) chain.get()->l3_len = random();
    if (random() % 8 == 0) chain.get()->l4_len = random();
    for (const Frame& out : written(chain.get())) {
      ++accepted;
      // A TCP data offset beyond the packet is not the checksum's concern, but is BAD on receipt.
      if (packet.protocol == IPPROTO_TCP && out[14 + packet.l3_length() + 12] != 0x60) continue;
      ASSERT_EQ(annotated(out).flags & RTE_MBUF_F_RX_L4_CKSUM_MASK, RTE_MBUF_F_RX_L4_CKSUM_GOOD)
          << round;
    }
  }
  EXPECT_GT(accepted, 1000);
}

}  // namespace
}  // namespace ibpmd::test
