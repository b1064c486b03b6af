"""Wireshark judges what net_ib puts on the fabric."""

from harness import frames, tshark
from harness.capture import broken_packets

SUBNET_ADMINISTRATION = "infiniband.mad.mgmtclass == 3"


def test_tshark_decodes_joins_paths_arp_and_ip_with_nothing_malformed(lab, subnet, path):
    capture = lab.capture()
    sender = lab.frame_port("h1", f"ip=10.0.0.1/24,path={path}")
    receiver = lab.frame_port("h2", f"ip=10.0.0.2/24,path={path}")
    sizes = [0, 1, 28, 29, 30, 31, 1472]
    for size in sizes:
        payload = b"x" * size
        sender.send(frames.udp(sender.mac(), frames.ANY_MAC, "10.0.0.1", "10.0.0.2", payload))
        receiver.expect(frames.carries(frames.UDP))
    sender.expect(lambda frame: frames.ether_type(frame) == frames.ARP and frame[21] == 2)
    file = capture.stop()

    assert broken_packets(file) == []
    methods = tshark(file, SUBNET_ADMINISTRATION, "infiniband.mad.attributeid", "infiniband.mad.method")
    join, path_query = ("0x0038", "0x02"), ("0x0035", "0x01")
    assert {join, ("0x0038", "0x81"), path_query, ("0x0035", "0x81")} <= set(methods)

    fields = ["opcode", "hw.type", "hw.size", "src.proto_ipv4", "dst.proto_ipv4"]
    arp = tshark(file, "arp", *(f"arp.{field}" for field in fields))
    assert ("1", "32", "20", "10.0.0.1", "10.0.0.2") in arp
    assert ("2", "32", "20", "10.0.0.2", "10.0.0.1") in arp

    good_checksum = "1"
    udp = tshark(file, "udp", "ip.dst", "udp.length", "udp.checksum.status")
    assert udp == [("10.0.0.2", str(8 + size), good_checksum) for size in sizes]
