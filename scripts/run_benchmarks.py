"""run_benchmarks.py BUILD [--json FILE] [Google Benchmark flags]

Runs every benchmark program, merges their reports, and prints the ratios that have a target.
It fails if one is missed by more than its noise.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, TextIO

# Flags from the user come later, and so win.
DEFAULT_FLAGS = [
    "--benchmark_repetitions=7",
    "--benchmark_min_time=0.05",
    "--benchmark_enable_random_interleaving=true",
    "--benchmark_display_aggregates_only=true",
]
OTHER_AGGREGATES = re.compile(r"\S+_(mean|stddev|cv) ")

# A repetition with more of its rounds on a shared core measures the other thread too.
MOST_SHARED = 0.02
SHARED_CORE = "the core was shared: run it again"
MISSED = "MISSED"

Report = dict[str, Any]
Repetition = dict[str, Any]


class Target(NamedTuple):
    """`name`'s counter, divided by that of `against` if there is one, is held to `limit`."""

    title: str
    name: str
    against: str | None
    bound: str
    limit: float | None  # None for a figure that is only reported.
    counter: str = "ns_per_packet"
    noise: float = 0.05  # How far the ratio moves between runs, as a share of the limit.
    relative_to: tuple[str, ...] = ()  # Two more rows, by whose ratio it is divided.


class Result(NamedTuple):
    title: str
    medians: str
    value: float
    goal: str
    verdict: str


def load_targets() -> list[Target]:
    path = Path(__file__).resolve().parent.parent / "test/bench/targets.json"
    return [Target(**entry) for entry in json.loads(path.read_text())]


def repetitions(report: Report, name: str) -> list[Repetition]:
    """Or their median, in a report that has only aggregates."""
    # Google Benchmark appends settings such as /iterations:1 to a name.
    named = re.compile(re.escape(name) + r"(/(\w+:[\d.]+|\w+_time))*").fullmatch
    runs = [run for run in report["benchmarks"] if named(run["run_name"])]
    single = [run for run in runs if "aggregate_name" not in run]
    return single or [run for run in runs if run["aggregate_name"] == "median"]


def quiet_repetitions(report: Report, name: str) -> list[Repetition]:
    return [run for run in repetitions(report, name) if run.get("shared", 0) <= MOST_SHARED]


def median(report: Report, name: str, counter: str) -> float | None:
    quiet = quiet_repetitions(report, name) if counter == "ns_per_packet" else []
    values = [run[counter] for run in quiet or repetitions(report, name) if counter in run]
    return float(statistics.median(values)) if values else None


def verdict(report: Report, target: Target, ratio: float) -> str:
    names = (target.name, target.against, *target.relative_to)
    if not all(quiet_repetitions(report, name) for name in names if name):
        return SHARED_CORE
    if target.limit is None:
        return ""
    shortfall = target.limit - ratio if target.bound == "at least" else ratio - target.limit
    if shortfall <= 0:
        return "met"
    return MISSED if shortfall > target.noise * target.limit else "missed, within the noise"


def results(report: Report) -> list[Result]:
    """For the targets whose benchmarks are in the report."""
    rows = []
    for target in load_targets():
        value = median(report, target.name, target.counter)
        base = median(report, target.against, target.counter) if target.against else 1.0
        others = [median(report, name, target.counter) for name in target.relative_to]
        other_value, other_base = others or (1.0, 1.0)
        if value is None or not (base and other_value and other_base):
            continue
        ratio = value / base / (other_value / other_base)
        medians = f"{value:.4g} / {base:.4g}" if target.against else ""
        goal = "none" if target.limit is None else f"{target.bound} {target.limit:g}"
        rows.append(Result(target.title, medians, ratio, goal, verdict(report, target, ratio)))
    return rows


def misses_a_target(report: Report) -> bool:
    return any(row.verdict == MISSED for row in results(report))


def print_targets(report: Report, out: TextIO) -> None:
    rows = ["{:60}{:>16}{:8.2f}  {:14}{}".format(*row) for row in results(report)]
    if rows:
        print(f"\n{'':60}{'medians':>16}{'result':>8}  target", *rows, sep="\n", file=out)


def run_program(program: dict[str, Any], flags: list[str], report: Report) -> bool:
    env = {**os.environ, **program["env"]}
    command = [program["cmd"][0], *DEFAULT_FLAGS, *program["cmd"][1:], *flags]
    listing = subprocess.run(
        [*command, "--benchmark_list_tests"], env=env, capture_output=True, text=True, check=False
    )
    if listing.returncode != 0 or any(flag.startswith("--benchmark_list") for flag in flags):
        print(listing.stdout, end="")
        print(listing.stderr if listing.returncode else "", end="", file=sys.stderr)
        return listing.returncode == 0
    if not listing.stdout.strip():
        return True

    with tempfile.NamedTemporaryFile("r") as file:
        command += [f"--benchmark_out={file.name}", "--benchmark_out_format=json"]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or []:
                if not OTHER_AGGREGATES.match(line):
                    print(line, end="", flush=True)
        try:
            part = json.load(file)
        except json.JSONDecodeError:
            print(f"{program['name']} left no report", file=sys.stderr)
            return False
    report.setdefault("context", part["context"])
    report["benchmarks"] += part["benchmarks"]
    errors = any(run.get("error_occurred") for run in part["benchmarks"])
    return child.returncode == 0 and not errors


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./run bench", usage="%(prog)s [--json FILE] [Google Benchmark flags]",
        allow_abbrev=False,
    )
    parser.add_argument("--json", "--benchmark_out", type=argparse.FileType("w"), metavar="FILE",
                        help="write one Google Benchmark report for all programs")
    options, flags = parser.parse_known_args(sys.argv[2:])
    programs = json.loads(Path(sys.argv[1], "meson-info/intro-benchmarks.json").read_text())

    report: Report = {"benchmarks": []}
    passed = all([run_program(program, flags, report) for program in programs])
    if any(flag.startswith("--benchmark_list") for flag in flags):
        return 0 if passed else 1
    if passed and not report["benchmarks"]:
        print("No benchmark matches: see ./run bench --benchmark_list_tests", file=sys.stderr)
        return 1
    if options.json:
        json.dump(report, options.json, indent=2)
        options.json.close()
    machine_readable = any(re.match("--benchmark_format=(json|csv)", flag) for flag in flags)
    print_targets(report, sys.stderr if machine_readable else sys.stdout)
    return 0 if passed and not misses_a_target(report) else 1


if __name__ == "__main__":
    sys.exit(main())
