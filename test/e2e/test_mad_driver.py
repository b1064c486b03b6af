"""The driver under a subnet manager that stops, moves, is slow, or changes the port."""

import itertools
import threading
import time

import pytest

from harness import frames, stays_true, wait_until
from harness.build import FRAME_PORT
from harness.dpdk import eal_arguments, net_ib
from harness.frame_port import FramePort

GROUP = "239.1.2.3"
GROUP_MAC = "01:00:5e:01:02:03"
BROADCAST_MGID = "ff12:401b:ffff::ffff:ffff"
GROUP_MGID = "ff12:401b:ffff::f01:203"
# The driver joins again every 15 s in any case. Sooner than this, it has followed an event.
BEFORE_THE_PERIODIC_JOIN = 10
serials = itertools.count()


def start(lab, number, devargs="", **more):
    port = lab.frame_port(f"h{number}", f"ip=10.0.0.{number}/24,{devargs}", **more)
    port.ip = f"10.0.0.{number}"
    return port


def datagram(sender, to, payload):
    """To the MAC address that an application would have in its ARP cache, once and for all."""
    mac = {GROUP: GROUP_MAC, "10.0.0.255": frames.BROADCAST}.get(to) or frames.neighbour_mac(to)
    return frames.udp(frames.ANY_MAC, mac, sender.ip, to, payload)


def reaches(sender, receiver, to=None, timeout=30):
    """Sends until a packet arrives, and returns the frame."""
    mark = b"probe %08d" % next(serials)
    seen = len(receiver.received)

    def arrived():
        sender.send(datagram(sender, to or receiver.ip, mark))
        return next((frame for frame in receiver.received[seen:] if mark in frame), None)

    return wait_until(arrived, f"a packet from {sender.ip} to {to or receiver.ip}", timeout)


class Stream:
    """Numbered packets, a few hundred a second, for as long as the `with` block lasts."""

    def __init__(self, sender, receiver, to=None):
        self.sender, self.receiver, self.to = sender, receiver, to or receiver.ip
        self.mark = b"stream %08d " % next(serials)
        self.sent = 0
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        while not self._ending.wait(0.004):
            self.sender.send(datagram(self.sender, self.to, self.mark + b"%08d" % self.sent))
            self.sent += 1

    def __enter__(self):
        reaches(self.sender, self.receiver, self.to)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._ending.set()
        self._thread.join()

    def arrived(self):
        return [int(frame[-8:]) for frame in self.receiver.received if self.mark in frame]

    def flows(self, count=50):
        """Waits until that many of the packets sent from now on have arrived."""
        first = self.sent
        wait_until(lambda: sum(number >= first for number in self.arrived()) >= count,
                   f"the stream from {self.sender.ip} to {self.to}")

    def lost_nothing(self):
        wait_until(lambda: len(self.arrived()) >= self.sent,
                   lambda: f"all {self.sent} packets; {len(self.arrived())} came")
        return self.arrived() == list(range(self.sent))


def host(subnet, name):
    return next(each for each in subnet.status()["hosts"] if each["name"] == name)


def group(subnet, mgid):
    return next((each for each in subnet.status()["groups"] if each["mgid"] == mgid), None)


def members(subnet, mgid):
    found = group(subnet, mgid) or {"members": []}
    return {member["host"] for member in found["members"] if member["join_state"] & 1}


def test_flows_lose_nothing_without_an_sm_and_groups_return_with_their_new_mlid(lab):
    subnet = lab.up("--hosts", 3)
    # Its groups take the low MLIDs, and do not come back after the restart.
    squatter = start(lab, 3, ",".join(f"group=239.9.9.{n}" for n in range(1, 9)))
    wait_until(lambda: all(members(subnet, f"ff12:401b:ffff::f09:90{n}") for n in range(1, 9)),
               "the squatter's groups")
    one, two = start(lab, 1), start(lab, 2, f"group={GROUP}")
    wait_until(lambda: "h2" in members(subnet, GROUP_MGID), "the join")
    old_mlid = group(subnet, GROUP_MGID)["mlid"]
    assert old_mlid > 0xC008
    squatter.quit()  # Only now, because it leaves its groups, and that frees their MLIDs.

    with Stream(one, two) as there, Stream(two, one) as back, Stream(one, two, GROUP) as multicast:
        multicast.flows()
        subnet.sm("stop")
        for stream in there, back, multicast:
            stream.flows(300)
        subnet.sm("start")
        wait_until(lambda: "h2" in members(subnet, GROUP_MGID), "the group to be joined again")
        assert group(subnet, GROUP_MGID)["mlid"] != old_mlid
        multicast.flows()
        subnet.sm("restart")
        multicast.flows()
    assert there.lost_nothing() and back.lost_nothing()
    assert one.xstats()["ib_resets"] == two.xstats()["ib_resets"] == 0


