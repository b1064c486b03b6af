"""Each reason for a link that is down, a failed join and a failed ping is named, with its fix."""

import json

import pytest
from app_programs import PERF, SHELL, eal, run_on, shell, start_ping_responder

H1, H2, H3 = (f"0x0202c90300000{number}00" for number in (1, 2, 3))
PARTITIONS = f"""
Default=0x7fff,ipoib:ALL=full;
Plain=0x10:ALL=full;
Limited=0x20,ipoib:{H1}=limited,{H2}=limited,{H3}=full;
Jumbo=0x30,ipoib,mtu=5:ALL=full;
Fast=0x40,ipoib,rate=17:ALL=full;
Odd=0x50,ipoib:
    mgid=ff12:401b::f01:203,sl=1
    ALL=full;
"""


@pytest.fixture(scope="module")
def fabric(module_lab):
    """h1 has an MTU of 2048, h4 no cable, and h5 a disabled port. h2 answers ping, and h3 does not."""
    partitions = module_lab.folder / "partitions.conf"
    partitions.write_text(PARTITIONS)
    subnet = module_lab.up("--hosts", 5, "--partitions", partitions,
                           "--set", "h1:mtu=2048", "--set", "h4:down")
    subnet.run("h5", "ibportstate", "-D", 0, 1, "disable", check=False)
    start_ping_responder(module_lab, "h2", "net_ib0,ip=10.0.0.2/24", "net_ib1,pkey=0x20,ip=10.2.0.2/24")
    module_lab.frame_port("h3", "ip=10.0.0.3/24,group=239.3.3.3")
    return module_lab


def reason_of(port):
    return port.telemetry("/net_ib/info,0")["link_down_reason"]


LINK_FAULTS = pytest.mark.parametrize("host, pkey, cause, fix", [
    ("h4", "0xffff", "port is down, and finds no port at the far end", "cable"),
    ("h5", "0xffff", "port is down, because it is disabled", "ibportstate"),
    ("h1", "0x8077", "not in partition 0x8077: its P_Key table has 0xffff, ", f"add GUID {H1}"),
    ("h1", "0x8010", "partition 0x8010 has no IPoIB broadcast group", "'ipoib'"),
    ("h1", "0x8030", "MTU is 4096, and the port's link has only 2048", "mtu=4"),
    ("h1", "0x8040", "rate is 200 Gb/s, and the port's link has only 100", "rate="),
], ids=["cable", "disabled", "partition", "ipoib", "mtu", "rate"])


@LINK_FAULTS
def test_the_driver_says_why_its_link_is_down(fabric, host, pkey, cause, fix):
    port = fabric.frame_port(host, f"pkey={pkey}", link=False)
    port.wait_until(lambda: cause in reason_of(port), cause)
    assert fix in port.telemetry("/net_ib/info,0")["link_down_fix"]
    port.close()


@LINK_FAULTS
def test_selftest_says_the_same(fabric, host, pkey, cause, fix):
    result = run_on(fabric, host, PERF, *eal(), "--", "selftest", "--pkey", pkey, "--json", "-",
                    check=False)
    (failed,) = [each for each in json.loads(result.stdout)["findings"] if each["verdict"] == "fail"]
    assert cause in failed["detail"] and fix in failed["fix"]


def test_a_group_that_exists_with_other_parameters_is_named(fabric):
    port = fabric.frame_port("h1", "pkey=0x8050,group=239.1.2.3")
    port.wait_for(r"cannot join 239\.1\.2\.3 .*exists with SL 1, and the join asks for 0")
    port.close()


def test_a_query_from_a_port_with_no_cable_names_the_cable(fabric):
    result = shell(fabric, "h4", "net_null0", "sa node 1", check=False)
    assert result.returncode == 1 and "cable" in result.stderr


ROUTED = "ip=10.0.0.1/24,gw="


@pytest.mark.parametrize("devargs, destination, message", [
    ("ip=10.0.0.1/24", "10.0.0.3", "10.0.0.3 is there, but does not reply"),
    ("ip=10.0.0.1/24", "10.9.0.1", "no host in this partition has that address; for one beyond a router"),
    (ROUTED + "10.0.0.99", "10.9.0.1", "no reply from the gateway 10.0.0.99: no host"),
    (ROUTED + "10.0.0.3", "10.9.0.1", "the requests went to the gateway"),
    ("ip=10.2.0.1/24,pkey=0x20", "10.2.0.2", "limited member of partition 0x0020"),
    ("ip=10.0.0.1/24", "10.0.0.255", "no host replies to broadcasts"),
    ("ip=10.0.0.1/24", "239.9.9.9", "no host has joined 239.9.9.9"),
    ("ip=10.0.0.1/24", "239.3.3.3", "no member of 239.3.3.3 replies"),
    ("ip=10.0.0.1/24,pkey=0x8010", "10.0.0.2", "has no IPoIB broadcast group"),
], ids=["deaf", "absent", "no-gateway", "beyond-gateway", "limited", "broadcast", "no-group",
        "deaf-group", "link"])
def test_a_failed_ping_says_why(fabric, devargs, destination, message):
    result = shell(fabric, "h1", "net_ib0," + devargs, f"ping {destination} count 1 timeout 2",
                   check=False)
    assert result.returncode == 1 and message in result.stderr


def test_a_silent_sa_is_not_taken_for_a_missing_group_or_host(lab, subnet):
    start_ping_responder(lab, "h2", "net_ib0,ip=10.0.0.2/24")
    console = lab.spawn(SHELL, *eal("net_ib0,ip=10.0.0.1/24"), "--log-level", "pmd.net.ib:info",
                        "--", "-i", host="h1")
    console.wait_for("link up")
    subnet.fault("sm", "mad-loss", 1)
    console.popen.stdin.write(b"ping 10.0.0.2 count 1 timeout 1\n")
    console.wait_for(r"10\.0\.0\.2.*: the SA at LID \d+ does not answer")

    late = lab.frame_port("h2", "id=1", link=False)
    late.wait_for(r"link down: the SA at LID \d+ has not answered .*sminfo")


def test_a_failed_recovery_gives_its_cause(lab, subnet):
    port = lab.frame_port("h1", "removal_ms=1")
    subnet.fault("h1", "remove")
    reason = f"recovery has failed: the device with port GUID {H1} is away"
    port.wait_until(lambda: reason_of(port) == reason, reason)
