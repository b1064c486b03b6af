"""ARP, ND and DHCP between net_ib ports, and frames that must not get through."""

import struct

from harness import frames, tshark
from harness.capture import broken_packets
from ipoib_hosts import ADVERTISEMENT, ALL_NODES, SOLICITATION, Host, is_nd, solicited_node

EVERYONE = "255.255.255.255"
VIRTUAL = "10.0.0.100"
VIRTUAL_MAC = frames.neighbour_mac(VIRTUAL)


def announce(host, watcher, as_reply=False):
    """Has `host` take the virtual address, and waits until `watcher` has heard."""
    frame = bytearray(frames.arp(host.mac, VIRTUAL, VIRTUAL))
    if as_reply:
        frame[21], frame[32:38] = 2, frame[22:28]
    expected = (VIRTUAL, host.info()["qpn"], host.info()["lid"])

    def heard():
        host.port.send(frame)
        known = watcher.listing("neighbours")
        return expected in [(each["address"], each["qpn"], each["lid"]) for each in known]

    # Again and again, because switches may not forward yet for a port that has just joined.
    watcher.port.wait_until(heard, "the announcement")
    # ARP too, so that it stays behind the last of them.
    marker = frames.arp(host.mac, host.ip4, "10.0.0.200")
    host.port.send(marker)
    watcher.port.expect(lambda seen: frames.ether_type(seen) == frames.ARP
                        and (seen[28:32], seen[38:42]) == (marker[28:32], marker[38:42]))


def test_gratuitous_request_or_reply_moves_an_address_at_once(lab):
    lab.up("--hosts", 3)
    client, first, second = (Host(lab, name) for name in ("h1", "h2", "h3"))
    capture = lab.capture()
    for owner, as_reply in ((first, False), (second, False), (first, True), (second, True)):
        announce(owner, client, as_reply)
        client.deliver(owner, VIRTUAL, dst_mac=VIRTUAL_MAC)

    announce(client, second)
    second.deliver(client, VIRTUAL, dst_mac=VIRTUAL_MAC)
    client.dropped("tx_reflected", client.datagram(VIRTUAL, b"to ourselves", VIRTUAL_MAC))
    file = capture.stop()
    announcements = f"arp.src.proto_ipv4 == {VIRTUAL} and arp.dst.proto_ipv4 == {VIRTUAL}"
    assert set(tshark(file, announcements, "arp.hw.type", "arp.hw.size")) == {("32", "20")}
    assert broken_packets(file) == []


def test_late_path_of_an_address_that_has_moved_back_changes_nothing(lab):
    subnet = lab.up("--hosts", 3)
    client, port_a, port_b = (Host(lab, name) for name in ("h1", "h2", "h3"))
    announce(port_a, client)
    client.deliver(port_a, VIRTUAL)
    port_b.reach(client, "224.0.0.1")
    subnet.fault("h1", "mad-delay", 3000)

    announce(port_b, client)
    waiting = client.send(VIRTUAL)
    client.port.wait_until(
        lambda: any(each["waiting"] for each in client.listing("neighbours")), "the packet to wait"
    )
    announce(port_a, client)

    port_a.port.wait_until(lambda: port_a.got(waiting), "the packet that waited")
    subnet.fault("h1", "clear")
    client.port.wait_until(
        lambda: client.port.telemetry("/net_ib/sa,0")["pending"] == 0, "every answer"
    )
    client.deliver(port_a, VIRTUAL)
    assert VIRTUAL not in {each.dst for each in map(frames.parse, port_b.port.received) if each}


def test_unsolicited_advertisement_grows_and_shrinks_with_right_checksums(lab, subnet):
    owner, watcher = Host(lab, "h1"), Host(lab, "h2")
    owner.reach(watcher, ALL_NODES)
    capture = lab.capture()
    owner.send_nd(ADVERTISEMENT, "fd00::99", ALL_NODES, "fd00::99", flags=0x20)

    packet = frames.parse(watcher.port.expect(is_nd(ADVERTISEMENT, "fd00::99")))
    assert packet.payload[24:] == b"\x02\x01" + frames.mac_bytes(packet.src_mac)
    watcher.deliver(owner, "2001:db8::1", dst_mac=packet.src_mac)
    on_wire = tshark(capture.stop(), "icmpv6.nd.na.target_address == fd00::99",
                     "icmpv6.opt.length", "icmpv6.checksum.status")
    assert set(on_wire) == {("3", "1")}


def test_own_echo_is_no_duplicate_but_a_true_one_is_seen(lab, subnet):
    host, peer = Host(lab, "h1"), Host(lab, "h2")
    host.port.wait_counter("tx_control_packets", 12)  # Six announcements of each address.
    host.deliver(peer, peer.ip4)
    echoes = host.port.xstats()["rx_own_echo"]

    def detect(address):
        host.send_nd(SOLICITATION, "::", solicited_node(address), address, with_mac=False)

    detect("fd00::77")
    host.port.wait_counter("rx_own_echo", echoes + 1)
    assert not any(map(is_nd(SOLICITATION, "fd00::77"), host.port.received))

    peer.wait_until_announced()
    seen = len(host.port.received)

    def defended():
        detect(peer.ip6)
        return any(map(is_nd(ADVERTISEMENT, peer.ip6), host.port.received[seen:]))

    host.port.wait_until(defended, "the defence")


