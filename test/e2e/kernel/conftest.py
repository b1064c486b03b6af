"""The suite `kernel`: ibpmd inside the Linux guest, on the real ib_core, ib_uverbs and ib_umad.

Each kernel boots once, on h2 of a subnet of its own, and all tests share it. `lab` runs its
programs on the simulated hosts of that subnet.
"""

import os
import re
import shutil
from pathlib import Path

import pytest

from app_programs import PERF, SHELL
from harness import run
from harness.lab import Lab
from harness.linux_peer import boot, lend

# Debian 12's kernel, and the newest.
SUITES = os.environ.get("IBPMD_KERNELS", "bookworm testing").split()
# OpenSM's own defaults, which the simulator would shorten.
SM_TIMING = ["--sm-option=sminfo_polling_timeout=10000", "--sm-option=polling_retry_number=4"]


def hide_unused_drivers(guest):
    """EAL loads every driver that is installed, which takes an emulated processor seconds."""
    needed = run("ldd", shutil.which("dpdk-testpmd"), SHELL, PERF).stdout
    libraries = {Path(path).resolve() for path in re.findall(r"=> (/\S+)", needed)}
    (folder,) = {path.parent for path in libraries if path.name.startswith("librte_bus_vdev")}
    if not folder.name.startswith("pmds-"):
        return  # Not Debian's layout.
    names = [path.name.split(".")[0] for path in libraries if path.parent == folder]
    kept = " ".join(f"{name}.so*" for name in {*names, "librte_mempool_ring"})
    guest.sh(f"mkdir /run/pmds && cd /host{folder} && cp -a {kept} /run/pmds && "
             f"mount --bind /run/pmds /host{folder}")


@pytest.fixture(scope="session", params=SUITES)
def booted_kernel(request):
    world = Lab()
    try:
        guest = boot(world, "--hosts", 6, *SM_TIMING, kernel=request.param)
        hide_unused_drivers(guest)
        yield guest
    finally:
        world.close()


@pytest.fixture
def guest(booted_kernel, lab):
    yield from lend(booted_kernel, lab)
