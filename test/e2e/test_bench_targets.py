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
    assert judge(quiet(DIRECT, 9, 10, 30) + quiet(RAW, 29, 29, 1)) == (2.9, "met")
    assert judge(quiet(DIRECT, 9, 10, 30) + quiet(RAW, 24, 24, 99)) == (2.4, "MISSED")


def test_only_a_miss_beyond_the_noise_fails_the_run():
    near, far = (quiet(DIRECT, 10) + quiet(RAW, cost) for cost in (28, 27))
    assert judge(near) == (2.8, "missed, within the noise")
    assert not runner["misses_a_target"]({"benchmarks": near})
    assert runner["misses_a_target"]({"benchmarks": far})


def test_the_gain_from_a_second_core_is_held_against_that_of_bare_rings():
    ours = quiet("one_core/net_ib_direct/64", 18) + quiet("two_cores/net_ib_direct/64", 12)
    bare = quiet("one_core/raw_rings/64", 6) + quiet("two_cores/raw_rings/64", 3)
    assert judge(ours + bare) == (0.75, "missed, within the noise")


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
