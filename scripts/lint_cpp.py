"""lint_cpp.py BUILD FILE...: runs clang-tidy on C and C++ sources, and the headers that they use.

Most of clang-tidy's time goes on library headers, so BUILD should be a unity build: it then reads
them once for each target. Examples and fuzz targets, which no target builds, are read alone.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = [
    "clang-tidy",
    "--quiet",
    f"--config-file={ROOT / '.clang-tidy'}",
    "--extra-arg=-Wno-error",  # Warnings are the compiler's job, and the flags are GCC's.
]
GCC_ONLY = re.compile(r" -mno-avx256-split-unaligned-\w+")  # Clang refuses these.


def tidy(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [*CLANG_TIDY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def sees_through_unity_files() -> bool:
    """To clang-tidy an included source is a header, and one wrong filter would hide them all."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "drivers/net/ib/flawed.cpp")
        source.parent.mkdir(parents=True)
        source.write_text("bool flawed(int x) { return x == x; }\n")
        unity = Path(folder, "unity.cpp")
        unity.write_text(f"#include<{source}>\n")
        result = tidy(unity, "--")
    return result.returncode != 0 and "misc-redundant-expression" in result.stdout


def sources_in(unit: Path) -> set[Path]:
    if "-unity" not in unit.name:
        return {unit}
    return {Path(name).resolve() for name in re.findall(r"#include<(.+)>", unit.read_text())}


def flags_for_unbuilt(source: Path) -> list[str]:
    dpdk = subprocess.check_output(["pkg-config", "--cflags", "libdpdk"], text=True).split()
    return [
        "-std=gnu11" if source.suffix == ".c" else "-std=c++20",
        "-DALLOW_EXPERIMENTAL_API",
        *(f"-I{ROOT / folder}" for folder in ("include", "test", "drivers/net/ib")),
        *(re.sub("^-I", "-isystem", flag) for flag in dpdk),
    ]


def jobs_for(build: Path, sources: set[Path]) -> list[list[str]]:
    """Arguments for runs that cover `sources`, the largest first so that workers end together."""
    entries = json.loads(GCC_ONLY.sub("", (build / "compile_commands.json").read_text()))
    database = build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(entries))
    built = {Path(entry["directory"], entry["file"]).resolve() for entry in entries}
    contents = {unit: sources_in(unit) for unit in built if unit.exists()}
    jobs, left = [], set(sources)
    for unit in sorted(contents, key=lambda unit: (-len(contents[unit]), unit)):
        if contents[unit] & left:
            jobs.append([str(unit), "-p", str(database)])
            left -= contents[unit]
    return jobs + [[str(source), "--", *flags_for_unbuilt(source)] for source in sorted(left)]


def check(job: list[str]) -> bool:
    start = time.monotonic()
    result = tidy(*job)
    findings = result.stdout + result.stderr if result.returncode != 0 else ""
    print(f"{time.monotonic() - start:4.0f} s  {Path(job[0]).name}\n{findings}", end="", flush=True)
    return result.returncode == 0


def main(build: Path, sources: set[Path]) -> int:
    if not sees_through_unity_files():
        print("clang-tidy missed a planted flaw: check HeaderFilterRegex in .clang-tidy")
        return 1
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(check, jobs_for(build, sources)))
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), {Path(name).resolve() for name in sys.argv[2:]}))
