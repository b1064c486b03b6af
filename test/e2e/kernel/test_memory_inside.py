"""Pinned memory on the real kernel: its limit, and fork."""

import re

import pytest

from echoes import ECHO, INSIDE, Caller, start_echo
from harness.dpdk import net_ib
from harness.linux_peer import WITHOUT_CAPABILITIES

MEBIBYTE = 1 << 20


def limited(size):
    return ["prlimit", f"--memlock={size}", *WITHOUT_CAPABILITIES]


def pinned_kib(guest, program):
    return int(re.search(r"VmPin:\s*(\d+)", guest.sh(f"cat /proc/{program.pid}/status"))[1])


@pytest.mark.parametrize("size, cause", [(0, "not permitted"), (MEBIBYTE, "Cannot allocate")])
def test_too_low_a_limit_is_named_with_the_fix(guest, size, cause):
    result = guest.run(*limited(size), ECHO, *guest.eal("limited", net_ib(f"ip={INSIDE}/24")),
                       check=False)
    assert result.returncode == 1
    for words in cause, f"the locked-memory limit is {size // 1024} KiB", "ulimit -l unlimited":
        assert words in result.stdout


def test_a_limit_that_fits_the_pool_is_enough_through_resets(lab, guest):
    caller = Caller(lab, 1)
    echo = start_echo(guest, wrapper=limited(8 * MEBIBYTE))  # The kernel's default.
    caller.reach()
    before = pinned_kib(guest, echo)
    assert 4096 < before <= 8192, "so a second registration of the pool would not fit"
    guest.reset_adapter()
    echo.wait_for("net_ib0: recovered")
    caller.reach()
    assert pinned_kib(guest, echo) == before


@pytest.mark.parametrize("hugepages", [False, True], ids=["small pages", "hugepages"])
def test_traffic_is_intact_after_fork(lab, guest, hugepages):
    caller = Caller(lab, 1)
    echo = start_echo(guest, **({"memory": guest.hugepages()} if hugepages else {}))
    caller.reach()
    caller.exchange(20)
    echo.fork(child_stays=True)
    caller.exchange(100)
    echo.fork(child_stays=False)
    caller.exchange(100)
    assert "recovering" not in echo.log

    # The child now has copies of the old device's descriptors.
    guest.reset_adapter()
    echo.wait_for("net_ib0: recovered")
    caller.reach()
    caller.exchange(20)
