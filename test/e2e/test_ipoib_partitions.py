"""Partitions and MTUs, as the real OpenSM hands them out."""

import pytest
from harness import SOURCE, frames, stays_true, tshark
from ipoib_hosts import Host, guid

DEFAULT = "Default=0x7fff, ipoib : ALL=full;\n"
JOINS = "infiniband.mad.attributeid == 0x38 and infiniband.mad.method == 2"


def partition(key, *hosts, flags=""):
    members = ", ".join(f"{guid(number)}=full" for number in hosts)
    return f"p{key:x}={key:#x}, ipoib{flags} : {members};\n"


class Partitions:
    """A subnet whose partitions file the test rewrites."""

    def __init__(self, lab, text, *options):
        self.file = lab.folder / "partitions.conf"
        self.file.write_text(text)
        self.subnet = lab.up("--partitions", self.file, *options)

    def change(self, text):
        self.file.write_text(text)
        self.subnet.sm("reload")


def test_nothing_crosses_between_partitions_or_limited_members(lab):
    lab.up("--hosts", 3, "--partitions", SOURCE / "config/partitions/tenants.conf")
    tenant = ["pkey=0x0001", "group=239.1.1.1"]
    full, limited, other = (Host(lab, name, *tenant) for name in ("h1", "h2", "h3"))
    outsider = Host(lab, "h1", "group=239.1.1.1", number=4, promiscuous=True)
    groups = ("239.1.1.1", "224.0.0.1", "ff02::1", "10.0.0.255")
    for member in (limited, other):
        for dst in (member.ip4, member.ip6, *groups):
            full.reach(member, dst)

    for dst in (full.ip4, full.ip6, *groups):
        limited.reach(full, dst)
    for dst in groups:
        outsider.send(dst)
    for sender, dst in ((limited, other), (limited, outsider), (outsider, limited)):
        sender.send(dst.ip4)
        sender.send(dst.ip6)
    limited.port.wait_counter("tx_unresolved", 4)
    outsider.port.wait_counter("tx_unresolved", 2)

    def senders(host):
        return {packet.src for packet in map(frames.parse, host.port.received) if packet}

    assert outsider.port.received == []
    assert senders(limited) == senders(other) == {full.ip4, full.ip6}
    assert senders(full) <= {limited.ip4, limited.ip6, other.ip4, other.ip6}
    assert {each["address"] for each in other.listing("neighbours")} == {full.ip4, full.ip6}


def test_one_process_has_an_ethdev_for_each_partition_of_a_port(lab):
    Partitions(lab, DEFAULT + partition(0x10, 1, 2) + partition(0x20, 1, 3), "--hosts", 3)
    # The same address in both: each port must answer only its own side.
    server = lab.testpmd("h1", "pkey=0x10,ip=10.0.0.1/24", "pkey=0x20,ip=10.0.0.1/24",
                         options=["--port-topology=loop"])
    clients = [Host(lab, "h2", "pkey=0x10"), Host(lab, "h3", "pkey=0x20")]
    assert server.mac(0) != server.mac(1)
    server.start("macswap")

    for client in clients:
        client.deliver(client, "10.0.0.1", dst_mac=frames.neighbour_mac("10.0.0.1"))
    for port, client in enumerate(clients):
        known = server.telemetry(f"/net_ib/neighbours,{port}")
        addresses = {known[str(index)]["address"] for index in range(known["count"])}
        assert client.ip4 in addresses and addresses <= {client.ip4, client.ip6}


