"""Bad input gets one clear message with the cause and the fix, a failed probe, and no leak."""

import functools
import operator
import os
import re

import pytest
from harness import frames, run, stays_true, wait_until
from harness.dpdk import eal_arguments, net_ib

HOSTS = [
    "--hosts=6",
    "--set=h2:ethernet",
    "--set=h3:devices=0",
    "--set=h4:forbidden",
    "--set=h5:umad-forbidden",
    "--set=h6:no-umad",
]
# The host, the device arguments, and what the message must say.
REFUSALS = {
    "unknown_argument": ("h1", "colour=red", ["unknown.*'colour'", "known.*pkey"]),
    "argument_without_value": ("h1", "ip", ["ip=", "expected.*ADDRESS/LENGTH"]),
    "malformed_address": ("h1", "ip=10.0.0.256/24", ["ip=10.0.0.256/24", "such as"]),
    "malformed_length": ("h1", "ip=10.0.0.1/33", ["ip=10.0.0.1/33", "such as"]),
    "unicast_group": ("h1", "group=10.0.0.1", ["group=10.0.0.1", "multicast"]),
    "unknown_path": ("h1", "path=fast", ["path=fast", "auto, direct or verbs"]),
    "invalid_pkey": ("h1", "pkey=0x8000", ["pkey=0x8000", "from 0x0001"]),
    "id_too_large": ("h1", "id=256", ["id=256", "0 to 255"]),
    "repeated_argument": ("h1", "id=1,id=2", ["id=", "twice"]),
    "no_such_device": ("h1", "dev=mlx5_9", ["no device mlx5_9", "present: mlx5_0"]),
    "no_such_port": ("h1", "port=2", ["port 2", "present: mlx5_0 port 1"]),
    "no_such_guid": ("h1", "dev=0x0002c90300abcdef", ["0x0002c90300abcdef", "present: mlx5_0"]),
    "ethernet_port": ("h2", "dev=mlx5_0", ["mlx5_0 port 1 is in Ethernet mode", "LINK_TYPE"]),
    "no_devices": ("h3", "", ["no InfiniBand devices", "load"]),
    "no_permission": ("h4", "", ["no permission.*/dev/infiniband/uverbs0", "access"]),
    "no_permission_for_umad": ("h5", "", ["/dev/infiniband/umad0", "root|access"]),
    "no_umad": ("h6", "", ["umad", "ib_umad"]),
}


def driver_messages(text):
    return re.findall(r"net_ib\d*: (.*)", text)


def assert_says_once(text, patterns):
    (message,) = driver_messages(text)
    assert [pattern for pattern in patterns if not re.search(pattern, message)] == [], message


def holdings(lab, host, testpmd):
    """Descriptors, threads, DPDK's heap, and the adapter's resources."""
    (status,) = [entry for entry in lab.subnet.status()["hosts"] if entry["name"] == host]
    return (
        len(os.listdir(f"/proc/{testpmd.pid}/fd")),
        len(os.listdir(f"/proc/{testpmd.pid}/task")),
        testpmd.telemetry("/eal/heap_info,0")["Alloc_count"],
        *status["resources"].values(),
    )


@pytest.fixture(scope="module")
def testpmd_on(module_lab):
    """One testpmd without ports for each host, which the tests try to attach to."""
    module_lab.up(*HOSTS)
    return functools.cache(module_lab.testpmd)


@pytest.mark.parametrize("case", REFUSALS)
def test_a_probe_is_refused_with_the_reason_and_leaks_nothing(module_lab, testpmd_on, case):
    host, devargs, patterns = REFUSALS[case]
    testpmd = testpmd_on(host)
    attach = f"port attach {net_ib(devargs)}"
    # Telemetry, libibverbs and the simulator each set something up on first use.
    assert not testpmd.telemetry("/ethdev/list")
    testpmd.cmd(attach)
    before = holdings(module_lab, host, testpmd)

    output = testpmd.cmd(attach)
    testpmd.cmd(attach, attach)

    assert_says_once(output, patterns)
    assert "Failed to attach port" in output
    assert not testpmd.telemetry("/ethdev/list")
    now = lambda: holdings(module_lab, host, testpmd)
    wait_until(lambda: all(map(operator.le, now(), before)), lambda: f"{now()} <= {before}")


def test_without_the_simulator_a_machine_with_no_adapter_is_told_so(lab):
    if os.path.isdir("/sys/class/infiniband") and os.listdir("/sys/class/infiniband"):
        pytest.skip("this machine has an RDMA device")
    arguments = eal_arguments("bare", [net_ib()])
    result = run("dpdk-testpmd", *arguments, env=lab.subnet.env, check=False)
    assert_says_once(result.output, ["no InfiniBand devices"])


def test_a_low_locked_memory_limit_is_named_with_how_to_raise_it(lab, path):
    lab.up("--enforce-memlock")
    limited = ["prlimit", "--memlock=65536"]
    testpmd = lab.testpmd("h1", f"path={path}", wrapper=limited, link=False)

    assert_says_once(testpmd.log, ["64 KiB", "ulimit -l"])
    assert testpmd.xstats()["ib_mbufs_held"] == 0
    testpmd.cmd("port close 0")
    assert not any(lab.subnet.status()["hosts"][0]["resources"].values())


def test_with_no_sm_the_link_is_down_says_why_and_comes_up_when_one_appears(lab, path):
    subnet = lab.up("--no-sm")
    options = ["--tx-ip=10.0.0.1,10.0.0.2"]
    sender = lab.testpmd("h1", f"ip=10.0.0.1/24,path={path}", options=options, link=False)
    receiver = lab.frame_port("h2", f"ip=10.0.0.2/24,path={path}", link=False)
    sender.wait_for("link down: no subnet manager.*opensm")
    stays_true(lambda: not sender.link_up(), "the link is down", 0.2)

    subnet.sm("start")

    sender.wait_link()
    receiver.wait_link()
    sender.send(1)
    receiver.expect(frames.carries(frames.UDP))
    assert sender.log.count("link down") == 1
    assert sender.xstats()["ib_resets"] == 0
