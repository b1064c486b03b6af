"""Stock dpdk-testpmd forwards over net_ib, on both HCA paths."""

import struct

import pytest
from harness import frames, wait_until

PACKETS = 10_000
# So much longer than ARP frames, which reach applications too, that bytes tell how many arrived.
SIZE = 1400

pytestmark = pytest.mark.default_deadlines


def txonly_options(src, dst):
    return [f"--tx-ip={src},{dst}", f"--txpkts={SIZE}"]


def data_packets(testpmd, port=0):
    return testpmd.stats(port)["ibytes"] // SIZE


def round_trips(port, requests, is_reply, window=200):
    """The replies to `requests`, of which at most `window` are on their way at once."""
    port.send(requests[0])
    replies = [port.expect(is_reply)]
    while len(replies) < len(requests):
        batch = requests[len(replies) : len(replies) + window]
        port.send(*batch)
        replies += [port.expect(is_reply) for _ in batch]
    return replies


def test_paced_packets_all_reach_their_host_and_no_other(lab, path):
    lab.up("--hosts", 3)
    options = txonly_options("10.0.0.1", "10.0.0.2")
    sender = lab.testpmd("h1", f"ip=10.0.0.1/24,path={path}", options=options)
    receiver = lab.testpmd("h2", f"ip=10.0.0.2/24,path={path}")
    bystander = lab.frame_port("h3", f"ip=10.0.0.3/24,path={path}", promiscuous=True)
    receiver.start("rxonly")

    sender.send(PACKETS, lambda: data_packets(receiver))

    assert sender.stats()["opackets"] == data_packets(receiver) == PACKETS
    assert (sender.stats()["oerrors"], receiver.stats()["imissed"]) == (0, 0)
    bystander.expect(lambda frame: frames.ether_type(frame) == frames.ARP)
    assert not any(map(frames.carries(frames.UDP), bystander.received))


def test_io_forwards_every_packet_from_one_port_to_another(lab, path):
    lab.up("--hosts", 3, "--devices", 2)
    options = txonly_options("10.0.0.1", "10.0.1.3")
    sender = lab.testpmd("h1", f"ip=10.0.0.1/24,gw=10.0.0.2,path={path}", options=options)
    middle = lab.testpmd(
        "h2", f"dev=mlx5_0,ip=10.0.0.2/24,path={path}", f"dev=mlx5_1,ip=10.0.1.2/24,path={path}"
    )
    receiver = lab.frame_port("h3", f"ip=10.0.1.3/24,path={path}")
    middle.start("io")

    sender.send(PACKETS, lambda: data_packets(receiver))

    assert data_packets(middle, 0) == data_packets(receiver) == PACKETS
    wait_until(lambda: len(receiver.received) >= PACKETS, "the test to read them")
    packet = frames.parse([*filter(frames.carries(frames.UDP), receiver.received)][-1])
    assert (packet.src, packet.dst) == ("10.0.0.1", "10.0.1.3")
    assert (packet.src_mac, packet.dst_mac) == (frames.neighbour_mac("10.0.1.2"), receiver.mac())


@pytest.mark.parametrize("mode", ["macswap", "5tswap"])
def test_swapping_modes_return_every_packet_intact_and_in_order(lab, subnet, path, mode):
    client = lab.frame_port("h1", f"ip=10.0.0.1/24,path={path}")
    lab.testpmd("h2", f"ip=10.0.0.2/24,path={path}").start(mode)
    ours, theirs = client.mac(), frames.neighbour_mac("10.0.0.2")
    # Every length from the shortest to well past what goes inline.
    payloads = [struct.pack("!I", number) + bytes(range(number % 200)) for number in range(PACKETS)]

    requests = [frames.udp(ours, theirs, "10.0.0.1", "10.0.0.2", data, 7, 9) for data in payloads]
    replies = round_trips(client, requests, frames.carries(frames.UDP))

    swapped = mode == "5tswap"
    addresses = ("10.0.0.2", "10.0.0.1") if swapped else ("10.0.0.1", "10.0.0.2")
    ports = (9, 7) if swapped else (7, 9)
    for reply, data in zip(replies, payloads):
        assert reply == frames.udp(theirs, ours, *addresses, data, *ports)


def test_icmpecho_answers_arp_and_ping_by_itself(lab, subnet, path):
    client = lab.frame_port("h1", f"ip=10.0.0.1/24,path={path}")
    lab.testpmd("h2", f"path={path}").start("icmpecho")
    ours, theirs = client.mac(), frames.neighbour_mac("10.0.0.2")
    bodies = [struct.pack("!HH", 1, number) + b"ping" * 14 for number in range(PACKETS)]

    requests = [frames.icmp(ours, theirs, "10.0.0.1", "10.0.0.2", 8, body) for body in bodies]
    replies = round_trips(client, requests, frames.carries(frames.ICMP))

    for reply, body in zip(replies, bodies):
        assert reply == frames.icmp(theirs, ours, "10.0.0.2", "10.0.0.1", 0, body)


@pytest.mark.parametrize("reading", [True, False], ids=["slow_reader", "no_reader"])
def test_under_overload_every_packet_is_received_or_counted(lab, subnet, path, reading):
    options = txonly_options("10.0.0.1", "10.0.0.2")
    sender = lab.testpmd("h1", f"ip=10.0.0.1/24,path={path}", options=options)
    receiver = lab.testpmd("h2", f"ip=10.0.0.2/24,path={path}", options=["--rxd=64"])
    receiver.start("rxonly")
    sender.send(1, lambda: data_packets(receiver))
    if not reading:
        receiver.stop()

    sender.start("txonly")
    # The adapter drops when its receive queue is dry, and the driver when a ring is full.
    receiver.wait_counter("rx_out_of_buffer" if reading else "rx_ring_full", 1000)
    sender.stop()
    if not reading:
        receiver.start("rxonly")

    sent = sender.stats()["opackets"]
    accounted = lambda: data_packets(receiver) + receiver.stats()["imissed"]
    wait_until(lambda: accounted() >= sent, lambda: f"{sent} packets: {receiver.counters()}")
    announcements = 8  # The sender's own ARP may be among the missed.
    assert accounted() <= sent + announcements
    assert (sender.xstats()["ib_resets"], receiver.xstats()["ib_resets"]) == (0, 0)
