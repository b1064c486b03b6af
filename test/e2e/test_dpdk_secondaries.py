"""Bursts in secondary processes."""

import os
import signal
from pathlib import Path

import pytest
from harness import BUILD, frames, wait_until
from harness.dpdk import eal_arguments
from harness.examples import example

US, PEER = "10.0.0.1", "10.0.0.2"
ECHO = BUILD / "test/e2e/echo-queue"
FLOWS = range(1000, 1032)


class Pair:
    """A primary that echoes on queue 0 of h1's port, and a peer on h2."""

    def __init__(self, lab, devargs="", eal=(), role="0"):
        self.lab = lab
        lab.up()
        memory = [*lab.hugepages(256), *eal]
        self.primary = lab.dpdk("h1", ECHO, f"ip={US}/24,{devargs}".strip(","), options=[role],
                                memory=memory, lcores=1, link=False)
        self.primary.wait_for("echoing")
        self.primary.wait_link()
        self.peer = lab.frame_port("h2", f"ip={PEER}/24")

    def secondary(self):
        """One that echoes on queue 1. It needs no simulator of its own."""
        eal = eal_arguments(self.primary.prefix, [], lcores=1, memory=["--proc-type=secondary"])
        process = self.lab.spawn("stdbuf", "-oL", ECHO, *eal, "--", "1", name="secondary")
        process.wait_for("echoing")
        return process

    def send(self, flow, size=1000):
        payload = b"?" + os.urandom(size)
        self.peer.send(frames.udp(self.peer.mac(), frames.ANY_MAC, PEER, US, payload, src_port=flow))
        return payload[1:]

    def echo(self, flows=FLOWS):
        """For each flow, the queue that returned it."""
        queues = {}
        for flow in flows:
            payload = self.send(flow, 16 if flow % 2 else 1000)
            queues[flow] = self.peer.expect(lambda frame: frame.endswith(payload))[42]
        return queues


def tell(process, letter):
    """Has echo-queue carry out a command, and returns its result."""
    since = len(process.log)
    process.popen.stdin.write(letter.encode())
    process.popen.send_signal(signal.SIGUSR1)
    return int(process.wait_for(rf"^{letter} gave (-?\d+)$", since)[1])


def doorbell_pages(pid):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
            if line.split()[1] == "-w-s"]


@pytest.mark.parametrize("devargs", ["", "rx_qps=1", "compact_av=0"])
def test_a_secondary_forwards_on_its_own_queue(lab, devargs):
    pair = Pair(lab, devargs)
    secondary = pair.secondary()
    assert set(pair.echo().values()) == {0, 1}
    assert secondary.interrupt(signal.SIGTERM) == 0


def test_a_secondary_goes_on_after_resets_and_lets_go_of_the_old_device(lab):
    pair = Pair(lab)
    secondary = pair.secondary()
    queues = pair.echo()

    def expect_recovery(number):
        pair.primary.wait_until(lambda: pair.primary.log.count("recovered\n") == number, "recovery")
        pair.peer.wait_neighbour(US, pair.primary)
        assert pair.echo() == queues and len(doorbell_pages(secondary.pid)) == 1

    lab.subnet.fault("h1", "fatal")
    expect_recovery(1)
    lab.subnet.fault("h1", "remove")
    wait_until(lambda: not doorbell_pages(secondary.pid), "the old doorbell page to go")
    lab.subnet.fault("h1", "add")
    expect_recovery(2)


def test_the_primary_stops_and_starts_the_port_under_a_secondary(lab):
    pair = Pair(lab)
    secondary = pair.secondary()
    queues = pair.echo()
    for _ in range(3):
        assert tell(pair.primary, "s") == 0
        wait_until(lambda: not doorbell_pages(secondary.pid), "the old doorbell page to go")
        assert tell(pair.primary, "g") == 0
        pair.primary.wait_link()
        pair.peer.wait_neighbour(US, pair.primary)
        assert pair.echo() == queues


def test_a_secondary_follows_the_primarys_flow_rules(lab):
    pair = Pair(lab)
    secondary = pair.secondary()
    assert set(pair.echo().values()) == {0, 1}
    tell(pair.primary, "r")
    assert set(pair.echo().values()) == {1}


def test_a_secondary_can_ask_for_its_sent_mbufs(lab):
    pair = Pair(lab)
    secondary = pair.secondary()
    flow = next(flow for flow, queue in pair.echo().items() if queue == 1)

    def frees_some():
        pair.echo([flow])
        return tell(secondary, "c") > 0

    # Unless a burst has freed them first.
    wait_until(frees_some, "rte_eth_tx_done_cleanup to free mbufs")


def test_a_secondary_that_polls_the_only_qp_wakes_the_primarys_sleeping_queue(lab):
    pair = Pair(lab, "rx_qps=1", role="sleeper")
    pair.secondary()
    for _ in range(5):
        assert set(pair.echo().values()) == {0, 1}
    pair.primary.kill()


def test_a_secondarys_child_holds_neither_the_device_nor_its_parents_queue(lab):
    pair = Pair(lab)
    secondary = pair.secondary()
    queues = pair.echo()
    child = tell(secondary, "f")
    wait_until(lambda: not doorbell_pages(child), "the child to let go")
    assert pair.echo() == queues
    secondary.kill()
    pair.secondary()
    assert pair.echo() == queues and Path(f"/proc/{child}").exists()


