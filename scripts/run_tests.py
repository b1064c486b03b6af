"""run_tests.py BUILD [meson test arguments]: runs tests and counts their individual cases.

Meson counts a whole GoogleTest or pytest program as one test. The last line here counts the cases
in their reports.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def report_path(build: Path, test: dict[str, Any]) -> Path:
    """Pytest's is on its command line. Meson has GoogleTest write one named after the test."""
    for word in test["command"]:
        if word.startswith("--junitxml="):
            return Path(word.removeprefix("--junitxml="))
    # "project:suite / name" in older versions of meson, and "suite - project:name" in newer ones.
    return build / f"{re.split(' / |:', test['name'])[-1]}.xml"


def reported_cases(build: Path, test: dict[str, Any]) -> list[ElementTree.Element]:
    report = report_path(build, test)
    # A program that crashes leaves the report of an earlier run. File times are coarse.
    if not report.exists() or report.stat().st_mtime < test["starttime"] - 0.1:
        return []
    return list(ElementTree.parse(report).iter("testcase"))


def count(build: Path, test: dict[str, Any]) -> Counter[str]:
    tally: Counter[str] = Counter()
    for case in reported_cases(build, test):
        result = outcome(case)
        tally[result] += 1
        if result != "passed":
            print(f"{result}: {case.get('classname')}.{case.get('name')}")
    whole = {"OK": "passed", "SKIP": "skipped"}.get(test["result"], "failed")
    # A program can fail outside its cases: by a crash, a timeout or a sanitizer's report at exit.
    if not tally or (whole == "failed" and not tally["failed"]):
        tally[whole] += 1
        if whole != "passed":
            print(f"{whole}: {test['name']}")
    return tally


def main(build: Path, arguments: list[str]) -> int:
    log = build / "meson-logs/testlog.json"
    log.unlink(missing_ok=True)
    command = ["meson", "test", "-C", str(build), "--no-rebuild", "--print-errorlogs", *arguments]
    status = subprocess.run(command, check=False).returncode

    tally: Counter[str] = Counter()
    for line in log.read_text().splitlines() if log.exists() else []:
        tally += count(build, json.loads(line))
    if not tally["failed"] and (status != 0 or not tally):
        print("failed: meson test ran nothing, or did not finish")
        tally["failed"] += 1
    summary = ", ".join(f"{tally[result]} {result}" for result in ("passed", "failed", "skipped"))
    print(summary)
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
