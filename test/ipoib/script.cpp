#include "script.hpp"

#include <algorithm>

namespace ibpmd::ipoib::test {
namespace {

// Reads zeros after its end.
class Script {
 public:
  explicit Script(ByteView input) : rest_{input} {}

  [[nodiscard]] bool ended() const { return rest_.empty(); }
  std::uint8_t byte() { return bytes(1)[0]; }
  std::size_t below(std::size_t limit) { return byte() % limit; }

  Bytes bytes(std::size_t count) {
    const std::size_t present = std::min(count, rest_.size());
    Bytes taken(rest_.begin(), rest_.begin() + present);
    rest_ = rest_.subspan(present);
    taken.resize(count);
    return taken;
  }

  // From a small set, so that events meet.
  IpAddress address(bool ipv4) {
    static const std::array<std::array<IpAddress, 8>, 2> kChoices{
        {{ip("fd00::1"), ip("fd00::2"), ip("fd00::3"), ip("fd00::4"), ip("::"), ip("ff02::1"),
          ip("ff02::1:ff00:3"), ip("2001:db8::1")},
         {ip("10.0.0.1"), ip("10.0.0.2"), ip("10.0.0.3"), ip("10.0.0.4"), ip("0.0.0.0"),
          ip("255.255.255.255"), ip("239.1.1.1"), ip("8.8.8.8")}}};
    return kChoices[ipv4 ? 1 : 0][below(8)];
  }

  Mac mac(const Host& host) {
    const Mac last_sender = host.frames.empty() ? kAnyMac : source_of(host.frames.back());
    return std::array{host.mac(),
                      kStation,
                      kAnyMac,
                      kBroadcastMac,
                      mac_of("10.0.0.2"),
                      mac_of("10.0.0.3"),
                      Mac{0x0e7f'ff01'0002},
                      last_sender}[below(8)];
  }

  // With right checksums, so that damage inside gets past them.
  std::pair<std::uint16_t, Bytes> packet(const Bytes& hardware) {
    const std::size_t kind = below(8);
    const bool ipv4 = kind < 4;
    const IpAddress from = address(ipv4);
    const IpAddress to = address(ipv4);
    const IpAddress other = address(ipv4);
    const std::uint8_t detail = byte();
    const Bytes extra = detail >= 0xc0 ? bytes(below(6) * 8) : Bytes{};
    const auto flag = [&](unsigned bit) { return static_cast<std::uint8_t>(detail >> bit & 1); };
    Bytes made;
    if (kind == 0) {
      made = arp(1 + flag(0), hardware, from, to, flag(1) != 0 ? hardware : Bytes{});
    } else if (kind == 1) {
      made = udp(from, to, bootp(1 + flag(0), 1, bytes_of(kStation), flag(1), extra), 67 + flag(0));
    } else if (kind == 2) {
      const auto type = std::array<std::uint8_t, 4>{0x16, 0x17, 0x22, 0x12}[detail % 4];
      made = ip_packet(from, to, 2, cat({{type, 0, 0, 0}, bytes_of(other), extra}));
    } else if (kind == 3 || kind == 4) {
      made = udp(from, to, Bytes(flag(0) != 0 ? 18 : detail * 16));
    } else if (kind == 5) {
      const auto type = std::array<std::uint8_t, 4>{131, 132, 143, 130}[detail % 4];
      made = ip_packet(from, to, 0,
                       cat({hex("3a00 0502 0000 0100"),
                            {type, 0, 0, 0, 0, 0, 0, 2},
                            flag(2) != 0 ? bytes_of(other) : Bytes{},
                            extra}));
    } else {
      const auto type = static_cast<std::uint8_t>(133 + detail % 5);
      const Bytes body = type == 137   ? cat({bytes_of(other), bytes_of(to)})
                         : type >= kNs ? bytes_of(other)
                                       : Bytes(type == 134 ? 8 : 0);
      const Bytes option = kind == 6 ? nd_option(type >= kNa ? 2 : 1, hardware) : Bytes{};
      made = ip_packet(from, to, 58, cat({{type, 0, 0, 0, byte(), 0, 0, 0}, body, option, extra}));
      if (flag(5) != 0) made = with_extension(made, flag(4) != 0 ? 43 : 60, 1 + below(12));
    }
    const std::size_t damage = below(16);
    if (damage == 1) made.resize(below(made.size()));
    if (damage == 2) made[below(made.size())] ^= byte();
    if (damage == 3) made = bytes(byte());
    return {kind == 0 ? kArp : ipv4 ? kIp4 : kIp6, made};
  }

