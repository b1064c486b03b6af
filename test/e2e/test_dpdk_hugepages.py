"""What needs real hugepages: DPDK's memory modes, memory hot-plug and secondary processes."""

import re
import shutil

import pytest
from harness import BUILD, frames, run, tshark

US, PEER = "10.0.0.1", "10.0.0.2"


@pytest.fixture(scope="module")
def hugetlbfs(module_lab):
    return module_lab.hugepages(256)


@pytest.fixture(scope="module")
def peer(module_lab, hugetlbfs):
    module_lab.up()
    return module_lab.frame_port("h2", f"ip={PEER}/24")


@pytest.fixture
def start(module_lab, peer):
    """Starts a testpmd that returns UDP to its sender, and ends it after the test."""
    started = []

    def start_testpmd(memory, *options):
        started.append(module_lab.testpmd("h1", f"ip={US}/24", memory=memory, options=options))
        peer.wait_neighbour(US, started[-1])  # It knows the address from the last test.
        started[-1].start("5tswap")
        return started[-1]

    yield start_testpmd
    for testpmd in started:
        testpmd.quit()


def echo(peer, count=1):
    for number in range(count):
        payload = bytes([number]) * 1000  # Too long to be sent inline.
        peer.send(frames.udp(peer.mac(), frames.ANY_MAC, PEER, US, payload))
        assert frames.parse(peer.expect(frames.carries(frames.UDP))).payload[8:] == payload


def secondary(primary, program, *options):
    return [program, "--no-pci", "--file-prefix", primary.prefix, "-d", "librte_net_ib.so", *options]


@pytest.mark.parametrize("eal, options", [
    ([], []),
    (["--single-file-segments"], []),
    # By physical addresses the heap could be in pieces that are too small for testpmd.
    (["--legacy-mem", "-m", "128", "--iova-mode=va"], []),
    ([], ["--mp-alloc=xbuf"]),
    (["--iova-mode=va"], ["--mp-alloc=xmem"]),
    (["--iova-mode=va"], ["--mp-alloc=anon"]),
], ids=["dynamic", "single-file", "legacy", "pinned-buffers", "external-heap", "anonymous"])
def test_forwards_on_hugetlbfs(start, peer, hugetlbfs, eal, options):
    start([*hugetlbfs, *eal], *options)
    echo(peer, 3)


def test_forwards_in_memory(start, peer):
    start(["--in-memory"])
    echo(peer, 3)


def test_memory_that_comes_and_goes_is_followed(module_lab, hugetlbfs):
    result = run(BUILD / "test/ethdev/ethdev_test", "--on-hugepages", timeout=120)
    assert re.search(r"PASSED +\] [1-9]", result.stdout) and "SKIPPED" not in result.stdout


def test_an_adapter_that_answers_after_the_cleanup_finds_its_rings(module_lab, hugetlbfs):
    result = run(BUILD / "test/recovery/after_cleanup_test", *hugetlbfs, timeout=120)
    assert re.search(r"PASSED +\] 1", result.stdout)


def test_proc_info_shows_the_primarys_counters(module_lab, start, peer, hugetlbfs):
    primary = start(hugetlbfs)
    echo(peer, 5)
    primary.stop()

    def proc_info(*options):
        command = secondary(primary, "dpdk-proc-info", "--", *options)
        return run(*command, env=module_lab.subnet.env).stdout

    packets = primary.stats()["ipackets"]
    assert packets >= 5
    assert re.search(rf"RX-packets: +{packets}\b", proc_info("--stats"))
    shown = {name: int(value) for name, value in re.findall(r"^(\w+): (\d+)$", proc_info("--xstats"), re.M)}
    assert shown.keys() == primary.xstats().keys()
    assert shown["tx_good_bytes"] == primary.stats()["obytes"] >= 5000
    port = proc_info("--show-port", "--show-port-private", "--firmware-version")
    assert "driver net_ib" in port and "Link up" in port and primary.mac() in port.lower()

    proc_info("--stats-reset")
    assert primary.stats()["ipackets"] == 0
    primary.start("5tswap")
    echo(peer)


def test_dumpcap_captures_the_primarys_packets(module_lab, start, peer, hugetlbfs):
    primary = start(hugetlbfs)
    capture = module_lab.folder / "dumpcap.pcapng"
    no_devices = module_lab.folder / "no-pci"
    no_devices.mkdir()
    # Processes that share a pool must load mempool drivers in one order, and testpmd links some.
    linked = re.findall(r"=> (\S+/librte_mempool_\S+)", run("ldd", shutil.which("dpdk-testpmd")).stdout)
    # It takes no EAL arguments, so these stand for `-d` and `--no-pci`.
    env = {**module_lab.subnet.env, "LD_PRELOAD": " ".join([*linked, "librte_net_ib.so"]),
           "SYSFS_PCI_DEVICES": str(no_devices)}
    dumpcap = module_lab.spawn("dpdk-dumpcap", "--file-prefix", primary.prefix, "-i", "net_ib0",
                               "-f", "udp", "-c", "6", "-w", capture, env=env, name="dumpcap")
    dumpcap.wait_for("Packets captured")
    echo(peer, 3)
    assert dumpcap.wait() == 0
    assert tshark(capture, "udp", "ip.src", "udp.checksum.status") == [(PEER, "1"), (US, "1")] * 3
    echo(peer)
