"""Hosts and frames for the test_ipoib_*.py files."""

import itertools
import time
from ipaddress import ip_address

from harness import frames

ALL_NODES = "ff02::1"
SOLICITATION, ADVERTISEMENT = 135, 136
_serials = itertools.count()


def guid(host_number):
    return f"{0x0202C90300000000 + host_number * 0x100:#018x}"


def group_mac(group):
    packed = ip_address(group).packed
    if len(packed) == 16:
        return (b"\x33\x33" + packed[-4:]).hex(":")
    return bytes([1, 0, 0x5E, packed[1] & 0x7F, *packed[2:]]).hex(":")


def solicited_node(address):
    return str(ip_address(int(ip_address("ff02::1:ff00:0")) | int(ip_address(address)) & 0xFFFFFF))


class Host:
    """A net_ib port. Host number N has 10.0.0.N and fd00::N, unless `number` says otherwise."""

    def __init__(self, lab, name, *devargs, number=None, **options):
        number = number or int(name[1:])
        self.ip4, self.ip6 = f"10.0.0.{number}", f"fd00::{number}"
        arguments = ",".join([f"ip={self.ip4}/24", f"ip={self.ip6}/64", *devargs])
        self.port = lab.frame_port(name, arguments, **options)
        self.mac = self.port.mac()

    def datagram(self, dst, payload, dst_mac=None):
        address = ip_address(dst)
        dst_mac = dst_mac or (group_mac(dst) if address.is_multicast else frames.ANY_MAC)
        src = self.ip4 if address.version == 4 else self.ip6
        return frames.udp(self.mac, dst_mac, src, dst, payload)

    def send(self, dst, size=0, dst_mac=None):
        """Sends an IP packet of at least `size` bytes, and returns the payload that marks it."""
        headers = 28 if ip_address(dst).version == 4 else 48
        mark = f"<{next(_serials)}>".encode().ljust(size - headers, b".")
        self.port.send(self.datagram(dst, mark, dst_mac))
        return mark

    def got(self, mark):
        return any(mark in frame for frame in self.port.received)

    def deliver(self, to, dst, **options):
        """One packet, which must arrive."""
        mark = self.send(dst, **options)
        to.port.wait_until(lambda: to.got(mark), lambda: f"a packet to {dst}; {self.drops()}")

    def reach(self, to, dst, **options):
        """Sends until a packet arrives."""
        marks = []

        def arrived():
            marks.append(self.send(dst, **options))
            return any(map(to.got, marks[-8:]))

        to.port.wait_until(arrived, lambda: f"any packet to {dst}; {self.drops()}")

    def dropped(self, counter, frame):
        """Sends a frame that must end up in `counter`."""
        before = self.port.xstats()[counter]
        self.port.send(frame)
        assert self.port.wait_counter(counter, before + 1) == before + 1

    def drops(self):
        return {name: value for name, value in self.port.xstats().items() if value}

    def info(self):
        return self.port.telemetry("/net_ib/info,0")

    def listing(self, what):
        return self.port.listing(what)

    def wait_group(self, address, state="joined"):
        def states():
            return [each["state"] for each in self.listing("groups") if each["address"] == address]

        self.port.wait_until(lambda: states() == [state], lambda: f"{address}: {states()}")

    def wait_until_announced(self):
        """Announcements are at most 2 s apart, so a longer silence is their end."""
        last = (0, time.monotonic())

        def silent():
            nonlocal last
            if (count := self.port.xstats()["tx_control_packets"]) != last[0]:
                last = (count, time.monotonic())
            return count and time.monotonic() - last[1] > 2.2

        self.port.wait_until(silent, "the last announcement")

    def report(self, group, joining=True):
        """An IGMPv2 report or leave."""
        message = bytes([0x16 if joining else 0x17, 0, 0, 0]) + ip_address(group).packed
        message = message[:2] + frames.checksum(message).to_bytes(2, "big") + message[4:]
        dst = "224.0.0.1"  # Which exists, so that the report itself is not counted as a drop.
        self.port.send(frames.ip(self.mac, group_mac(dst), self.ip4, dst, 2, message))

    def send_nd(self, kind, src, dst, target, flags=0, with_mac=True):
        body = bytes([flags, 0, 0, 0]) + ip_address(target).packed
        if with_mac:
            body += bytes([1 if kind == SOLICITATION else 2, 1]) + frames.mac_bytes(self.mac)
        self.port.send(frames.icmp(self.mac, group_mac(dst), src, dst, kind, body, hops=255))


def is_nd(kind, target):
    """A test for FramePort.expect."""

    def test(frame):
        packet = frames.parse(frame)
        if not packet or packet.protocol != frames.ICMPV6:
            return False
        return packet.payload[0] == kind and packet.payload[8:24] == ip_address(target).packed

    return test
