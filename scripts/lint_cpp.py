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
# The driver runs inside other people's programs, so it gets the slow checks too.
DRIVER = ROOT / "drivers"
DRIVER_CHECKS = [
    "--checks=bugprone-exception-escape,clang-analyzer-*,-clang-analyzer-optin.*,"
    "-clang-analyzer-security.*",
    *(f"--extra-arg={word}" for word in ("-Xclang", "-analyzer-config", "-Xclang", "mode=shallow")),
]
# The analyser follows paths through included sources only in a file with this in its name.
ANALYSED = "UnifiedSource"


def tidy(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [*CLANG_TIDY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def sees_through_unity_files() -> bool:
    """To clang-tidy an included source is a header, and one wrong filter would hide them all."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "drivers/net/ib/flawed.cpp")
        source.parent.mkdir(parents=True)
        source.write_text(
            "bool flawed(int x) { return x == x; }\n"
            "int crashes(int* p) { return p ? 0 : *p; }\n"
            "void escapes() noexcept { throw 1; }\n"
        )
        unity = Path(folder, f"{ANALYSED}.cpp")
        unity.write_text(f"#include<{source}>\n")
        result = tidy(*DRIVER_CHECKS, unity, "--")
    flaws = ("misc-redundant-expression", "core.NullDereference", "bugprone-exception-escape")
    return result.returncode != 0 and all(flaw in result.stdout for flaw in flaws)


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
    built = {Path(entry["directory"], entry["file"]).resolve() for entry in entries}
    contents = {unit: sources_in(unit) for unit in built if unit.exists()}
    driver = {path for path in sources if path.is_relative_to(DRIVER) and path.suffix == ".cpp"}
    jobs, left = [], sources - driver
    if driver:
        # In one piece, so that an exception is followed from file to file.
        whole = database / f"{ANALYSED}.cpp"
        whole.write_text("".join(f"#include<{source}>\n" for source in sorted(driver)))
        model = next(entry for entry in entries if "rte_net_ib-unity0" in entry["file"])
        command = model["command"].removesuffix(model["file"]) + str(whole)
        entries.append({**model, "file": str(whole), "command": command})
        jobs.append([str(whole), "-p", str(database), *DRIVER_CHECKS])
    (database / "compile_commands.json").write_text(json.dumps(entries))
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
