"""Counts the instructions that each packet costs in the forwarding benchmark, with callgrind."""

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RECORD = Path(__file__).resolve().parent.parent / "test/bench/instructions.json"
GATED = [
    "fwd/net_ib_direct/64",
    "fwd/net_ib_verbs/64",
    "burst_of_one/net_ib_direct/64",
    "portable/net_ib_direct/64",
    "stage/poller/64",
    "stage/queues/64",
]
ALLOWED_RISE = 0.05
PACKETS_IN_ROUND = 128  # Workload::round in test/bench/subject.hpp.


def count(build: Path, name: str) -> float:
    """The median round, because the port's own threads disturb a few."""
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile")
        command = [
            str(build / "test/bench/fwd_bench"),
            f"--callgrind={profile}",
            f"--benchmark_filter=^{name}$",
            "--benchmark_min_time=0.3",
        ]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(f"{name} failed under callgrind:\n{result.stdout}{result.stderr}")
        totals = re.findall(r"^totals: ([1-9]\d*)", profile.read_text(), re.MULTILINE)
    if not totals:
        sys.exit(f"Nothing was counted for {name}: was valgrind installed before the build?")
    return statistics.median(map(int, totals)) / PACKETS_IN_ROUND


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("names", nargs="*", default=GATED, metavar="benchmark")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="fail 5%% above the recorded count")
    action.add_argument("--record", action="store_true", help=f"update {RECORD.name}")
    options = parser.parse_args()

    records = json.loads(RECORD.read_text())
    recorded = records.setdefault(platform.machine(), {})
    passed = failed = skipped = 0
    for name in options.names:
        if options.check and name not in recorded:
            print(f"skipped: {name} has no recorded count for {platform.machine()}")
            skipped += 1
            continue
        now = round(count(options.build, name), 1)
        print(f"{name}: {now} instructions for each packet; recorded {recorded.get(name)}")
        if options.record:
            recorded[name] = now
        elif options.check and now > recorded[name] * (1 + ALLOWED_RISE):
            failed += 1
        else:
            passed += 1
    if options.record:
        RECORD.write_text(json.dumps(records, indent=2) + "\n")
    if options.check:
        print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
