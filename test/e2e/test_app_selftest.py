"""ibpmd-perf selftest, on good hosts and on each kind of bad one."""

import json
import os

import pytest
from app_programs import PERF, eal, run_on

QUICK = ["--", "selftest", "--time", "0.1"]


def by_check(report):
    return {finding["check"]: finding for finding in report["findings"]}


def selftest(lab, host, *arguments, wrapper=()):
    result = run_on(lab, host, *wrapper, PERF, *eal(), *QUICK, "--json", "-", *arguments,
                    check=False, timeout=120)
    return result, json.loads(result.stdout)


def test_a_good_host_passes_on_both_paths_and_through_an_adapter_reset(lab):
    subnet = lab.up()
    data, page = lab.folder / "report.json", lab.folder / "report.html"
    process = lab.spawn(PERF, *eal(), *QUICK, "--await-reset", 30, "--json", data, "--html", page,
                        host="h1")
    process.wait_for("Reset mlx5_0 now", timeout=120)
    subnet.fault("h1", "fatal")
    assert process.wait(120) == 0, process.log

    report = json.loads(data.read_text())
    findings = by_check(report)
    for check in ["verbs to direct", "direct to verbs", "multicast, direct to verbs", "joins",
                  "datagram with a GRH", "SA tables", "traps", "port reset", "adapter reset"]:
        assert findings[check]["verdict"] == "ok", findings[check]
    for name, words in [("1 QP", "on 1 QP"), ("8 QPs", "on 8 QP"), ("the defaults", "compact"),
                        ("compact_av=0", "long"), ("one_pointer=0", "two pointers")]:
        assert words in findings[f"rate, {name}"]["detail"]
    assert "local length error" in findings["datagram longer than its buffer"]["detail"]
    assert {result["path"] for result in report["results"]} == {"direct", "verbs"}
    assert report["simulated"] and "SIMULATED" in process.log and "SIMULATED" in page.read_text()
    assert not [group for group in subnet.status()["groups"] if "7e57" in group["mgid"]]


def test_another_kind_of_adapter_skips_the_direct_path_and_says_so(lab):
    lab.up("--hca", "mlx4", "--set", "h1:no-qp0")
    result, report = selftest(lab, "h1")
    verdicts = {check: finding["verdict"] for check, finding in by_check(report).items()}
    assert result.returncode == 0, result.stderr
    assert [verdicts[check] for check in ("direct path", "verbs to verbs", "SMPs", "adapter reset")] == [
        "skip", "ok", "note", "skip"]


def test_an_sa_that_drops_table_queries_and_an_adapter_that_needs_relaxed_ordering_pass(lab):
    lab.up("--set", "h1:relaxed-ordering=required").fault("sm", "sa-restrict")
    result, report = selftest(lab, "h1")
    verdicts = {check: finding["verdict"] for check, finding in by_check(report).items()}
    assert result.returncode == 0, result.stderr
    assert [verdicts[check] for check in ("broadcast group", "SA tables", "direct to verbs")] == [
        "ok", "note", "ok"]


@pytest.fixture(scope="module")
def bad_hosts(module_lab):
    partitions = module_lab.folder / "partitions.conf"
    partitions.write_text("Default=0x7fff,ipoib:ALL=full;\nLimited=0x20,ipoib:ALL=limited;\n")
    module_lab.up("--hosts", 5, "--partitions", partitions, "--set", "h2:forbidden",
                  "--set", "h3:umad-forbidden", "--set", "h4:ethernet", "--set", "h5:down")
    return module_lab


@pytest.mark.parametrize("host, arguments, check, fix", [
    ("h1", ["--dev", "mlx9_9"], "devices", "give --dev one of mlx5_0"),
    ("h2", [], "verbs access", "/dev/infiniband/uverbs"),
    ("h3", [], "umad access", "/dev/infiniband/umad"),
    ("h4", [], "verbs access", "LINK_TYPE"),
    ("h1", ["--pkey", "0x8020"], "partition", "full member"),
])
def test_each_fault_of_the_set_up_comes_with_its_fix(bad_hosts, host, arguments, check, fix):
    result, report = selftest(bad_hosts, host, *arguments)
    failed = [finding for finding in report["findings"] if finding["verdict"] == "fail"]
    assert result.returncode == 1 and [finding["check"] for finding in failed] == [check]
    assert fix in failed[0]["fix"] and fix in result.stderr


def test_a_low_limit_on_locked_memory_is_pointed_out(bad_hosts):
    limited = ["prlimit", "--memlock=65536"]
    if os.geteuid() == 0:
        limited += ["setpriv", "--bounding-set=-ipc_lock"]
    finding = by_check(selftest(bad_hosts, "h5", wrapper=limited)[1])["locked memory"]
    assert finding["verdict"] == "warn" and "64 KiB" in finding["detail"]


def test_a_missing_subnet_manager_is_told_from_a_missing_cable(lab):
    lab.up("--no-sm")
    assert "opensm" in by_check(selftest(lab, "h1")[1])["link"]["fix"]


def test_a_wedged_adapter_still_gives_a_report(lab):
    lab.up().fault("h1", "wedge")
    result, report = selftest(lab, "h1", "--wait", 0.5)
    assert result.returncode == 1 and "does not return" in report["findings"][-1]["detail"]