def test_a_reset_goes_on_when_a_stopped_secondary_does(lab):
    pair = Pair(lab)
    secondary = pair.secondary()
    queues = pair.echo()
    for _ in range(3):
        since = len(pair.primary.log)
        secondary.popen.send_signal(signal.SIGSTOP)
        lab.subnet.fault("h1", "fatal")
        # The signal nearly always finds it in a burst.
        pair.primary.wait_for("resume or end the|recovered$", since)
        secondary.popen.send_signal(signal.SIGCONT)
        pair.primary.wait_for("recovered$", since)
        pair.peer.wait_neighbour(US, pair.primary)
        assert pair.echo() == queues


@pytest.mark.parametrize("devargs", ["", "rx_qps=1"])
def test_a_killed_secondary_harms_nobody_and_can_be_replaced(lab, devargs):
    pair = Pair(lab, devargs)
    for _ in range(8):
        secondary = pair.secondary()
        queues = pair.echo()
        for flow in FLOWS:
            pair.send(flow)
        secondary.kill()
        assert set(pair.echo(flow for flow in FLOWS if queues[flow] == 0).values()) == {0}
    assert pair.primary.xstats()["ib_resets"] == 0


def test_a_secondary_that_dies_does_not_hold_up_a_reset(lab):
    pair = Pair(lab)
    secondary = pair.secondary()
    queues = pair.echo()
    for _ in range(4):
        recoveries = pair.primary.log.count("recovered\n")
        secondary.popen.send_signal(signal.SIGSTOP)
        lab.subnet.fault("h1", "fatal")
        secondary.kill()
        pair.primary.wait_until(lambda: pair.primary.log.count("recovered\n") > recoveries, "recovery")
        secondary = pair.secondary()
        pair.peer.wait_neighbour(US, pair.primary)
        assert pair.echo() == queues


@pytest.mark.parametrize("devargs, eal, cause", [
    ("path=verbs", [], "the port is on the verbs path"),
    ("", ["--legacy-mem", "--iova-mode=va", "-m", "128"], "with --legacy-mem"),
])
def test_where_it_cannot_work_it_is_refused_again_and_again(lab, devargs, eal, cause):
    pair = Pair(lab, devargs, eal)
    secondary = pair.secondary()
    refusal = f"this secondary process cannot send or receive: {cause}"
    secondary.wait_until(lambda: secondary.log.count(refusal) >= 2, "two refusals")
    assert secondary.interrupt(signal.SIGTERM) == 0


def test_a_refused_secondary_can_be_killed_too(lab):
    pair = Pair(lab, "path=verbs")
    for _ in range(8):
        secondary = pair.secondary()
        secondary.wait_for("cannot send or receive")
        secondary.kill()
    for flow in FLOWS:
        pair.send(flow)
    assert pair.peer.expect(frames.carries(frames.UDP))[42] == 0


def test_a_suspended_secondary_that_makes_no_bursts_does_not_hold_up_a_reset(lab):
    pair = Pair(lab)
    eal = eal_arguments(pair.primary.prefix, [], lcores=1, memory=["--proc-type=secondary"])
    idle = lab.spawn("stdbuf", "-oL", ECHO, *eal, "--", "none", name="idle")
    idle.wait_for("echoing")
    idle.popen.send_signal(signal.SIGSTOP)
    for resets in 1, 2:
        lab.subnet.fault("h1", "fatal")
        pair.primary.wait_until(lambda: pair.primary.log.count("recovered\n") == resets, "recovery")
    assert "Fail to recv reply" not in pair.primary.log
    idle.kill()


def test_symmetric_mp_forwards_in_both_processes(lab):
    partitions = lab.folder / "partitions.conf"
    partitions.write_text("Default=0x7fff,ipoib:ALL=full;\nFar=0x8001,ipoib:ALL=full;\n")
    lab.up("--hosts", "3", "--partitions", partitions)
    program = example("multi_process/symmetric_mp")
    primary = lab.dpdk("h1", program, "ip=10.1.0.1/24", "ip=10.2.0.1/24,pkey=0x8001", lcores=1,
                       options=["-p", "3", "--num-procs=2", "--proc-id=0"], memory=lab.hugepages(256))
    primary.wait_for("Finished Process Init")
    # Its lcore must be another, because the number picks a cache of the pool.
    eal = ["--no-pci", "--proc-type=secondary", "--file-prefix", primary.prefix, "-d",
           "librte_net_ib.so", "--lcores", f"1@{min(os.sched_getaffinity(0))}"]
    secondary = lab.spawn("stdbuf", "-oL", program, *eal, "--", "-p", "3", "--num-procs=2",
                          "--proc-id=1", name="secondary")
    secondary.wait_for("Finished Process Init")
    sender = lab.frame_port("h2", "ip=10.1.0.2/24,gw=10.1.0.1")
    receiver = lab.frame_port("h3", "ip=10.2.0.2/24,pkey=0x8001")
    for host in range(10, 42):  # It hashes addresses alone.
        payload = b"from %d" % host
        sender.send(frames.udp(sender.mac(), frames.ANY_MAC, f"10.9.0.{host}", "10.2.0.2", payload))
        receiver.expect(lambda frame: payload in frame)
    counters = primary.xstats(1)
    assert counters["tx_q0_packets"] > 4 and counters["tx_q1_packets"] > 4
    secondary.kill()
    primary.kill()
