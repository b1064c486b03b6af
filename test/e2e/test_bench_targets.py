"""How `./run bench` turns repetitions into a verdict."""

import runpy

from harness import SOURCE

runner = runpy.run_path(str(SOURCE / "scripts/run_benchmarks.py"))
DIRECT, RAW = "fwd/net_ib_direct/64", "fwd/raw_verbs/64"


def quiet(name, *costs):
    return [{"run_name": name, "ns_per_packet": ns, "mean_ns": ns, "shared": 0} for ns in costs]


def shared(name, *costs):
    return [{**run, "shared": 0.5} for run in quiet(name, *costs)]


def aggregate(runs, kind):
    return [{**run, "aggregate_name": kind} for run in runs]


def judge(runs):
    (result,) = runner["results"]({"benchmarks": runs})
    return result.value, result.verdict


def test_a_target_is_met_or_missed_by_the_medians():
    assert judge(quiet(DIRECT, 9, 10, 30) + quiet(RAW, 25, 25, 1)) == (2.5, "met")
    assert judge(quiet(DIRECT, 9, 10, 30) + quiet(RAW, 24, 24, 99)) == (2.4, "MISSED")


def test_a_shared_core_neither_harms_nor_flatters():
    assert judge(quiet(DIRECT, 10) + shared(DIRECT, 20, 20) + quiet(RAW, 30)) == (3, "met")
    assert judge(quiet(DIRECT, 10) + quiet(RAW, 20) + shared(RAW, 40, 40)) == (2, "MISSED")


def test_there_is_no_verdict_without_a_quiet_repetition():
    for runs in (shared(DIRECT, 10) + quiet(RAW, 30), quiet(DIRECT, 10) + shared(RAW, 30)):
        assert judge(runs) == (3, "the core was shared: run it again")


def test_the_unfiltered_mean_takes_every_repetition():
    report = {"benchmarks": quiet(DIRECT, 10) + shared(DIRECT, 20, 30)}
    assert runner["median"](report, DIRECT, "mean_ns") == 20


def test_aggregates_count_only_when_a_report_has_nothing_else():
    aggregates = aggregate(quiet(DIRECT, 15), "median") + aggregate(quiet(DIRECT, 1), "stddev")
    assert judge(aggregates + quiet(RAW, 30)) == (2, "MISSED")
    assert judge(aggregates + quiet(DIRECT, 10) + quiet(RAW, 30)) == (3, "met")
