"""report_benchmarks.py FILE: puts a report of `./run bench --json FILE` into the manual.

It rewrites the part of docs/benchmarks.md between its two markers, and draws docs/benchmarks.svg.
"""

import json
import math
import re
import sys
from pathlib import Path

from run_benchmarks import Report, median, results

DOCS = Path(__file__).resolve().parent.parent / "docs"
BEGIN, END = "<!-- figures -->", "<!-- end of figures -->"
SUBJECTS = ["net_ib_direct", "net_ib_verbs", "raw_verbs", "raw_rings", "net_memif", "net_null"]
OTHER_GROUPS = ["burst_of_one", "cold", "remote"]
SIZES = [64, 512, 1514, 2058]
RATES_GBPS = [100, 200, 400]
QP_MPPS = (10, 30)  # What an adapter probably handles on one QP.
# LRH, BTH, DETH and both CRCs, and IPoIB's header in place of Ethernet's.
WIRE_OVERHEAD = 8 + 12 + 8 + 4 + 2 + 4 - 14


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] + ["--:"] * (len(heading) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cost(report: Report, name: str) -> float:
    value = median(report, name, "ns_per_packet")
    if value is None:
        sys.exit(f"The report has no {name}: run ./run bench without a filter")
    return value


def cell(report: Report, name: str, counter: str = "ns_per_packet", digits: int = 1) -> str:
    value = median(report, name, counter)
    return "" if value is None else f"{value:.{digits}f}"


def costs_table(report: Report) -> str:
    heading = ["ns for each packet", *(f"{size} B" for size in SIZES)]
    heading += ["all rounds", "burst of one", "cold", "remote", "doorbells", "bytes fetched"]
    rows = [
        [
            f"`{subject}`",
            *(cell(report, f"fwd/{subject}/{size}") for size in SIZES),
            cell(report, f"fwd/{subject}/64", "mean_ns"),
            *(cell(report, f"{group}/{subject}/64") for group in OTHER_GROUPS),
            cell(report, f"fwd/{subject}/64", "doorbells", 3),
            cell(report, f"fwd/{subject}/64", "fetched_bytes", 0),
        ]
        for subject in SUBJECTS
    ]
    return table(heading, rows)


def targets_table(report: Report) -> str:
    rows = [[row.title, f"{row.value:.2f}", row.goal, row.verdict] for row in results(report)]
    return table(["Measure", "Result", "Target", ""], rows)


def cores_table(report: Report) -> str:
    rows = [
        [f"`{group}`", *(cell(report, f"{group}/{who}/64") for who in ("net_ib_direct", "raw_rings"))]
        for group in ("one_core", "two_cores", "two_cores_pinned", "two_cores_poller")
    ]
    return table(["ns of wall time for each packet", "`net_ib_direct`", "`raw_rings`"], rows)


def projection_table(report: Report) -> str:
    rows = []
    for size in SIZES:
        larger = cost(report, f"fwd/net_ib_direct/{size}") - cost(report, "fwd/net_ib_direct/64")
        core_ns = 2 * cost(report, "two_cores/net_ib_direct/64") + larger
        cells = []
        for rate in RATES_GBPS:
            mpps = 1000 * rate / (8 * (size + WIRE_OVERHEAD))
            most, fewest = (math.ceil(mpps / each) for each in QP_MPPS)
            qps = f"{fewest} to {most}" if fewest != most else most
            cells.append(f"{mpps:.0f} Mpps; {mpps * core_ns / 1000:.1f}; {qps}")
        rows.append([f"{size} B", *cells])
    return table(["Frame", *(f"{rate} Gb/s: rate; cores; QPs" for rate in RATES_GBPS)], rows)


def plot(report: Report) -> str:
    costs = {subject: cost(report, f"fwd/{subject}/64") for subject in SUBJECTS}
    parts = ['<text x="12" y="24" font-weight="bold">ns to forward a 64-byte frame</text>']
    for index, (subject, value) in enumerate(costs.items()):
        y, width = 40 + 28 * index, 400 * value / max(costs.values())
        colour = "#1f6feb" if subject.startswith("net_ib") else "#8c959f"
        parts += [
            f'<text x="122" y="{y + 15}" text-anchor="end">{subject}</text>',
            f'<rect x="130" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{136 + width:.0f}" y="{y + 15}">{value:.1f}</text>',
        ]
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="590" height="216"'
    style = 'font-family="sans-serif" font-size="14"><rect width="590" height="216" fill="white"/>'
    return "\n".join([opening, style, *parts, "</svg>\n"])


def figures(report: Report) -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    context = report["context"]
    no_fast_free, sse42, portable = (
        cost(report, f"{group}/net_ib_direct/64") for group in ("no_fast_free", "sse42", "portable")
    )
    return f"""
Medians of one `./run bench`, on {context["num_cpus"]} CPUs ({cpu[1] if cpu else "unknown model"}).
The last six columns are for 64 bytes.

![Cost of each subject](benchmarks.svg)

{costs_table(report)}

At 64 bytes `net_ib_direct` costs {no_fast_free:.1f} ns without `MBUF_FAST_FREE`, {sse42:.1f} with SSE4.2, and {portable:.1f} in its portable form.

{cores_table(report)}

{targets_table(report)}

### A projection to line rate

This is arithmetic, not a measurement. Cores are for forwarding a full link, if `two_cores` held on
hardware and for more cores. QPs are for an adapter that handles {QP_MPPS[0]} to {QP_MPPS[1]} Mpps on each, which is an
estimate: `ibpmd-perf selftest` measures it. The adapter's total rate and PCIe may set lower limits.

{projection_table(report)}
"""


def main(report: Report) -> None:
    page = DOCS / "benchmarks.md"
    before, _, rest = page.read_text().partition(BEGIN)
    page.write_text(before + BEGIN + figures(report) + END + rest.partition(END)[2])
    (DOCS / "benchmarks.svg").write_text(plot(report))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
