"""The simulator answers kernel-probe as Linux does. Where kernels differ, it is the newest."""

import os

from harness import BUILD
from harness.lab import Lab
from harness.linux_peer import WITHOUT_CAPABILITIES

PROBE = BUILD / "test/guest/kernel-probe"

# Answers that old kernels may give in place of the simulator's, with the first version that must not.
OLD_ANSWERS = {
    "a request of class 0x3 from an agent of class 0x3": ("goes out behind 128 unanswered", (6, 17)),
    "a request of class 0x1 from an agent of class 0x1": ("goes out behind 128 unanswered", (6, 17)),
    "register memory with no access": ("ok", (6, 2)),
}
# What a preload library cannot do as Linux does: Linux's answer, and then the simulator's.
BEYOND_THE_SIMULATOR = {
    # libibverbs learns this from RDMA netlink, which the simulator lacks.
    "fork needs preparing": ("no", "yes"),
    # Sockets stand for these files, and a broken socket is readable too.
    "poll a completion channel": ("POLLERR", "POLLIN POLLERR POLLHUP"),
    "poll umad": ("POLLERR", "POLLIN POLLERR POLLHUP"),
}


def answers(output):
    lines = [line.partition(":") for line in output.splitlines() if not line.startswith("ibwarn")]
    return {question: answer.strip() for question, _, answer in lines}


def assert_same(guest, linux, simulator):
    def agree(question):
        pair = linux.get(question), simulator.get(question)
        old_answer, until = OLD_ANSWERS.get(question, (None, ()))
        if guest.version < until and pair[0] == old_answer:
            return True
        return pair == BEYOND_THE_SIMULATOR.get(question, (pair[0], pair[0]))

    differences = "\n".join(
        f"{question}: Linux says {linux.get(question)}, the simulator {simulator.get(question)}"
        for question in {**linux, **simulator} if not agree(question))
    assert not differences, differences


def test_on_management_datagrams(lab, guest):
    peer = lab.subnet.status()["hosts"][0]["lid"]
    linux = answers(guest.run(PROBE, "umad", peer).stdout)
    simulator = answers(lab.subnet.run("h4", PROBE, "umad", peer).stdout)
    assert "Invalid directed route" in guest.complaints()  # The probe provokes the kernel's log.
    assert linux["send 256 bytes of class 0x4, RMPP version 1, flags 1"] == "EINVAL"
    assert_same(guest, linux, simulator)


def test_on_verbs(lab, guest):
    linux = answers(guest.run(*WITHOUT_CAPABILITIES, PROBE, "verbs").stdout)
    strict = Lab()
    lab.cleanup.callback(strict.close)
    strict.up("--hosts", 1, "--no-sm", "--enforce-memlock")
    unprivileged = WITHOUT_CAPABILITIES if os.geteuid() == 0 else []
    simulator = answers(strict.subnet.run("h1", *unprivileged, PROBE, "verbs").stdout)
    assert linux["register the same memory twice"] == "ENOMEM"
    assert_same(guest, linux, simulator)


def test_on_what_a_removed_device_leaves(lab, guest):
    def after_removal(probe):
        probe.popen.stdin.write(b"\n")
        assert probe.wait() == 0, probe.log
        return answers(probe.log)

    inside, outside = guest.spawn(PROBE, "removal"), lab.spawn(PROBE, "removal", host="h4")
    for probe in inside, outside:
        probe.wait_for("waiting")
    guest.remove_adapter()
    lab.subnet.fault("h4", "remove")
    lab.cleanup.callback(lab.subnet.fault, "h4", "add")
    linux = after_removal(inside)
    assert linux["query the port"] == "EIO"
    assert_same(guest, linux, after_removal(outside))
