"""The driver in a DPDK that it was not built for, and `./run` on hosts that it must not harm."""

import os

import pytest
from app_programs import eal
from harness import SOURCE, run
from harness.build import DRIVER_DIR
from harness.lab import need_root


def run_testpmd_with_library(lab, name, source, *vdevs):
    """Stock testpmd with the driver, and with a library that stands for part of another DPDK."""
    library = lab.folder / name
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=source)
    env = {**os.environ, "RUNTIME_DIRECTORY": str(lab.folder), "LD_PRELOAD": str(library),
           "LD_LIBRARY_PATH": str(DRIVER_DIR)}
    return run("dpdk-testpmd", "-d", "librte_net_ib.so", *eal(*vdevs, lcores=2), "--",
               "--total-num-mbufs=2048", "--no-mlockall", env=env, check=False)


@pytest.mark.parametrize("part", ["year", "month", "minor"])
def test_in_another_release_the_driver_says_so_and_leaves_other_ports_working(lab, part):
    source = f"unsigned rte_version_{part}(void) {{ return 99; }}"
    result = run_testpmd_with_library(lab, "version.so", source, "net_null0")
    built_for = run("pkg-config", "--modversion", "libdpdk").stdout.strip()
    assert result.output.count(f"net_ib: disabled, because it was built for DPDK {built_for}") == 1
    assert result.returncode == 0 and "Port 0: " in result.output


def test_in_another_release_the_driver_is_not_registered(lab):
    source = "unsigned rte_version_minor(void) { return 99; }"
    result = run_testpmd_with_library(lab, "version.so", source, "net_ib0")
    assert result.returncode > 0 and 'failed to parse device "net_ib0"' in result.output


def test_beside_the_eal_of_another_abi_the_driver_says_so(lab):
    result = run_testpmd_with_library(lab, "librte_eal.so.99", "int unused;", "net_ib0")
    assert result.returncode == 1 and "this program has another release" in result.stderr


@pytest.mark.parametrize("left_behind", ["", "PORTS=ALL"])
def test_opensm_is_installed_with_its_service_turned_off(lab, left_behind):
    need_root("a private /etc/default")
    mocks = {
        "dpkg-query": "",  # Nothing is installed.
        # The package's service reads that file as it is installed.
        "apt-get": f'. /etc/default/opensm; echo "PORTS=$PORTS $*" >>{lab.folder}/calls',
    }
    for name, body in mocks.items():
        (lab.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (lab.folder / name).chmod(0o755)
    script = 'mount -t tmpfs none /etc/default; echo "$1" >/etc/default/opensm; "$2" simulate'
    run("unshare", "--mount", "sh", "-ec", script, "-", left_behind,
        SOURCE / "scripts/install-packages.sh", env={"PATH": f"{lab.folder}:/usr/sbin:/usr/bin"})
    (install,) = [call.split() for call in (lab.folder / "calls").open() if " install " in call]
    assert {"PORTS=NONE", "opensm", "DPkg::Options::=--force-confold"} <= set(install)


def test_a_folder_without_the_driver_headers_is_refused_with_their_names(lab):
    result = run(SOURCE / "scripts/sdk-headers.sh", lab.folder / "sdk", check=False,
                 env={**os.environ, "IBPMD_SDK_DIR": str(lab.folder)})
    assert result.returncode == 1 and "lib/ethdev/ethdev_driver.h" in result.stderr
