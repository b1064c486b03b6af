"""ibpmd beside the kernel's ib_ipoib on one port, and each following the other through changes."""

import threading
from contextlib import contextmanager

from harness import BUILD, frames, wait_until
from harness.dissector import JOIN, find, packed
from harness.dpdk import eal_arguments, net_ib
from harness.linux_peer import BLUE_PKEY, LINUX, LINUX_HOST, OURS, Tap, ip_devargs, on_link

pytest_plugins = "harness.linux_peer"

SENDER = {4: "10.0.0.3", 6: "fd00::3"}
GROUP = "239.132.0.1"
BROADCAST = "10.0.0.255"
MGIDS = {"ff12:401b:ffff::f84:1", "ff12:401b:ffff::ffff:ffff"}
REJOIN_PERIOD = 15
SET, DELETE = "02", "15"


class Sender:
    """A third host. It is in GROUP, so that the group outlives its other members."""

    def __init__(self, lab):
        self._port = lab.frame_port("h3", f"{ip_devargs(SENDER)},group={GROUP}")
        self._mac = self._port.mac()

    def send(self, address, text):
        mac = {GROUP: "01:00:5e:04:00:01", BROADCAST: frames.BROADCAST}.get(address, frames.ANY_MAC)
        self._port.send(frames.udp(self._mac, mac, SENDER[4], address, f"{text}\n".encode(),
                                   dst_port=7200))

    def reach(self, port, address, text):
        """Repeats a datagram until a frame port has it."""
        ending = f"{text}\n".encode()
        wait_until(lambda: self.send(address, text)
                   or any(frame.endswith(ending) for frame in port.received), text)

    def reach_socket(self, heard, address, text):
        wait_until(lambda: self.send(address, text) or text in heard(), f"{text} to {address}")

    @contextmanager
    def streaming(self, addresses):
        """Gives the list of texts sent so far."""
        sent, done = [], threading.Event()

        def stream():
            while not done.wait(0.02):
                for address in addresses:
                    sent.append(f"{address}#{len(sent)}")
                    self.send(address, sent[-1])

        thread = threading.Thread(target=stream)
        thread.start()
        try:
            yield sent
        finally:
            done.set()
            thread.join()


def request_times(capture, method, mgid, lid):
    """When the port asked the SA to set or delete its membership."""
    wanted = {"Attribute": "00380000", "Method": method, "MGID": packed(mgid), "SLID": f"{lid:04x}"}
    return [packet.time for packet in find(capture.path, JOIN, wanted)]


def test_starting_stopping_and_killing_ibpmd_takes_nothing_from_the_kernel(lab, linux):
    sender, heard = Sender(lab), linux.listen(7200, GROUP)
    addresses = [GROUP, BROADCAST, LINUX[4]]
    for address in addresses:
        sender.reach_socket(heard, address, f"hello-{address}")

    capture = lab.capture()
    with sender.streaming(addresses) as sent:
        for ending in "quit", "kill":
            port = lab.frame_port(LINUX_HOST, f"{ip_devargs(OURS)},group={GROUP}")
            for address in GROUP, BROADCAST, OURS[4]:
                sender.reach(port, address, f"hello-{address}")
            getattr(port, ending)()
            enough = len(sent) + 60
            wait_until(lambda: len(sent) >= enough, "more traffic")
    wait_until(lambda: sent[-1] in heard().split(), "the last datagram")
    arrived = [text for text in heard().split() if "#" in text]
    assert not set(sent) - set(arrived), linux.sh("grep ^Udp: /proc/net/snmp")
    assert len(arrived) == len(sent)
    capture.stop()
    for mgid in MGIDS:
        assert request_times(capture, SET, mgid, linux.lid())
        assert not request_times(capture, DELETE, mgid, linux.lid())


def test_ibpmd_and_the_kernel_reach_each_other_on_one_port(lab, linux):
    tap = Tap(lab, host=LINUX_HOST)
    tap.ping_full_mtu(LINUX[4])
    linux.ping_full_mtu(OURS[6])
    assert linux.neighbour(OURS[6])[4:].hex(":") in linux.sh("cat /sys/class/net/ib0/address")


