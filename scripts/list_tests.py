"""Lists GoogleTest programs: their names for `meson test`, or the ninja targets that they need."""

import argparse
import json
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=lambda name: Path(name).resolve())
    parser.add_argument("what", choices=["names", "targets"])
    parser.add_argument("--suite", action="append", default=[], help="only those of this suite")
    parser.add_argument("name", nargs="*", help="only these")
    given = parser.parse_intermixed_args()

    suites = {f"ibpmd:{suite}" for suite in given.suite}
    tests = [
        test
        for test in json.loads((given.build / "meson-info/intro-tests.json").read_text())
        if test["protocol"] == "gtest"
        and (not suites or suites & set(test["suite"]))
        and (not given.name or test["name"] in given.name)
    ]
    if not tests:
        sys.exit("No GoogleTest program has such a name or suite.")
    if given.what == "names":
        lines = {test["name"] for test in tests}
    else:
        needed = {target for test in tests for target in test["depends"]}
        lines = {
            str(Path(file).relative_to(given.build))
            for target in json.loads((given.build / "meson-info/intro-targets.json").read_text())
            if target["id"] in needed
            for file in target["filename"]
        }
    print("\n".join(sorted(lines)))


if __name__ == "__main__":
    main()
