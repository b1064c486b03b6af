"""Our requests against Linux's, byte for byte.

Linux and then ibpmd do the same things from the same port, with the same addresses. Each field in
DIFFERENCES is explained in docs/linux-peer.md.
"""

from ipaddress import ip_address

import pytest
from harness import SOURCE, frames, wait_until
from harness.capture import broken_packets
from harness.dissector import ARP, JOIN, ND, PATH, find, packed
from harness.lab import Lab
from harness.linux_peer import BLUE_PKEY, LINUX_HOST, bracketed, ip_devargs

pytest_plugins = "harness.linux_peer"

SUBJECT = {4: "10.1.0.2", 6: "fd01::2"}
WITNESS = {4: "10.1.0.1", 6: "fd01::1"}
GROUP = "239.131.2.3"
BLUE = f"pkey={BLUE_PKEY:#x}"
TO_GROUP = {"DestQP": "00ffffff"}


def join_of(mgid):
    return JOIN, {"Method": "02", "Attribute": "00380000", "MGID": packed(mgid)}


# Each message's layout, and the fields by which it is found.
MESSAGES = {
    "ARP request": (ARP, {**TO_GROUP, "OPER": "0001", "TPA": packed(WITNESS[4])}),
    "ARP reply": (ARP, {"OPER": "0002", "TPA": packed(WITNESS[4])}),
    "solicitation": (ND, {**TO_GROUP, "ND.Type": "87", "Target": packed(WITNESS[6])}),
    "advertisement": (ND, {"ND.Type": "88", "IP.Destination": packed(WITNESS[6])}),
    "broadcast join": join_of(f"ff12:401b:{BLUE_PKEY:x}::ffff:ffff"),
    "IPv4 join": join_of(f"ff12:401b:{BLUE_PKEY:x}::f83:203"),
    "IPv6 join": join_of(f"ff12:601b:{BLUE_PKEY:x}::1:ff00:2"),
    "send-only join": join_of(f"ff12:601b:{BLUE_PKEY:x}::1:ff00:1"),
    "path query": (PATH, {"Method": "01", "Attribute": "00350000", "P_Key": f"{BLUE_PKEY:x}"}),
}

# These number a sender's packets and requests, so they may or may not be equal.
SERIAL = {"PSN", "TID"}
OWN_QP = {"SrcQP", "QPN", "Flags"}
DIFFERENCES = {
    "ARP request": OWN_QP,
    "ARP reply": OWN_QP,
    "solicitation": OWN_QP | {"Checksum"},
    "advertisement": OWN_QP | {"Checksum"},
    "send-only join": {"Scope-JoinState"},
}


def messages_in(path, lid):
    """The first of each of MESSAGES that the port sent."""
    found = {name: find(path, layout, {**key, "SLID": f"{lid:04x}"})
             for name, (layout, key) in MESSAGES.items()}
    return {name: packets[0].fields for name, packets in found.items() if packets}


def question_and_record(witness, capture, lid):
    """The witness asks for the subject's addresses, until all of MESSAGES have been seen."""
    mac = witness.mac()
    body = bytes(4) + ip_address(SUBJECT[6]).packed + b"\1\1" + frames.mac_bytes(mac)

    def missing():
        return MESSAGES.keys() - messages_in(capture.path, lid).keys()

    def ask():
        witness.send(frames.arp(mac, WITNESS[4], SUBJECT[4]),
                     frames.icmp(mac, "33:33:ff:00:00:02", WITNESS[6], "ff02::1:ff00:2", 135, body,
                                 hops=255))

    wait_until(lambda: ask() or not missing(), missing)
    assert not broken_packets(capture.stop())
    return messages_in(capture.path, lid)


@pytest.fixture(scope="module")
def recorded(booted_guest):
    """Linux's messages, and ours."""
    linux, lab = booted_guest, Lab()
    lab.subnet = linux.subnet
    lid = linux.lid()
    with lab.cleanup:
        # It keeps the groups alive, so that their MLIDs are the same for both.
        witness = lab.frame_port("h3", f"{BLUE},{ip_devargs(WITNESS)},group=ff02::1:ff00:2")
        # Six announcements of each address. Whoever overheard one would have no need to ask.
        witness.wait_counter("tx_control_packets", 12)

        with linux.undo:
            capture = lab.capture()
            linux.add_child(SUBJECT)
            linux.sh(f"ip address add {GROUP}/32 dev blue autojoin")
            for address in WITNESS.values():
                linux.sh(f"echo question | socat -u - UDP-SENDTO:{bracketed(address)}:9")
                witness.expect(frames.carries(frames.UDP))
            theirs = question_and_record(witness, capture, lid)

        capture = lab.capture()
        port = lab.frame_port(LINUX_HOST, f"{BLUE},{ip_devargs(SUBJECT)},group={GROUP}")
        for version in 4, 6:
            port.send(frames.udp(port.mac(), frames.ANY_MAC, SUBJECT[version], WITNESS[version],
                                 b"question"))
            witness.expect(frames.carries(frames.UDP))
        return theirs, question_and_record(witness, capture, lid)


@pytest.mark.parametrize("name", MESSAGES)
def test_our_message_differs_from_linux_s_only_where_the_manual_says(recorded, name):
    theirs, ours = (messages[name] for messages in recorded)
    differing = {field: (theirs.get(field), ours.get(field)) for field in {*theirs, *ours} - SERIAL
                 if theirs.get(field) != ours.get(field)}
    assert differing.keys() == DIFFERENCES.get(name, set()), differing

    manual = (SOURCE / "docs/linux-peer.md").read_text()
    assert not [field for field in {*differing, *SERIAL} if f"`{field}`" not in manual]


def test_the_fields_that_differ_by_choice_have_the_values_that_the_manual_gives(recorded):
    assert [side["ARP request"]["Flags"] for side in recorded] == ["80", "00"]
    assert [side["send-only join"]["Scope-JoinState"][1] for side in recorded] == ["8", "4"]
