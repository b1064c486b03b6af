"""Stock testpmd in each forwarding mode that applies, between two net_ib ports of one host."""

import struct
from types import SimpleNamespace

import pytest
from harness import frames, tshark
from harness.capture import write_pcap

ENTRY, SENDER, RECEIVER = "10.0.0.1", "10.0.0.2", "10.0.0.3"
FLOWGEN = "10.253.0.1"  # Where the second of flowgen's flows goes.
TCP = 6


@pytest.fixture(scope="module")
def hosts(module_lab):
    module_lab.up("--hosts", "3")
    testpmd = module_lab.testpmd("h1", f"ip={ENTRY}/24,id=1", "ip=10.0.0.11/24,id=2",
                                 options=["--enable-rx-cksum", f"--tx-ip={ENTRY},{RECEIVER}",
                                          "--flowgen-flows=2"])
    return SimpleNamespace(testpmd=testpmd, folder=module_lab.folder,
                           sender=module_lab.frame_port("h2", f"ip={SENDER}/24"),
                           receiver=module_lab.frame_port("h3", f"ip={RECEIVER}/24,ip={FLOWGEN}/16"))


@pytest.fixture
def testpmd(hosts):
    yield hosts.testpmd
    hosts.testpmd.stop()


def through_testpmd(hosts, payload, to=RECEIVER):
    return frames.udp(hosts.sender.mac(), frames.neighbour_mac(ENTRY), SENDER, to, payload, 7, 9)


def ending_in(payload):
    return lambda frame: frame.endswith(payload)


@pytest.mark.parametrize("mode", ["io", "mac", "noisy"])
def test_forwards_to_the_ip_destination(hosts, testpmd, mode):
    testpmd.start(mode)
    sent = through_testpmd(hosts, f"forwarded by {mode}".encode())
    hosts.sender.send(sent)
    hosts.receiver.expect(ending_in(sent[12:]))


def test_macswap_returns_the_packet_as_it_was(hosts, testpmd):
    testpmd.start("macswap")
    sent = through_testpmd(hosts, b"macswap")
    hosts.sender.send(sent)
    hosts.sender.expect(ending_in(sent[12:]))


def test_5tswap_answers_the_sender(hosts, testpmd):
    testpmd.start("5tswap")
    hosts.sender.send(through_testpmd(hosts, b"5tswap", to=ENTRY))
    answer = frames.parse(hosts.sender.expect(ending_in(b"5tswap")))
    assert (answer.src, answer.dst) == (ENTRY, SENDER)
    assert struct.unpack_from("!HH", answer.payload) == (9, 7)


def test_icmpecho_answers_a_ping(hosts, testpmd):
    testpmd.start("icmpecho")
    hosts.sender.send(
        frames.icmp(hosts.sender.mac(), frames.ANY_MAC, SENDER, ENTRY, 8, b"\0\1\0\1icmpecho"))
    answer = frames.parse(hosts.sender.expect(ending_in(b"icmpecho")))
    assert (answer.src, answer.payload[0], frames.checksum(answer.payload)) == (ENTRY, 0, 0)


def test_rxonly_shows_the_packet_with_its_type_and_checksums(hosts, testpmd):
    since = len(testpmd.log)
    testpmd.cmd("set verbose 1")
    testpmd.start("rxonly")
    hosts.sender.send(through_testpmd(hosts, bytes(77)))
    testpmd.wait_for("length=119 .*hw ptype: L2_ETHER L3_IPV4 L4_UDP", since)
    testpmd.wait_for("L4_CKSUM_GOOD RTE_MBUF_F_RX_IP_CKSUM_GOOD", since)
    testpmd.cmd("set verbose 0")


def test_tshark_accepts_the_checksums_and_segments_of_csum(hosts, testpmd):
    testpmd.cmd("port stop all", *(f"csum set {layer} hw 1" for layer in ("ip", "udp", "tcp")),
                "tso set 400 1", "port start all")
    testpmd.wait_link(0)
    testpmd.wait_link(1)
    hosts.sender.wait_neighbour(ENTRY, testpmd)
    testpmd.cmd(f"set eth-peer 1 {frames.neighbour_mac(RECEIVER)}")
    testpmd.start("csum")
    first = len(hosts.receiver.received)

    udp = struct.pack("!HHHH", 7, 4000, 8 + 101, 0xBAD) + bytes(101)
    tcp = struct.pack("!HHIIBBHHH", 7, 4000, 1000, 1, 0x50, 0x18, 999, 0xBAD, 0)
    macs = hosts.sender.mac(), frames.neighbour_mac(ENTRY)
    for src, dst in (SENDER, RECEIVER), ("fd00::2", "fd00::3"):
        for protocol, payload in (frames.UDP, udp), (TCP, tcp + bytes(997) + b"last"):
            frame = bytearray(frames.ip(*macs, src, dst, protocol, payload))
            if src == SENDER:
                frame[24] ^= 0xFF
            hosts.sender.send(frame)
        hosts.receiver.expect(ending_in(b"last"))

    capture = write_pcap(hosts.folder / "csum.pcap", hosts.receiver.received[first:])
    good = "1"
    assert tshark(capture, "udp.port == 4000", "ip.checksum.status", "udp.checksum.status") == [
        (good, good), ("", good)]
    assert tshark(capture, "tcp", "ip.checksum.status", "tcp.checksum.status", "tcp.seq_raw",
                  "tcp.len") == [
        (ip, good, *segment) for ip in (good, "")
        for segment in (("1000", "400"), ("1400", "400"), ("1800", "201"))]


def test_a_service_lcore_polls_two_ports(hosts, module_lab):
    served = module_lab.testpmd("h1", "ip=10.0.0.21/24,id=3", "ip=10.0.0.22/24,id=4", lcores=3,
                                eal=["-s", "0x2"],
                                options=["--rxq=4", "--txq=4", "--rxd=256", "--rss-udp"])
    served.start("mac")
    for source_port in range(64):
        hosts.sender.send(frames.udp(hosts.sender.mac(), frames.neighbour_mac("10.0.0.21"), SENDER,
                                     RECEIVER, b"served", source_port))
        hosts.receiver.expect(ending_in(b"served"))
    served.stop()
    assert all(served.xstats()[f"rx_q{queue}_packets"] for queue in range(4))
    for port in 0, 1:
        # It reads "inline" whenever the service lcore has been off the CPU for 10 ms.
        served.wait_until(lambda: served.telemetry(f"/net_ib/info,{port}")["poller"] == "service",
                          "the service lcore to poll")
    served.quit()


# Last, because the receiver goes on working through the flood.
@pytest.mark.parametrize("mode, lengths", [("txonly", "100"), ("txonly", "50,30,1000"),
                                           ("flowgen", "200")])
def test_generated_packets_arrive(hosts, testpmd, mode, lengths):
    length = sum(map(int, lengths.split(",")))
    testpmd.cmd(f"set txpkts {lengths}")
    testpmd.start(mode)
    # flowgen counts the Ethernet CRC in its length.
    hosts.receiver.expect(lambda frame: len(frame) == length - (4 if mode == "flowgen" else 0))
