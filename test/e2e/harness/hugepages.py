"""Hugepages for one test, given back after it."""

from pathlib import Path

import pytest

from .process import run

POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")


def _persistent():
    """A page that is still in use when the pool shrinks is counted until it is freed, as surplus."""
    return int(POOL.read_text()) - int(POOL.with_name("surplus_hugepages").read_text())


def _grow(pages):
    """Changes the pool by a difference, so that other users' pages stay. Returns what it got."""
    before = _persistent()
    POOL.write_text(str(max(before + pages, 0)))
    return _persistent() - before


def reserve(cleanup, folder, megabytes):
    """Adds 2 MiB pages to the pool and mounts hugetlbfs on `folder`, until `cleanup` unwinds."""
    wanted = (megabytes + 1) // 2
    try:
        got = _grow(wanted)
    except OSError as error:
        pytest.skip(f"cannot reserve hugepages: {error}")
    cleanup.callback(_grow, -got)
    if got < wanted:
        pytest.skip(f"the kernel found only {got} of {wanted} hugepages")
    folder.mkdir()
    run("mount", "-t", "hugetlbfs", "-o", "pagesize=2M", "none", folder)
    cleanup.callback(run, "umount", "--lazy", folder)
