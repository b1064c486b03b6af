// What a host with several receive QPs says, and what it makes of what others say.
#include <random>

#include "fixture.hpp"

namespace ibpmd::ipoib::test {
namespace {

Steering steering_for(const Node& node, unsigned qps) {
  Steering steering;
  steering.hash_types = 0x0909;
  Steering::Table table{};
  for (unsigned index = 0; index < qps; ++index)
    steering.qpns.push_back(Qpn{raw(node.address.qpn) + index * 0x1000});
  for (unsigned entry = 0; entry < table.size(); ++entry) table[entry] = entry % qps;
  steering.set_table(table);
  steering.key.fill(0x6d);
  return steering;
}

struct SeveralQps : TwoHosts {
  // The QPN in the sender's address of the last ARP packet that a Linux host has had.
  static Qpn pin_of(const LinuxPeer& linux_host) {
    return Qpn{load_be<std::uint32_t>(&linux_host.arps.back()[8]) & 0xffffff};
  }

  void spread_over(unsigned qps) {
    own = steering_for(host, qps);
    host.interface.set_steering(own, subnet.now);
    subnet.run(10s);
  }

  Steering own;
};

TEST_F(SeveralQps, TheFormatIsAsDocumented) {
  Steering steering = steering_for(host, 2);
  steering.qpns = {Qpn{0x010203}, Qpn{0x040506}};
  EXPECT_EQ(steering.to_bytes(), cat({Bytes{'I', 'B', 'Q', 'S', 1, 2, 9, 9, 0, 2}, Bytes(40, 0x6d),
                                      Bytes{1, 2, 3, 4, 5, 6, 0, 1}}));
}

TEST_F(SeveralQps, NoDamageYieldsATableThatNamesNoQp) {
  std::mt19937 random{1};
  unsigned accepted = 0;
  for (unsigned round = 0; round < 20'000; ++round) {
    const Steering sound = steering_for(host, 2 + random() % 63);
    Bytes bytes = sound.to_bytes();
    ASSERT_EQ(Steering::parse(bytes), sound);
    bytes[random() % 2 == 0 ? random() % 10 : random() % bytes.size()] = random();
    if (random() % 4 == 0) bytes.resize(random() % bytes.size());
    const auto parsed = Steering::parse(bytes);
    if (!parsed) continue;
    ++accepted;
    ASSERT_LT(std::ranges::max(parsed->table()), parsed->qpns.size());
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_LT(accepted, 15'000);
}

TEST_F(SeveralQps, WithOneQpArpIsAsTheRfcHasIt) {
  peer.broadcast_arp(1, peer4, own4);
  subnet.run();
  EXPECT_EQ(peer.arps.back().size(), 56);
}

TEST_F(SeveralQps, PeersThatDoNotSteerArePinnedEvenlyAndBroadcastsNameTheFirstQp) {
  spread_over(4);
  EXPECT_EQ(pin_of(peer), own.qpns[0]);
  EXPECT_EQ(Steering::parse(ByteView{peer.arps.back()}.subspan(56)), own);
  std::map<Qpn, unsigned> pinned;
  for (unsigned index = 10; index < 42; ++index) {
    const std::string address = "10.0.0." + std::to_string(index);
    LinuxPeer& asker = subnet.add_linux({address.c_str()});
    asker.broadcast_arp(1, ip(address.c_str()), own4);
    subnet.run(10ms);
    ++pinned[pin_of(asker)];
  }
  for (const Qpn qpn : own.qpns) EXPECT_EQ(pinned[qpn], 8);
}

TEST_F(SeveralQps, APeerThatArrivesOnTheFirstQpIsPinnedAgainOnceASecond) {
  spread_over(4);
  peer.broadcast_arp(1, peer4, own4);
  subnet.run(2s);
  const Qpn pin = pin_of(peer);
  ASSERT_NE(pin, own.qpns[0]);
  peer.arps.clear();
  for (unsigned step = 0; step < 250; ++step) {
    host.interface.on_unicast_at_first_qp(peer.lid, subnet.now);
    subnet.run(10ms);
  }
  EXPECT_EQ(host.interface.pins_renewed(), 3);
  EXPECT_EQ(peer.arps.size(), 3);
  EXPECT_EQ(pin_of(peer), pin);
}

}  // namespace
}  // namespace ibpmd::ipoib::test