def restart(subnet):
    subnet.sm("restart")


def fail_over(subnet):
    subnet.sim("sm", "stop", "s1")
    wait_until(lambda: [sm["state"] for sm in subnet.status()["sms"]] == ["master"],
               "the standby to take over", timeout=90)


def change_lid(subnet):
    before = host(subnet, "h1")["lid"]
    subnet.fault("h1", "lid-change")
    assert host(subnet, "h1")["lid"] != before


@pytest.mark.parametrize("upset", [restart, fail_over, change_lid])
def test_new_neighbours_and_broadcast_work_again_unasked(lab, upset, record_property):
    subnet = lab.up("--hosts", 4, *(["--standby-sm", "h4"] if upset is fail_over else []))
    one, two, stranger = (start(lab, number) for number in (1, 2, 3))
    reaches(one, two, "10.0.0.255")
    upset(subnet)
    ready = time.monotonic()
    # First, because a switch may still forward by the old SM's tables.
    wait_until(lambda: members(subnet, BROADCAST_MGID) >= {"h1", "h2", "h3"},
               "every host to join again", BEFORE_THE_PERIODIC_JOIN)
    reaches(one, two, "10.0.0.255", BEFORE_THE_PERIODIC_JOIN)
    reaches(two, one, "10.0.0.255", BEFORE_THE_PERIODIC_JOIN)
    reaches(one, stranger, timeout=BEFORE_THE_PERIODIC_JOIN)
    reaches(stranger, one, timeout=BEFORE_THE_PERIODIC_JOIN)
    seconds = round(time.monotonic() - ready, 3)
    record_property("seconds_after_the_sm_was_ready", seconds)
    print(f"{upset.__name__}: working {seconds} s after the SM was ready")


def test_the_sm_is_followed_from_a_service_lcore_as_from_the_control_thread(lab):
    subnet = lab.up()
    threaded = start(lab, 2)
    serviced = lab.dpdk("h1", FRAME_PORT, "ip=10.0.0.1/24", options=[0, 1500], kind=FramePort,
                        lcores=2, eal=["-s", "0x2"])
    serviced.ip = "10.0.0.1"
    wait_until(lambda: serviced.telemetry("/net_ib/info,0")["mad"] == "service", "the service")
    assert threaded.telemetry("/net_ib/info,0")["mad"] == "thread"
    subnet.sm("restart")
    wait_until(lambda: members(subnet, BROADCAST_MGID) == {"h1", "h2"}, "both to join again")
    reaches(serviced, threaded)
    reaches(threaded, serviced)


def test_hosts_that_start_under_a_slow_and_lossy_sa_all_come_up(lab):
    numbers = range(1, 7)
    subnet = lab.up("--hosts", len(numbers))
    for number in numbers:
        subnet.fault(f"h{number}", "mad-delay", 5000)
        subnet.fault(f"h{number}", "mad-loss", 0.5)
    began = time.monotonic()
    ports = [start(lab, number, link=False) for number in numbers]
    for port in ports:
        port.wait_counter("mad_retries", 2)
    # Nothing tells the hosts that the SA is better.
    for number in numbers:
        subnet.fault(f"h{number}", "mad-loss", 0)
        subnet.fault(f"h{number}", "mad-delay", 0)
    sent = [host(subnet, f"h{number}")["counters"]["mads_sent"] for number in numbers]
    assert max(sent) < 20 + 10 * (time.monotonic() - began), "retries must back off"
    for port in ports:
        port.wait_link()
        assert port.xstats()["ib_resets"] == 0
    for port in ports[1:]:
        reaches(port, ports[0])


def test_a_port_stops_and_closes_while_its_join_is_never_answered(lab):
    subnet = lab.up()
    testpmd = lab.testpmd("h1", "ip=10.0.0.1/24")
    subnet.fault("h1", "mad-loss", 1)
    before = testpmd.xstats()
    testpmd.cmd(f"mcast_addr add 0 {GROUP_MAC}")
    testpmd.wait_counter("mad_retries", before["mad_retries"] + 1)
    testpmd.cmd("port stop 0")
    after = testpmd.xstats()
    assert after["mad_cancelled"] > before["mad_cancelled"]
    assert after["ib_mbufs_held"] == after["ib_mbufs_quarantined"] == 0
    stays_true(lambda: testpmd.xstats() == after, "the join has ended, and ends no more", 1)
    testpmd.cmd("port close 0")
    wait_until(lambda: not any(host(subnet, "h1")["resources"].values()), "all to be released")


