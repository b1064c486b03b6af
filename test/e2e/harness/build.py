"""Where the things under test are."""

import os
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("IBPMD_BUILD_DIR", SOURCE / "build")).resolve()
SIM = BUILD / "app/sim/ibpmd-sim"
DRIVER_DIR = BUILD / "drivers/net/ib"
FRAME_PORT = BUILD / "test/e2e/frame-port"


def data_file(name):
    """A public capture or topology. Skips the test when it is not there."""
    path = Path(os.environ.get("IBPMD_TEST_DATA", SOURCE.parent / "shared/data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not in $IBPMD_TEST_DATA")
    return path
