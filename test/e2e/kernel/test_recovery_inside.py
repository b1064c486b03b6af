"""The real kernel takes the device away and brings it back, and the subnet manager fails over."""

import threading
from contextlib import contextmanager

from echoes import Caller, recovery, start_echo
from harness import wait_until
from harness.linux_peer import ADAPTER_CONTROL, KERNEL_NAME, LINUX_HOST


@contextmanager
def streaming(caller):
    done = threading.Event()

    def stream():
        while not done.wait(0.04):
            caller.send()

    thread = threading.Thread(target=stream)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def wait_for_more_answers(caller):
    enough = len(caller.port.received) + 10
    wait_until(lambda: len(caller.port.received) >= enough, "the stream's echoes")


def wait_recovered(echo, times):
    echo.wait_until(lambda: echo.log.count("net_ib0: recovered") >= times, f"recovery {times}")


def device_of(program):
    return program.telemetry("/net_ib/info,0")["device"]


def descriptors(guest, program):
    return len(guest.sh(f"ls /proc/{program.pid}/fd").split())


def test_the_device_is_unregistered_under_traffic_and_returns_under_udev_s_name(lab, guest):
    name = guest.device()
    assert name.startswith("ibp"), "udev must have named the device after its PCI slot"
    caller, echo = Caller(lab, 1), start_echo(guest)
    caller.reach()
    held = descriptors(guest, echo)

    with streaming(caller):
        for fatal_first in False, True:
            wait_for_more_answers(caller)
            since = len(echo.log)
            guest.remove_adapter(fatal_first)
            away = echo.wait_for("is away", since)
            echo.wait_link(up=False)
            assert recovery(echo)["state"] != "running"
            guest.add_adapter()
            echo.wait_for("net_ib0: recovered", away.end())
        wait_for_more_answers(caller)
    caller.reach()
    caller.exchange(50)
    assert guest.device() == name
    assert recovery(echo)["state"] == "running"
    # Between the fatal error and the removal the port may open the device, or even recover. The
    # removal is then a third fault.
    recoveries = echo.log.count("net_ib0: recovered")
    assert 2 <= echo.log.count("net_ib0: recovering") == recoveries <= echo.xstats()["ib_resets"] <= 3
    assert descriptors(guest, echo) == held


def test_udev_renames_the_device_only_after_the_port_has_opened_it(lab, guest):
    name = guest.device()
    caller, echo = Caller(lab, 1), start_echo(guest)
    guest.change("udevadm control --stop-exec-queue", undo="udevadm control --start-exec-queue")
    guest.remove_adapter()
    guest.sh(f"echo add >{ADAPTER_CONTROL}")
    wait_recovered(echo, 1)
    assert device_of(echo) == guest.device() == KERNEL_NAME

    guest.sh("udevadm control --start-exec-queue; udevadm settle; start-ib0")
    assert guest.device() == name
    # The port reads its P_Keys again, from a device whose folder in sysfs has moved.
    lab.subnet.fault(LINUX_HOST, "link-down")
    echo.wait_link(up=False)
    lab.subnet.fault(LINUX_HOST, "link-up")
    echo.wait_link()
    caller.reach()
    # And it opens that device again, which libibverbs still lists under the first name.
    recoveries = echo.log.count("net_ib0: recovered")
    guest.sh(f"echo fatal >{ADAPTER_CONTROL}")
    wait_recovered(echo, recoveries + 1)
    caller.reach()
    assert device_of(echo) == name


def test_the_port_closes_while_the_device_is_away(guest):
    echo = start_echo(guest)
    guest.remove_adapter()
    echo.wait_link(up=False)
    echo.quit()  # It fails unless every mbuf is back in the pool.
    assert "quarantine" not in echo.log


def test_the_standby_sm_takes_over_at_opensm_s_default_timing(lab, guest):
    """For 40 s nobody answers the joins of 20 groups: more than a new kernel lets wait."""
    subnet, groups = lab.subnet, [f"239.7.0.{number}" for number in range(1, 21)]
    subnet.sim("sm", "start", "h5", "--priority", 1)
    known, stranger = Caller(lab, 1), Caller(lab, 3)
    echo = start_echo(guest, ",".join(f"group={group}" for group in groups))
    known.reach()

    def joined():
        return [group["mgid"] for group in subnet.status()["groups"]
                if "::f07:" in group["mgid"]
                and LINUX_HOST in [member["host"] for member in group["members"]]]

    wait_until(lambda: len(joined()) == len(groups), "the first joins")
    subnet.sim("sm", "stop", "s1")
    known.exchange(20)  # The switches keep their tables.
    wait_until(lambda: [sm["state"] for sm in subnet.status()["sms"]] == ["master"],
               "the standby to take over", timeout=180)

    wait_until(lambda: len(joined()) == len(groups), lambda: f"all joins; there are {joined()}")
    stranger.reach()
    known.reach()
    counters = echo.xstats()
    assert counters["mad_retries"] > 16, "the outage must have left requests unanswered"
    assert counters["ib_resets"] == 0
