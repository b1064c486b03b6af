"""What a new user does first: the demo, from the clone and once installed."""

import os
import re
import shutil
from pathlib import Path

import pytest
from harness import BUILD, SOURCE, run
from harness.build import DRIVER_DIR
from harness.lab import need_root

SCREENFUL = 50


def processes_using(folder):
    def mentions_folder(process):
        try:
            return bytes(folder) in (process / "environ").read_bytes()
        except OSError:
            return False

    return [process.name for process in Path("/proc").glob("[0-9]*") if mentions_folder(process)]


def run_demo(lab, command, **env):
    temporary = lab.folder / "tmp"
    temporary.mkdir()
    shown = run(*command, env={**os.environ, "TMPDIR": str(temporary), **env}, timeout=600).stdout

    assert len(shown.splitlines()) <= SCREENFUL
    assert len(re.findall(r"net_ib0: .*\bdirect\b", shown)) == 2
    assert len(re.findall(r"net_ib0: joined", shown)) == 2
    assert re.search(r"net_ib0: .*10\.0\.0\.2", shown)
    counts = re.findall(r"RX-packets: (\d+) +TX-packets: (\d+)", shown)
    assert len(counts) == 2 and all(int(count) >= 32 for pair in counts for count in pair)
    assert (list(temporary.iterdir()), processes_using(temporary)) == ([], [])


def test_the_demo_shows_traffic_and_cleans_up(lab):
    run_demo(lab, [SOURCE / "run", "demo"], IBPMD_BUILD_DIR=str(BUILD))


def test_the_demo_works_installed_elsewhere_with_the_clone_gone(lab):
    need_root("hiding the clone in a mount namespace")
    # Below a world-writable folder, and with a space: EAL and LD_PRELOAD each dislike one.
    root = lab.folder / "another place"
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", root)
    (simulator,) = root.glob("**/bin/ibpmd-sim")
    driver = min(root.glob("**/librte_net_ib.so"))
    demo = shutil.copy(SOURCE / "scripts/demo.sh", lab.folder)

    hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && cd / && exec "$3"'
    run_demo(
        lab,
        ["unshare", "--mount", "sh", "-c", hide, "-", BUILD, SOURCE, demo],
        PATH=f"{simulator.parent}:/usr/sbin:/usr/bin",
        LD_LIBRARY_PATH=str(driver.parent),
    )


def test_the_driver_links_to_nothing_of_the_simulator():
    driver = DRIVER_DIR / "librte_net_ib.so"
    libraries = re.findall(r"^\s*(lib\S+)", run("ldd", driver).stdout, re.MULTILINE)
    assert {"libibverbs.so.1", "libibumad.so.3"} <= set(libraries)
    assert [library for library in libraries if "sim" in library] == []
    assert not re.search(rb"ibpmd[-_]sim|5ibpmd3sim", driver.read_bytes(), re.IGNORECASE)


@pytest.mark.parametrize("arguments", [[], ["demos"], ["demo", "now"], ["on", "sid", "demo"],
                                       ["on", "arm64"]])
def test_run_explains_itself_when_misused(arguments):
    result = run(SOURCE / "run", *arguments, check=False)
    assert result.returncode == 2 and "usage: ./run" in result.stderr
