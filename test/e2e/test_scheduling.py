"""A process that is paused, or whose lcores are real-time."""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness.build import FRAME_PORT
from harness.frame_port import FramePort
from ipoib_hosts import Host


@contextmanager
def paused(program):
    os.kill(program.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(program.pid, signal.SIGCONT)


def driver_threads(program):
    tasks = Path(f"/proc/{program.pid}/task").iterdir()
    threads = [int(task.name) for task in tasks if (task / "comm").read_text().startswith("net_ib")]
    assert len(threads) == 2
    return threads


def test_a_pause_in_the_middle_of_a_command_is_no_wedge(lab, subnet):
    host, peer = Host(lab, "h1", "command_ms=4000", "watchdog_ms=4000"), Host(lab, "h2")
    subnet.fault("h1", "wedge")
    time.sleep(0.3)  # The port asks for its state every 250 ms.
    with paused(host.port):
        time.sleep(4)
    for _ in range(20):
        assert host.port.xstats()["ib_wedged"] == 0
    subnet.fault("h1", "unwedge")
    peer.deliver(host, host.ip4)
    assert host.port.xstats()["ib_resets"] == 0


@pytest.mark.parametrize("lcores", ["0@{0},1@{1}", "0@{1}"], ids=["none", "one"])
def test_with_few_spare_cpus_the_driver_s_threads_may_use_those_of_all_lcores(lab, subnet, lcores):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    first, second = cpus[:2]
    eal = ["--no-pci", "--no-huge", "-m", "128", "--no-shconf", "-d", "librte_net_ib.so",
           "--lcores", lcores.format(first, second), "--vdev", "net_ib0,command_ms=60000"]
    command = ["taskset", "-c", f"{first},{second}",
               *subnet.on("h1", "stdbuf", "-oL", FRAME_PORT, *eal, "--", 0, 1500)]
    port = lab.adopt(FramePort(command, lab.folder / "pinned.log", "pinned", subnet.env))
    port.wait_ready()
    assert [os.sched_getaffinity(thread) for thread in driver_threads(port)] == [{first, second}] * 2


def test_the_driver_s_threads_rise_above_a_real_time_lcore_that_starves_them(lab, subnet):
    host = Host(lab, "h1")
    try:
        os.sched_setscheduler(host.port.pid, os.SCHED_FIFO, os.sched_param(3))
    except PermissionError:
        pytest.skip("needs the right to use SCHED_FIFO")

    def outranked():
        # To the threads a pause is the same, and it takes no CPU from the rest of the machine.
        with paused(host.port):
            time.sleep(0.1)
        return [os.sched_getparam(each).sched_priority for each in driver_threads(host.port)] == [4, 4]

    host.port.wait_until(outranked, "the driver's threads to rise")
    peer = Host(lab, "h2")
    peer.deliver(host, host.ip4)
    assert host.port.xstats()["rx_answered"] > 0