 private:
  ByteView rest_;
};

void send_scripted(Script& script, Host& host) {
  const Mac destination = script.mac(host);
  const Mac source = script.mac(host);
  const auto [type, payload] = script.packet(bytes_of(source));
  host.transmit(ethernet(destination, source, type, payload));
}

void send_scripted(Script& script, LinuxPeer& peer, const Host& host) {
  const auto [type, payload] = script.packet(peer.hardware());
  if (script.below(2) == 0) return peer.send(host, type, payload);
  peer.multicast(ip("255.255.255.255"), type, payload);
}

std::size_t accounted(const Host& host) {
  std::size_t total = host.sent;
  for (const auto& [reason, count] : host.tx_drops) {
    require(kDrops[raw(reason)].outbound, "a send is dropped for a reason that has no counter");
    total += count;
  }
  for (const auto& entry : host.rx_drops) {
    require(kDrops[raw(entry.first)].inbound,
            "a datagram is dropped for a reason that has no counter");
  }
  return total;
}

void play_mishap(Script& script, Subnet& subnet, Host& host, LinuxPeer& peer) {
  const std::uint8_t detail = script.byte();
  const bool on = detail % 2 != 0;
  Interface& interface = host.interface;
  switch (script.below(15)) {
    case 0:
      subnet.sa_up = on;
      subnet.sa_delay = detail * 4ms;
      return;
    case 1:
      subnet.restart_sm();
      return interface.on_subnet_change(host.lid, subnet.now);
    case 2:
      host.address.qpn = Qpn{raw(host.address.qpn) + 0x1000};
      return host.attach();
    case 3:
      return host.detach();
    case 4:
      subnet.set_lid(host, Lid{static_cast<std::uint16_t>(raw(host.lid) ^ 0x10)});
      return interface.on_subnet_change(host.lid, subnet.now);
    case 5:
      if (on) peer.address.qpn = Qpn{raw(peer.address.qpn) + 0x1000};
      return subnet.set_lid(peer, Lid{static_cast<std::uint16_t>(raw(peer.lid) ^ (detail & 0x10))});
    case 6:
      host.send_room = on ? SIZE_MAX : detail % 8;
      // Time passes slowly for the test while the host retries.
      return subnet.later(5ms, [&host] { host.send_room = SIZE_MAX; });
    case 7:
      return interface.set_promiscuous(on);
    case 8:
      return interface.set_mac(on ? kStation : Mac{0x0200'0000'0100U + detail}, subnet.now);
    case 9:
      return interface.set_multicast_macs(std::vector<Mac>(detail % 3, Mac{0x0100'5e01'0101}),
                                          subnet.now);
    case 10:
      subnet.max_groups = on ? 1024 : 3;
      subnet.groups.erase(mgid_of(script.address(detail % 4 < 2), subnet.pkey));
      return;
    case 11:
      return interface.on_trap(
          static_cast<Trap>(64 + detail % 4),
          detail % 4 < 2 ? peer.address.gid : mgid_of(script.address(on), subnet.pkey), subnet.now);
    case 12:
      if (on) subnet.ports.erase(peer.address.gid);
      subnet.path_mtus[peer.address.gid] = static_cast<Mtu>(detail / 2 % 7);
      return;
    case 13:
      return on ? interface.on_arrivals_lost(subnet.now) : interface.on_polled(subnet.now);
    default:
      const IpPrefix prefix{script.address(on), 24};
      if (!interface.remove_address(prefix, subnet.now)) {
        require(static_cast<bool>(interface.add_address(prefix, subnet.now)) ==
                    prefix.address.is_unicast(),
                "a unicast address is refused, or another kind is taken");
      }
  }
}

}  // namespace

void play_packet(ByteView input) {
  // A new subnet for each input would take most of the time, and an old one hides which did what.
  static std::unique_ptr<Subnet> subnet;
  static Host* host = nullptr;
  static LinuxPeer* peer = nullptr;
  static unsigned played = 0;
  if (played++ % 256 == 0) {
    subnet = std::make_unique<Subnet>();
    host = &subnet->add_host({"10.0.0.1/24", "fd00::1/64"});
    host->interface.set_promiscuous(true);
    peer = &subnet->add_linux({"10.0.0.2", "fd00::2"});
  }
  const Bytes whole(input.begin(), input.end());
  Script outbound{input};
  Script inbound{input};
  host->transmit(whole);
  send_scripted(outbound, *host);
  if (whole.size() >= 14) peer->send(*host, load_be<std::uint16_t>(&whole[12]), slice(whole, 14));
  send_scripted(inbound, *peer, *host);
  subnet->run(2ms);
}

void play_events(ByteView input) {
  Subnet subnet;
  Registry process;
  const std::array hosts{&subnet.add_host({"10.0.0.1/24", "fd00::1/64"},
                                          {.gateways = {ip("10.0.0.2")}}, nullptr, &process),
                         &subnet.add_host({}, {}, nullptr, &process)};
  const std::array peers{&subnet.add_linux({"10.0.0.2", "fd00::2"}),
                         &subnet.add_linux({"10.0.0.3", "fd00::3"})};
  hosts[1]->has_port_alone = true;
  std::array<std::size_t, 2> offered{};
  for (Script script{input}; !script.ended();) {
    const std::uint8_t choice = script.byte();
    Host& host = *hosts[choice & 1];
    LinuxPeer& peer = *peers[choice >> 1 & 1];
    const unsigned event = choice >> 2 & 7;
    if (event < 3) {
      ++offered[choice & 1];
      send_scripted(script, host);
    } else if (event < 5) {
      send_scripted(script, peer, host);
    } else if (event < 6) {
      play_mishap(script, subnet, host, peer);
    } else {
      subnet.run(std::array<Duration, 8>{0s, 2us, 2us, 2ms, 2ms, 60ms, 1s, 6s}[choice >> 5]);
    }
  }

  subnet.max_groups = 1024;
  subnet.sa_delay = 1ms;
  subnet.restart_sm();
  for (Host* host : hosts) {
    host->interface.on_subnet_change(host->lid, subnet.now);
    if (!host->is_attached) host->attach();
  }
  subnet.run(10s);
  LinuxPeer& newcomer = subnet.add_linux({"10.0.0.9", "fd00::9"});
  for (std::size_t index = 0; index < hosts.size(); ++index) {
    require(accounted(*hosts[index]) == offered[index], "a frame is neither sent nor counted");
    newcomer.packets.clear();
    hosts[index]->transmit(mac_of("10.0.0.9"), udp(ip("10.0.0.1"), ip("10.0.0.9")));
    hosts[index]->transmit(kAnyMac, udp(ip("fd00::1"), ip("fd00::9")));
    subnet.run(2s);
    require(newcomer.packets.size() == 2, "a host has not recovered");
  }
}

}  // namespace ibpmd::ipoib::test
