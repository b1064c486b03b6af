"""list_tests.py BUILD names|targets [SUITE]: the GoogleTest programs, or those of one suite.

It prints their names for `meson test`, or the ninja targets that they need.
"""

import json
import sys
from pathlib import Path


def main(build: Path, what: str, suite: str | None) -> None:
    tests = [
        test
        for test in json.loads((build / "meson-info/intro-tests.json").read_text())
        if test["protocol"] == "gtest" and (not suite or f"ibpmd:{suite}" in test["suite"])
    ]
    if what == "names":
        lines = {test["name"] for test in tests}
    else:
        needed = {target for test in tests for target in test["depends"]}
        lines = {
            str(Path(file).relative_to(build))
            for target in json.loads((build / "meson-info/intro-targets.json").read_text())
            if target["id"] in needed
            for file in target["filename"]
        }
    for line in sorted(lines):
        print(line)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2], sys.argv[3] if len(sys.argv) > 3 else None)
