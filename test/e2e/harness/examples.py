"""DPDK's examples, from Debian's package."""

import re
from pathlib import Path

import pytest

from .build import BUILD
from .process import run

EXAMPLES = Path("/usr/share/dpdk/examples")


def example(name):
    """The packaged example, compiled once for each version of DPDK."""
    sources = sorted((EXAMPLES / name).rglob("*.c"))
    included = re.findall(r'#include "(\w+\.c)"', "".join(path.read_text() for path in sources))
    sources = [source for source in sources if source.name not in included]
    if not sources:
        pytest.skip("needs the package dpdk-doc")
    version = run("pkg-config", "--modversion", "libdpdk").stdout.strip()
    program = BUILD / "test/e2e" / f"dpdk-{version}" / Path(name).name
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        flags = run("pkg-config", "--cflags", "--libs", "libdpdk").stdout.split()
        run("cc", "-DALLOW_EXPERIMENTAL_API", "-D_GNU_SOURCE", f"-I{EXAMPLES}/common", *sources, *flags,
            "-o", f"{program}.new", timeout=300)
        Path(f"{program}.new").rename(program)
    return program
