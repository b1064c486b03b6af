"""Stock programs, and the kernel's TCP through them, while the adapter fails."""

import time

import pytest
from harness.wait import wait_until

STATED_DEADLINE = 5

pytestmark = pytest.mark.default_deadlines


def recovery(program):
    return program.telemetry("/net_ib/recovery,0")


def wait_state(program, state):
    program.wait_until(lambda: recovery(program)["state"] == state, f"the state {state}")


def resources(subnet, host):
    (found,) = [entry for entry in subnet.status()["hosts"] if entry["name"] == host]
    return {name: count for name, count in found["resources"].items() if count}


def wait_for_load(program):
    program.wait_counter("opackets", program.stats()["opackets"] + 500)


def test_a_wedge_under_iperf3_is_reported_survived_and_does_not_hold_up_exit(lab, subnet, path):
    left = lab.tap_host("h1", "10.0.0.1/24", devargs=f"path={path}")
    right = lab.tap_host("h2", "10.0.0.2/24")
    victim = left.testpmd
    lab.spawn(*right.inside("iperf3", "--server", "--forceflush")).wait_for("listening")
    client = lab.spawn(*left.inside("iperf3", "--client", "10.0.0.2", "--time", 600))
    wait_for_load(victim)

    subnet.fault("h1", "wedge")
    assert victim.wait_counter("ib_mbufs_quarantined", 1) >= 256
    # None of these would return if it asked the adapter.
    assert recovery(victim)["state"] == "wedged"
    assert victim.xstats()["ib_wedged"] == 1
    assert "wedged" in victim.telemetry("/net_ib/info,0")["link_down_reason"]
    assert "Link status: down" in victim.cmd("show port info 0")
    assert "RX-packets" in victim.cmd("show port stats 0")
    assert right.testpmd.link_up()

    subnet.fault("h1", "unwedge")
    wait_state(victim, "running")
    assert victim.xstats()["ib_mbufs_quarantined"] == 0
    wait_for_load(victim)
    assert client.running, "the TCP connection must outlive the wedge"

    subnet.fault("h1", "wedge")
    start = time.monotonic()
    victim.quit()
    assert time.monotonic() - start < STATED_DEADLINE
    assert "stay in quarantine" in victim.log
    subnet.fault("h1", "unwedge")
    wait_until(lambda: not resources(subnet, "h1"), "the adapter's resources to go")


def test_testpmd_on_mlx4_needs_no_help_after_any_fault(lab):
    subnet = lab.up("--hca", "mlx4")
    victim = lab.testpmd("h1", "ip=10.0.0.1/24",
                         options=["--tx-ip=10.0.0.1,10.0.0.2"])
    peer = lab.frame_port("h2", "ip=10.0.0.2/24")
    for count, fault in enumerate(["fatal", "cq-overrun", "stall"], start=1):
        subnet.fault("h1", fault)
        victim.wait_until(lambda: victim.log.count("net_ib0: recovered") == count, "a recovery")
        victim.wait_link()
        victim.send(4, arrived=lambda: peer.stats()["ipackets"])
    victim.quit()
    assert victim.log.count("error recovering event") == 3
    assert victim.log.count("error recovery successful event") == 3
    wait_until(lambda: not resources(subnet, "h1"), "the adapter's resources to go")
