"""Multicast under the real OpenSM."""

import time
from ipaddress import ip_address

import pytest
from harness import frames, tshark
from ipoib_hosts import Host

GROUP = "239.129.2.3"
GROUP_MGID = "ff12:401b:ffff::f81:203"


def groups_in_turn(count):
    return [str(ip_address("239.1.0.0") + number) for number in range(count)]


def test_group_without_listeners_is_quiet_until_one_comes(lab, subnet):
    sender, listener = Host(lab, "h1"), Host(lab, "h2")
    log_before = sender.port.log
    capture = lab.capture()
    start = time.monotonic()
    for batch in range(1, 21):
        for _ in range(50):
            sender.send(GROUP)
        sender.port.wait_counter("tx_no_listeners", 50 * batch)
    asked = f"infiniband.mcmemberrecord.mgid == {GROUP_MGID} and infiniband.mad.method == 2"
    assert 1 <= len(tshark(capture.stop(), asked)) <= 5 + 4 * (time.monotonic() - start)
    assert GROUP not in sender.port.log[len(log_before):]

    listener.report(GROUP)
    sender.reach(listener, GROUP)
    (group,) = [each for each in subnet.status()["groups"] if each["mgid"] == GROUP_MGID]
    assert {each["host"]: each["join_state"] for each in group["members"]} == {"h1": 4, "h2": 1}


@pytest.mark.parametrize("limit", ["s1:max-groups=12", "h1:max-groups=12"], ids=["sm", "adapter"])
def test_running_out_of_groups_is_named_and_retried(lab, limit):
    lab.up("--set", limit)
    host, peer = Host(lab, "h1", "leave_groups=1"), Host(lab, "h2")
    groups = groups_in_turn(12)
    host.report(groups[0])
    host.wait_group(groups[0])
    for group in groups[1:]:
        host.report(group)
    host.wait_group(groups[-1], "exhausted")
    host.port.wait_for("out of multicast groups")
    host.dropped("tx_no_group", host.datagram(groups[-1], b"nowhere"))
    peer.deliver(host, host.ip4)
    peer.reach(host, groups[0])

    for group in groups[:-1]:
        host.report(group, joining=False)
    peer.reach(host, groups[-1])


@pytest.mark.parametrize("leave_groups", ["auto", "0"])
def test_eleven_hundred_groups_in_turn(lab, subnet, leave_groups):
    host, peer = Host(lab, "h1", f"leave_groups={leave_groups}"), Host(lab, "h2")
    groups = groups_in_turn(1100)
    for start in range(0, len(groups), 50):
        batch = groups[start : start + 50]
        for group in batch:
            host.report(group)

        def settled():
            states = {each["address"]: each["state"] for each in host.listing("groups")}
            return all(states.get(group, "joining") != "joining" for group in batch)

        host.port.wait_until(settled, "an answer to each join")
        for group in batch:
            host.report(group, joining=False)

    host.port.wait_until(lambda: len(host.listing("groups")) == 4, "the groups to be forgotten")
    assert ("out of multicast groups" in host.port.log) == (leave_groups == "0")
    if leave_groups == "auto":
        host.port.wait_until(lambda: len(subnet.status()["groups"]) < 10, "the groups to go")
    peer.deliver(host, host.ip4)
    peer.reach(host, "ff02::1")


@pytest.mark.parametrize("consolidate", ["FALSE", "TRUE"])
def test_five_hundred_ipv6_neighbours_resolve(lab, consolidate):
    subnet = lab.up("--sm-option", f"consolidate_ipv6_snm_req={consolidate}")
    addresses = [f"fd00::1:{number:x}" for number in range(500)]
    crowd = Host(lab, "h2", *(f"ip={address}/64" for address in addresses))
    crowd.port.wait_until(
        lambda: all(each["state"] == "joined" for each in crowd.listing("groups")), "500 joins"
    )
    # Only now, so that it has to ask for them.
    crowd.wait_until_announced()
    host = Host(lab, "h1")
    assert len(host.listing("neighbours")) < 500

    for address in addresses:
        host.send(address)

    def arrived():
        packets = map(frames.parse, crowd.port.received)
        return {each.dst for each in packets if each and each.protocol == frames.UDP}

    crowd.port.wait_until(lambda: arrived() == set(addresses), lambda: f"500: {len(arrived())}")
    mlids = {each["mlid"] for each in subnet.status()["groups"] if ":1:ff01:" in each["mgid"]}
    assert len(mlids) == (1 if consolidate == "TRUE" else 500)


def test_the_last_process_of_a_port_leaves_and_a_reset_does_not(lab, subnet):
    def members(mgid=GROUP_MGID):
        groups = [each for each in subnet.status()["groups"] if each["mgid"] == mgid]
        return {each["host"]: each["join_state"] for group in groups for each in group["members"]}

    first = Host(lab, "h1", f"group={GROUP}")
    second = Host(lab, "h1", f"group={GROUP}", "id=1", number=3)
    sender = Host(lab, "h2")
    sender.reach(second, GROUP)
    first.wait_group(GROUP)
    first.port.quit()
    assert members() == {"h1": 1, "h2": 4}

    capture = lab.capture()
    subnet.fault("h1", "cq-overrun")
    second.port.wait_counter("ib_resets", 1)
    sender.reach(second, GROUP)
    assert not tshark(capture.stop(), "infiniband.mad.method == 0x15")

    second.port.quit()
    assert members() == {}
    assert "h1" in members("ff12:401b:ffff::ffff:ffff")


def test_two_processes_share_a_port_and_one_leaves_the_other_its_groups(lab, subnet, path):
    first = Host(lab, "h1", f"group={GROUP}", f"path={path}")
    peer = Host(lab, "h2")
    peer.reach(first, GROUP)
    marks = [peer.send(GROUP), peer.send(first.ip4)]

    second = Host(lab, "h1", f"group={GROUP}", f"path={path}", "id=1", number=3)
    marks += [peer.send(GROUP), peer.send(first.ip4)]
    assert first.mac != second.mac
    for sender, receiver in ((first, second), (second, first), (peer, second)):
        for dst in (receiver.ip4, receiver.ip6, GROUP, "ff02::1"):
            sender.reach(receiver, dst)
    own = first.send(GROUP)
    second.port.wait_until(lambda: second.got(own), "the other process's multicast")
    assert not first.got(own)

    second.port.quit()
    marks += [peer.send(dst) for dst in (GROUP, "10.0.0.255", "ff02::1", first.ip4)]
    first.port.wait_until(lambda: all(map(first.got, marks)), "every packet, at the first try")
