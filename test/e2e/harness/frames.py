"""Ethernet frames, built and read independently of the product. Addresses are text."""

import struct
from collections import namedtuple
from ipaddress import ip_address

BROADCAST = "ff:ff:ff:ff:ff:ff"
# To a MAC address that it did not make up, net_ib sends by the IP destination.
ANY_MAC = "02:00:00:00:00:00"
IPV4, ARP, IPV6 = 0x0800, 0x0806, 0x86DD
ICMP, UDP, ICMPV6 = 1, 17, 58

Packet = namedtuple("Packet", "dst_mac src_mac src dst protocol payload")


def mac_bytes(mac):
    return bytes.fromhex(mac.replace(":", ""))


def neighbour_mac(ipv4):
    """The MAC address that net_ib gives an IPv4 neighbour."""
    return (b"\x06\x00" + ip_address(ipv4).packed).hex(":")


def checksum(data):
    data += b"\0" * (len(data) % 2)
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total ^ 0xFFFF


def with_checksum(data, offset, pseudo_header=b""):
    value = checksum(pseudo_header + data) or (0xFFFF if pseudo_header else 0)
    return data[:offset] + struct.pack("!H", value) + data[offset + 2 :]


def _pseudo_header(src, dst, protocol, length):
    return ip_address(src).packed + ip_address(dst).packed + struct.pack("!HH", protocol, length)


def ethernet(src_mac, dst_mac, ether_type, payload):
    return mac_bytes(dst_mac) + mac_bytes(src_mac) + struct.pack("!H", ether_type) + payload


def ip(src_mac, dst_mac, src, dst, protocol, payload, hops=64):
    """IPv4 or IPv6, by the addresses."""
    addresses = ip_address(src).packed + ip_address(dst).packed
    if ip_address(src).version == 6:
        header = struct.pack("!IHBB", 6 << 28, len(payload), protocol, hops) + addresses
        return ethernet(src_mac, dst_mac, IPV6, header + payload)
    header = struct.pack("!BxH4xBB2x", 0x45, 20 + len(payload), hops, protocol) + addresses
    return ethernet(src_mac, dst_mac, IPV4, with_checksum(header, 10) + payload)


def udp(src_mac, dst_mac, src, dst, payload, src_port=9, dst_port=9):
    datagram = struct.pack("!HHH2x", src_port, dst_port, 8 + len(payload)) + payload
    datagram = with_checksum(datagram, 6, _pseudo_header(src, dst, UDP, len(datagram)))
    return ip(src_mac, dst_mac, src, dst, UDP, datagram)


def icmp(src_mac, dst_mac, src, dst, kind, body, code=0, hops=64):
    """ICMP or ICMPv6, by the addresses. `body` follows the checksum."""
    message = struct.pack("!BB2x", kind, code) + body
    if ip_address(src).version == 4:
        return ip(src_mac, dst_mac, src, dst, ICMP, with_checksum(message, 2), hops)
    message = with_checksum(message, 2, _pseudo_header(src, dst, ICMPV6, len(message)))
    return ip(src_mac, dst_mac, src, dst, ICMPV6, message, hops)


def arp(src_mac, src, dst, reply_to_mac=None):
    """A request, or with `reply_to_mac` a reply."""
    body = struct.pack("!HHBBH", 1, IPV4, 6, 4, 2 if reply_to_mac else 1)
    body += mac_bytes(src_mac) + ip_address(src).packed
    body += (mac_bytes(reply_to_mac) if reply_to_mac else bytes(6)) + ip_address(dst).packed
    return ethernet(src_mac, reply_to_mac or BROADCAST, ARP, body)


def ether_type(frame):
    return int.from_bytes(frame[12:14], "big")


def parse(frame):
    """The Packet in an IPv4 or IPv6 frame, else None. Its payload starts at the L4 header."""
    packet = frame[14:]
    if ether_type(frame) == IPV4:
        src, dst, protocol = packet[12:16], packet[16:20], packet[9]
        payload = packet[(packet[0] & 15) * 4 : int.from_bytes(packet[2:4], "big")]
    elif ether_type(frame) == IPV6:
        src, dst, protocol = packet[8:24], packet[24:40], packet[6]
        payload = packet[40 : 40 + int.from_bytes(packet[4:6], "big")]
    else:
        return None
    macs = frame[:6].hex(":"), frame[6:12].hex(":")
    return Packet(*macs, str(ip_address(src)), str(ip_address(dst)), protocol, payload)


def carries(protocol):
    """A test for FramePort.expect."""
    return lambda frame: (packet := parse(frame)) is not None and packet.protocol == protocol