def test_link_follows_membership_and_no_join_uses_a_key_that_the_port_lacks(lab):
    without, within = DEFAULT + partition(0x10, 2), DEFAULT + partition(0x10, 1, 2)
    partitions = Partitions(lab, without)
    peer = Host(lab, "h2", "pkey=0x10")
    joins_of_h1 = f"{JOINS} and infiniband.lrh.slid == 1"
    capture = lab.capture()
    host = Host(lab, "h1", "pkey=0x10", link=False)
    stays_true(lambda: not host.port.link_up(), "the link is down", 1)
    assert "0x0010" in host.info()["link_down_reason"]
    host.dropped("tx_link_down", host.datagram(peer.ip4, b"early"))
    assert tshark(capture.stop(), joins_of_h1) == []

    capture = lab.capture()
    for _ in range(2):
        partitions.change(within)
        host.port.wait_link()
        for dst in (host.ip4, host.ip6, "ff02::1"):
            peer.reach(host, dst)
        host.reach(peer, peer.ip6)
        partitions.change(without)
        host.port.wait_link(up=False)
    mgids = tshark(capture.stop(), joins_of_h1, "infiniband.mcmemberrecord.mgid")
    assert {mgid[:14] for (mgid,) in mgids} == {"ff12:401b:8010", "ff12:601b:8010"}


def test_traffic_goes_on_when_the_key_moves_to_another_index(lab, path):
    partitions = Partitions(lab, DEFAULT + partition(0x10, 1, 2))
    hosts = [Host(lab, name, "pkey=0x10", f"path={path}") for name in ("h1", "h2")]
    hosts[0].deliver(hosts[1], hosts[1].ip4)

    def index_of_key():
        keys = partitions.subnet.status()["hosts"][0]["devices"][0]["ports"][0]["pkeys"]
        return [int(str(key), 0) for key in keys].index(0x8010)

    before = index_of_key()
    partitions.change(DEFAULT + partition(0x10, 1, 2, flags=", indx0"))
    assert (before, index_of_key()) == (1, 0)
    for sender, receiver in (hosts, hosts[::-1]):
        for dst in (receiver.ip4, receiver.ip6, "224.0.0.1"):
            sender.reach(receiver, dst)


@pytest.mark.parametrize("mtu, options", [
    (2044, []),
    (4092, ["--partitions", SOURCE / "config/partitions/mtu-4096.conf"]),
], ids=["2044", "4092"])
def test_mtu_comes_from_the_broadcast_group(lab, path, mtu, options):
    lab.up(*options)
    sender, receiver = (Host(lab, name, f"path={path}", mtu=mtu) for name in ("h1", "h2"))
    assert sender.info()["link_mtu"] == mtu
    for dst in (receiver.ip4, receiver.ip6):
        for _ in ("through the service", "on the fast path"):
            sender.deliver(receiver, dst, size=mtu)
    sender.reach(receiver, "224.0.0.1", size=mtu)

    errors = sender.port.stats()["oerrors"]
    for size in (mtu + 1, 9000):
        sender.send(receiver.ip4, size=size)
    sender.deliver(receiver, receiver.ip4)
    assert sender.port.stats()["oerrors"] == errors + 2
    assert sender.drops()["tx_over_path_mtu"] == 2


def test_mtu_over_the_groups_is_refused_with_the_limit(lab, subnet):
    testpmd = lab.testpmd("h1", "")
    assert "2044" in testpmd.cmd("port config mtu 0 2045")
    assert "2044" in testpmd.cmd("port stop 0", "port config mtu 0 2045")
    testpmd.cmd("port config mtu 0 2044", "port start 0")
    testpmd.wait_link()
    assert testpmd.telemetry("/ethdev/info,0")["mtu"] == 2044


def test_path_narrower_than_the_group_drops_large_packets_at_the_sender(lab):
    narrow = [word for port in (3, 4) for word in ("--set", f"s2/{port}:mtu=1024")]
    subnet = lab.up("--topology", SOURCE / "config/topologies/two-leaves.topo", *narrow)
    sender, near, far = (Host(lab, name) for name in ("h1", "h2", "h3"))
    for _ in ("through the service", "on the fast path"):
        sender.dropped("tx_over_path_mtu", sender.datagram(far.ip4, bytes(1021 - 28)))
        sender.deliver(far, far.ip4, size=1020)
    sender.deliver(near, near.ip4, size=1500)
    assert subnet.status()["hosts"][0]["counters"]["dropped_too_long"] == 0
