"""Choosing a port, the errors of a bad host, and what an operator can see."""

import re

import pytest
from harness import SOURCE, frames
from harness.dpdk import eal_arguments, net_ib


@pytest.fixture(scope="module")
def shared(module_lab):
    module_lab.up("--set", "h1:devices=3",
                  "--set", "h1/mlx5_0:ethernet", "--set", "h1/mlx5_1:down")
    return module_lab


def output_of_testpmd(lab, host, devargs="", wrapper=(), level="info"):
    """Starts testpmd and ends it at once. That must work even if its port does not."""
    arguments = [word.replace("pmd.net.ib:info", f"pmd.net.ib:{level}")
                 for word in eal_arguments(lab.unique("brief"), [net_ib(devargs)])]
    result = lab.subnet.run(host, *wrapper, "dpdk-testpmd", *arguments, "--",
                            "--total-num-mbufs=4096", "--no-mlockall")
    return result.output


def test_the_default_port_is_the_first_active_infiniband_one(shared):
    port = shared.frame_port("h1")
    assert port.telemetry("/net_ib/info,0")["device"] == "mlx5_2"
    port.quit()


def test_naming_an_ethernet_port_says_why_it_cannot_serve(shared):
    assert re.search("net_ib0: .*mlx5_0.*Ethernet", output_of_testpmd(shared, "h1", "dev=mlx5_0"))


def test_too_little_lockable_memory_gives_the_limit_and_the_fix(lab):
    lab.up("--enforce-memlock")
    output = output_of_testpmd(lab, "h1", wrapper=["prlimit", "--memlock=65536"])
    assert "locked-memory limit is 64 KiB" in output and "ulimit -l" in output


def test_the_log_type_sets_how_much_the_driver_says(shared):
    assert "link up" in output_of_testpmd(shared, "h2", level="info")
    assert "link up" not in output_of_testpmd(shared, "h2", level="warning")


def test_telemetry_shows_ports_neighbours_groups_the_sa_and_recovery(shared):
    ours = shared.frame_port("h1", "ip=10.0.0.1/24,group=239.1.2.3")
    peer = shared.frame_port("h2", "ip=10.0.0.2/24")
    ours.send(frames.udp(ours.mac(), frames.ANY_MAC, "10.0.0.1", "10.0.0.2", b"hello"))
    peer.expect(frames.carries(frames.UDP))

    assert ours.telemetry("/net_ib/list") == [0]
    theirs = peer.telemetry("/net_ib/info,0")
    neighbours = ours.telemetry("/net_ib/neighbours,0")
    assert neighbours["count"] == 1
    assert neighbours["0"]["address"] == "10.0.0.2"
    assert all(neighbours["0"][key] == theirs[key] for key in ("lid", "qpn", "gid"))
    assert ours.telemetry("/net_ib/neighbours,0,1") == {"count": 1}

    def joined():
        groups = ours.telemetry("/net_ib/groups,0")
        return any(groups[str(n)]["address"] == "239.1.2.3" and groups[str(n)]["mlid"] >= 0xC000
                   for n in range(groups["count"]))

    ours.wait_until(joined, "the group")
    assert ours.telemetry("/net_ib/sa,0")["lid"] == theirs["sm_lid"]
    assert ours.telemetry("/net_ib/recovery,0")["resets"] == 0
    shared.subnet.fault("h1/mlx5_2", "fatal")
    ours.wait_until(lambda: ours.telemetry("/net_ib/recovery,0")["resets"] == 1, "a reset")
    assert ours.telemetry("/net_ib/recovery,0")["last_cause"]

    for bad in "", ",1", ",x", ",0,x", ",70000":
        assert ours.telemetry(f"/net_ib/info{bad}") is None
    ours.quit()
    peer.quit()


def test_the_manual_explains_every_xstat(shared):
    port = shared.frame_port("h2")
    manual = "".join(page.read_text() for page in (SOURCE / "docs").glob("*.md"))
    ethdevs_own = re.compile(r"[rt]x_(good_\w+|q\d+_\w+|errors|missed_errors|mbuf_allocation_errors)")

    def without_prefix(name):
        return re.sub("^(rx|tx|(ib_)?mad)_", "", name)

    names = [re.sub(r"qp\d+", "qpN", name) for name in port.xstats()
             if not ethdevs_own.fullmatch(name)]
    assert len(names) > 30
    assert [name for name in names if not re.search(f"`({name}|{without_prefix(name)})`", manual)] == []
    port.quit()


def test_every_feature_in_the_manual_names_tests_that_exist():
    rows = re.findall(r"^\| ([^|]+) \| (?:yes|partly) \|([^|]*)\|",
                      (SOURCE / "docs/ethdev.md").read_text(), re.MULTILINE)
    sources = "".join(path.read_text() for pattern in ("*.cpp", "*.py")
                      for path in (SOURCE / "test").rglob(pattern))
    assert len(rows) > 20
    for feature, cell in rows:
        tests = re.findall(r"`(\w+)`", cell)
        assert tests, feature
        assert all(re.search(rf"(, |def ){test}[()]", sources) for test in tests), feature
