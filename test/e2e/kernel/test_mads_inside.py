"""Every class of MAD that ibpmd sends, through the real ib_umad."""

import pytest

from app_programs import SHELL, json_lines
from harness import BUILD
from harness.dpdk import net_ib
from harness.linux_peer import LINUX_HOST

MAD_PROBE = BUILD / "test/mad/mad-probe"
OURS = BUILD / "test/guest/mad-echo"
KERNELS = BUILD / "test/guest/kernel-probe"
TRAFFIC_COUNTERS = "xmit_data", "rcv_data", "xmit_packets", "rcv_packets"
SIZES = 216, 300, 60000


@pytest.fixture(scope="module")
def lids(booted_kernel):
    status = booted_kernel.subnet.status()
    return {node["name"]: node["lid"] for node in status["hosts"] + status["switches"]}


@pytest.mark.parametrize("query, records", [
    ("NodeInfo {h3}", 1),
    ("NodeInfo {h2}", 1),
    ("NodeInfo 0", 1),
    ("PortInfo 0,1,3 1", 1),
    # The switch's port to h6, where nothing runs: its error counters stand still.
    ("PortCounters {s1} 6", 1),
    ("PathRecord {h2} {h3}", 1),
    ("NodeRecord", 7),
    ("LinkRecord", 12),
    ("nodes-named nobody", 0),
])
def test_a_query_has_the_answer_that_it_has_on_the_simulator(guest, lids, query, records):
    words = query.format(**lids).split()

    def steady(output):
        return [line for line in output.splitlines() if not line.startswith(TRAFFIC_COUNTERS)]

    inside = guest.run(MAD_PROBE, *words).stdout
    assert inside.count("\n\n") == records
    assert steady(inside) == steady(guest.subnet.run(LINUX_HOST, MAD_PROBE, *words).stdout)


def test_the_shell_reads_the_fabric_beside_a_running_port(guest, lids):
    commands = "show counters json; sa nodes json; smp nodeinfo 0,1 json; show ib json"
    result = guest.run(SHELL, *guest.eal("shell", net_ib("ip=10.0.0.9/24")), "--", "-c", commands)
    counters, nodes, _, (port,) = json_lines(result)
    assert counters["xmit_packets"] > 0
    assert {node["lid"] for node in nodes} == set(lids.values())
    assert (port["lid"], port["device"]) == (lids[LINUX_HOST], guest.device())


@pytest.mark.parametrize("inside, outside", [(OURS, OURS), (KERNELS, OURS)],
                         ids=["our RMPP inside", "Linux's RMPP inside"])
@pytest.mark.parametrize("server_is_inside", [False, True], ids=["asking", "serving"])
def test_a_vendor_class_carries_every_length_both_ways(lab, guest, lids, inside, outside,
                                                       server_is_inside):
    if server_is_inside:
        guest.spawn(inside, "serve").wait_for("serving")
        result = lab.subnet.run("h1", outside, "ask", lids[LINUX_HOST])
    else:
        lab.spawn(outside, "serve", host="h1").wait_for("serving")
        result = guest.run(inside, "ask", lids["h1"])
    assert result.stdout.splitlines() == [f"{asked} for {got}" for asked in SIZES for got in SIZES]