def bootp(operation, hardware_type, hardware, transaction, options):
    fixed = struct.pack("!BBBxI20x", operation, hardware_type, len(hardware), transaction)
    return fixed + hardware.ljust(208, b"\0") + bytes.fromhex("63825363") + options + b"\xff"


def test_dhcp_client_keeps_its_identifier_through_a_reset(lab, subnet):
    client, server = lab.frame_port("h1"), Host(lab, "h2")
    mac = client.mac()

    def exchange(transaction, hardware_in_reply):
        def is_ours(frame):
            return frame[46:50] == transaction.to_bytes(4, "big")

        def asked():
            request = bootp(1, 1, frames.mac_bytes(mac), transaction, b"\x35\x01\x01")
            client.send(frames.udp(mac, frames.BROADCAST, "0.0.0.0", EVERYONE, request, 68, 67))
            return next(filter(is_ours, server.port.received), None)

        request = server.port.wait_until(asked, "the request")[42:]
        assert (request[1:3], request[10], request[28:44]) == (b"\x20\x00", 0x80, bytes(16))
        identifier = request[243:265]
        assert identifier[:3] == b"\x3d\x14\xff"

        offer = bootp(2, 32, hardware_in_reply, transaction, b"\x35\x01\x02" + identifier)

        def offered():
            server.port.send(
                frames.udp(server.mac, frames.BROADCAST, server.ip4, EVERYONE, offer, 67, 68)
            )
            return next(filter(is_ours, client.received), None)

        seen = bootp(2, 1, frames.mac_bytes(mac), transaction, b"\x35\x01\x02" + bytes(22))
        expected = frames.udp(mac, mac, server.ip4, EVERYONE, seen, 67, 68)
        assert client.wait_until(offered, "the offer")[14:] == expected[14:]
        return identifier

    before = exchange(0x1001, b"")
    subnet.fault("h1", "fatal")
    client.wait_counter("ib_resets", 1)
    client.wait_link()
    assert exchange(0x1002, bytes(range(8))) == before


def test_bad_frames_land_in_named_counters_and_the_port_goes_on(lab, subnet, path):
    host, peer = Host(lab, "h1", f"path={path}"), Host(lab, "h2")
    host.deliver(peer, peer.ip4)
    good = host.datagram(peer.ip4, bytes(100), frames.neighbour_mac(peer.ip4))
    arp = frames.arp(host.mac, host.ip4, peer.ip4)
    for counter, frame in [
        ("tx_too_short", good[:13]),
        ("tx_too_short", good[:33]),
        ("tx_too_short", arp[:41]),
        ("tx_malformed", good[:-1]),
        ("tx_malformed", good[:14] + b"\x65" + good[15:]),
        ("tx_malformed", arp[:18] + b"\x14" + arp[19:]),
        ("tx_ether_type", good[:12] + b"\x81\x00\x00\x05" + good[12:]),
        ("tx_ether_type", good[:12] + b"\x88\xcc" + good[14:]),
        ("tx_over_path_mtu", host.datagram(peer.ip4, bytes(9000 - 42))),
        ("tx_reflected", frames.mac_bytes(host.mac) + good[6:]),
    ]:
        host.dropped(counter, frame)
    host.deliver(peer, peer.ip4)
    assert sum(map(frames.carries(frames.UDP), peer.port.received)) == 2
    assert host.port.stats()["oerrors"] == 10


def test_flood_of_unresolvable_destinations_leaves_live_neighbours_alone(lab, subnet):
    host, peer = Host(lab, "h1"), Host(lab, "h2")
    host.deliver(peer, peer.ip4)
    for block in range(24):
        for last in range(250):
            host.send(f"11.0.{block}.{last + 1}")
        host.reach(peer, peer.ip4)  # The broadcasts may overflow the peer's queue.
        assert host.port.xstats()["ib_neighbours"] <= 4096 + 2

    host.port.wait_counter("oerrors", 24 * 250)
    host.reach(peer, peer.ip4)
    assert host.port.stats()["oerrors"] == 24 * 250


def test_port_without_an_address_gets_its_packets_back_from_macswap(lab, subnet):
    client = lab.frame_port("h1")
    # Started second, so that the client overhears it and has no need to ask.
    lab.testpmd("h2", "ip=10.0.0.2/24").start("macswap")
    client.expect(lambda frame: frames.ether_type(frame) == frames.ARP)
    client.send(frames.udp(client.mac(), frames.ANY_MAC, "198.18.0.1", "10.0.0.2", b"round trip"))
    assert client.expect(frames.carries(frames.UDP)).endswith(b"round trip")
