"""The suites of DPDK's own dpdk-test that use whatever port they find."""

import re

import pytest
from harness import run
from harness.dpdk import eal_arguments, net_ib


def dpdk_test(lab, suite):
    """What dpdk-test prints."""
    # The event adapter's suites make a pool of half a million mbufs.
    eal = eal_arguments(lab.unique("dpdk-test"), [net_ib()], memory=["--no-huge", "-m", "2560"])
    result = run(*lab.subnet.on("h1", "dpdk-test", *eal), env=lab.subnet.env, timeout=600,
                 input=f"{suite}\nquit\n", check=False)
    if "Command not found" in result.stdout:
        pytest.skip(f"this DPDK has no {suite}")
    assert "Test OK" in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def test_pmd_perf_loops_packets_back_and_finds_them_all_at_the_end(lab):
    # It forwards as many as the link carries in two seconds, so the link is the slowest.
    partitions = lab.folder / "partitions.conf"
    partitions.write_text("Default=0x7fff,ipoib,rate=2:ALL=full;\n")
    lab.up("--rate", "1xSDR", "--partitions", partitions)
    output = dpdk_test(lab, "pmd_perf_autotest")
    assert int(re.search(r"(\d+) packet,", output)[1]) > 1_000_000


@pytest.mark.parametrize("suite", ["event_eth_rx_adapter_autotest",
                                   "event_eth_rx_intr_adapter_autotest", "ethdev_api"])
def test_suite_passes(lab, suite):
    lab.up()
    output = dpdk_test(lab, suite)
    assert re.search(r"Tests Failed : +0", output) and re.search(r"Tests (Passed|Succeeded) : +[1-9]", output)