def test_groups_that_the_kernel_leaves_are_ours_again_within_the_rejoin_period(lab, linux):
    sender = Sender(lab)
    linux.listen(7200, GROUP)
    linux.wait("grep -A4 :f84:1 /sys/kernel/debug/ipoib/ib0_mcg | grep 'complete: *yes'")
    lid, capture = linux.lid(), lab.capture()
    port = lab.frame_port(LINUX_HOST, f"{ip_devargs(OURS)},group={GROUP}")
    for mgid in MGIDS:  # The first three joins come sooner than the period, and would hide it.
        wait_until(lambda: len(request_times(capture, SET, mgid, lid)) >= 3, f"joins of {mgid}")

    linux.undo.callback(linux.wait_usable, "ib0")
    linux.change("ip link set ib0 down",
                 undo=f"ip link set ib0 up; ip address add {on_link(LINUX)[1]} dev ib0")
    for mgid in MGIDS:
        (left,) = wait_until(lambda: request_times(capture, DELETE, mgid, lid), f"leave of {mgid}")
        joins = wait_until(
            lambda: [time for time in request_times(capture, SET, mgid, lid) if time > left],
            f"our join of {mgid}")
        assert joins[0] - left < REJOIN_PERIOD + 1
    for address in GROUP, BROADCAST:
        sender.reach(port, address, f"after-{address}")


def test_both_users_of_a_port_have_their_groups_again_after_the_sm_restarts(lab, linux):
    sender, heard = Sender(lab), linux.listen(7200, GROUP)
    port = lab.frame_port(LINUX_HOST, f"{ip_devargs(OURS)},group={GROUP}")
    lab.subnet.sm("restart")
    for address in GROUP, BROADCAST:
        sender.reach(port, address, f"ours-{address}")
        sender.reach_socket(heard, address, f"kernel-{address}")


def test_linux_follows_us_through_an_adapter_reset(lab, linux, path):
    tap = Tap(lab, devargs=f"path={path}")
    for address in OURS.values():
        linux.ping(address)
    before = linux.neighbour(OURS[4])

    lab.subnet.fault("h3", "fatal")
    for address in OURS.values():  # Linux sends nothing meanwhile: the announcements must do it.
        wait_until(lambda: linux.neighbour(address) != before, f"a new QPN for {address}")
        assert linux.neighbour(address)[4:] == before[4:]
    for version in 4, 6:
        linux.ping(OURS[version])
        tap.ping(LINUX[version])
    assert tap.port.counters()["ib_resets"] == 1


def test_we_follow_linux_to_a_new_qpn_and_a_new_lid(lab, linux):
    ours, child = {4: "10.1.0.1", 6: "fd01::1"}, {4: "10.1.0.2", 6: "fd01::2"}
    tap = Tap(lab, ours, devargs=f"pkey={BLUE_PKEY:#x}")

    def exchange_pings():
        """Linux announces neither change, so it speaks first. Returns where it is now."""
        for version in 4, 6:
            linux.wait(f"ping -n -c1 -W1 {ours[version]}")
            tap.ping(child[version])
        return linux.sh("cat /sys/class/net/blue/address"), linux.lid()

    linux.add_child(child)
    first_address, first_lid = exchange_pings()
    linux.sh("ip link delete blue")
    linux.add_child(child)
    assert exchange_pings()[0] != first_address

    lab.subnet.fault(LINUX_HOST, "lid-change")
    wait_until(lambda: linux.lid() not in (0, first_lid), "a new LID")
    exchange_pings()


def test_linux_answers_the_shell_s_ping(lab, linux):
    eal = eal_arguments("shell", [net_ib(ip_devargs(OURS))])
    result = lab.subnet.run("h3", BUILD / "app/shell/ibpmd-shell", *eal, "--", "-c",
                            f"ping {LINUX[4]}; ping {LINUX[6]}")
    for address in LINUX.values():
        assert f"from {address}" in result.stdout