def test_traffic_resumes_after_our_lid_and_then_the_peers_changes(lab, path):
    subnet = lab.up()
    one, two = start(lab, 1, f"path={path}"), start(lab, 2, f"path={path}")
    with Stream(one, two) as there, Stream(two, one) as back:
        for name in "h1", "h2":
            before = host(subnet, name)["lid"]
            subnet.fault(name, "lid-change")
            assert host(subnet, name)["lid"] != before
            there.flows()
            back.flows()
    # Nothing that an ARP cache holds has changed.
    assert frames.parse(reaches(one, two)).src_mac == frames.neighbour_mac(one.ip)
    assert frames.parse(reaches(two, one)).src_mac == frames.neighbour_mac(two.ip)


def test_the_link_follows_a_flap_and_traffic_resumes(lab):
    subnet = lab.up()
    # The group goes with its only listener. Traps tell the sender, sooner than its periodic join.
    one, two = start(lab, 1, "traps=1"), start(lab, 2, f"group={GROUP}")
    with Stream(one, two) as there, Stream(two, one) as back, Stream(one, two, GROUP) as multicast:
        subnet.fault("h2", "link-down")
        two.wait_link(up=False)
        wait_until(lambda: not group(subnet, GROUP_MGID), "the SM to delete the group")
        subnet.fault("h2", "link-up")
        two.wait_link()
        for stream in there, back, multicast:
            stream.flows()
    assert one.xstats()["mad_served"] > 0


def test_data_and_mads_find_their_pkeys_by_value_when_the_table_is_reordered(lab):
    partitions = lab.folder / "partitions.conf"

    def put_first(first):
        names = {"Default": 0x7FFF, "Tenant": 0x11, "Other": 0x22}
        partitions.write_text("".join(
            f"{name}={key:#x},ipoib{',indx0' if name == first else ''} : ALL=full;\n"
            for name, key in names.items()))

    def table():
        return host(subnet, "h1")["devices"][0]["ports"][0]["pkeys"]

    put_first("Tenant")
    subnet = lab.up("--hosts", 3, "--partitions", partitions)
    old = table()
    assert old[0] == "0x8011"
    one, two, stranger = start(lab, 1), start(lab, 2, "pkey=0x8011"), start(lab, 3)
    with Stream(one, two) as there, Stream(two, one) as back:
        put_first("Other")
        subnet.sm("reload")
        wait_until(lambda: table()[0] == "0x8022", "the table to change")
        assert table().index("0x8011") != old.index("0x8011")
        there.flows()
        back.flows()
        put_first("Default")
        subnet.sm("reload")
        wait_until(lambda: table()[0] == "0xffff", "the default partition to move")
        there.flows()
        back.flows()
    reaches(one, stranger)  # It needs the SA, and shows that the partition is still the tenant's.


def test_a_virtual_function_works_without_qp0_or_issm_and_with_a_grh_on_everything(lab, path):
    subnet = lab.up("--hosts", 3, "--set=h1:grh-required,no-qp0,no-issm", "--set=h3:grh-required")
    function, plain, other = (start(lab, n, f"path={path},group={GROUP}") for n in (1, 2, 3))
    for peer in plain, other:
        for to in None, GROUP, "10.0.0.255":
            reaches(function, peer, to)
            reaches(peer, function, to)
    subnet.sm("restart")
    reaches(plain, function, GROUP)


@pytest.mark.parametrize("trait", ["forbidden", "no-umad", "umad-forbidden"])
def test_a_device_that_cannot_be_used_is_passed_over(lab, trait):
    subnet = lab.up("--set=h1:devices=2", f"--set=h1/mlx5_0:{trait}")
    reaches(start(lab, 1), start(lab, 2))
    first, second = host(subnet, "h1")["devices"]
    assert not any(first["resources"].values()) and second["resources"]["qps"] > 0


@pytest.mark.parametrize(
    ("trait", "words"),
    [("no-umad", ["/dev/infiniband/umad", "modprobe ib_umad"]),
     ("umad-forbidden", ["/dev/infiniband/umad0", "Permission denied", "setfacl"])],
)
def test_a_missing_or_forbidden_umad_node_is_named_with_the_fix(lab, trait, words):
    subnet = lab.up(f"--set=h1:{trait}")
    result = subnet.run("h1", "dpdk-testpmd", *eal_arguments("umad", [net_ib()]), check=False)
    assert [word for word in words if word not in result.output] == [], result.output
    assert not any(host(subnet, "h1")["resources"].values())
