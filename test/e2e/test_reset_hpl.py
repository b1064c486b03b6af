"""HPL under Open MPI, over TCP through net_tap and net_ib, with an adapter reset in the middle."""

import shutil

import pytest

PROBLEMS = 20
# hpcc reads each line's leading values, by position.
HPCC_INPUT = [
    "title", "title", "HPL.out", 8,
    PROBLEMS, "256 " * PROBLEMS, 1, 32,  # problem sizes and block sizes
    0, 1, 1, 2,  # one process grid, of 1 by 2
    16.0,  # the threshold of the residual check
    1, 2, 1, 4, 1, 2, 1, 1, 1, 1, 1, 1, 2, 64, 0, 0, 1, 8,  # the algorithm's usual variants
    "separator", 0, 0, 0, 0,  # nothing more for PTRANS
]
# In place of ssh. Open MPI tells hosts apart by their names.
AGENT = """#!/bin/sh
shift
exec ip netns exec {namespace} unshare --uts sh -c "hostname right; $*"
"""
MPI_OPTIONS = {
    "pml": "ob1",
    "btl": "tcp,self",
    "btl_tcp_if_include": "ib0",
    "oob_tcp_if_include": "ib0",
    "mpi_yield_when_idle": 1,
}


@pytest.mark.skipif(not (shutil.which("hpcc") and shutil.which("mpirun")),
                    reason="needs hpcc and openmpi-bin")
def test_hpl_passes_its_residual_checks_across_a_reset(lab, subnet):
    left = lab.tap_host("h1", "10.0.0.1/24", devargs="path=direct")
    right = lab.tap_host("h2", "10.0.0.2/24", devargs="path=verbs")
    (lab.folder / "hpccinf.txt").write_text("".join(f"{line}\n" for line in HPCC_INPUT))
    agent = lab.folder / "agent"
    agent.write_text(AGENT.format(namespace=right.name))
    agent.chmod(0o755)
    report = lab.folder / "hpccoutf.txt"
    report.touch()

    def passed():
        section = report.read_text().partition("Begin of HPL section")[2]
        return section.count("...... PASSED")

    options = {**MPI_OPTIONS, "plm_rsh_agent": agent, "orte_tmpdir_base": lab.folder}
    mca = [word for name, value in options.items() for word in ("--mca", name, value)]
    mpirun = lab.spawn(
        *left.inside("mpirun", "--allow-run-as-root", "--bind-to", "none", *mca,
                     "--host", "localhost,10.0.0.2", "hpcc"),
        name="mpirun", cwd=lab.folder)

    mpirun.wait_until(passed, "HPL's first result", timeout=600)
    subnet.fault("h1", "fatal")
    assert passed() < PROBLEMS, "the reset came too late to show anything"
    assert mpirun.wait(600) == 0
    assert passed() == PROBLEMS
    assert left.testpmd.xstats()["ib_resets"] == 1
    assert left.testpmd.xstats()["tx_bad_length"] == 0
