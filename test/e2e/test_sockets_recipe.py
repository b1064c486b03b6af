"""The manual's recipe for ordinary socket programs, and Linux as a router on top of it."""

import re
import shlex

import pytest
from harness import SOURCE, wait_until
from harness.linux_peer import Tap

NEAR, OURS, FAR = "10.0.0.2", "10.0.0.1", "192.0.2.2"


@pytest.fixture
def recipe(lab):
    """A namespace on h1 that is set up as the manual says, with its `testpmd`, and a peer on h2."""
    page = (SOURCE / "docs/applications.md").read_text()
    text = page.split("## Socket programs")[1].split("```")[1].replace("\\\n", "")
    *links, testpmd = re.findall(r"^# (.*)", text, re.M)
    eal, options = (shlex.split(part) for part in testpmd.split(" -- "))

    partitions = lab.folder / "partitions.conf"
    partitions.write_text("Default=0x7fff,ipoib,mtu=5:ALL=full;\n")
    lab.up("--partitions", partitions)
    host = lab.namespace()
    for command in links:
        host.run("sh", "-c", command)
    host.testpmd = lab.testpmd("h1", "", vdevs=eal[-1:], options=options, wrapper=host.inside(),
                               memory=["--no-huge", "-m", "512"])
    host.testpmd.cmd(*re.findall(r"^testpmd> (.*)", text, re.M))
    return host, Tap(lab, {4: NEAR}, "h2", mtu=4092)


def transfer(lab, sender, peer):
    peer.start(f"socat -u TCP4-LISTEN:5000,reuseaddr CREATE:{lab.folder}/got")
    peer.wait_listening("tcp", 5000)
    sender.run("sh", "-c", f"head -c 4000000 /dev/urandom | tee {lab.folder}/sent |"
                           f" socat -u - TCP:{NEAR}:5000")
    wait_until(lambda: peer.sha256("sent") == peer.sha256("got"), "the whole transfer")


def test_tcp_is_segmented_at_an_mtu_of_4092(lab, recipe):
    host, peer = recipe
    peer.ping_full_mtu(OURS, 4092)
    transfer(lab, host, peer)
    from_kernel, to_fabric = host.testpmd.stats(1), host.testpmd.xstats(0)
    assert from_kernel["ibytes"] / from_kernel["ipackets"] > 4092
    assert to_fabric["tx_bad_offload"] == to_fabric["tx_over_path_mtu"] == 0


def test_a_router_tells_of_the_smaller_mtu_and_resumes_after_a_reset(lab, recipe):
    router, peer = recipe
    far = lab.namespace()
    router.run("sh", "-ec", f"ip link add eth0 type veth peer name eth0 netns {far.name};"
               "ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up;"
               "echo 1 >/proc/sys/net/ipv4/ip_forward")
    far.run("sh", "-ec", f"ip address add {FAR}/24 dev eth0; ip link set eth0 up;"
            "ip route add default via 192.0.2.1")
    peer.sh(f"ip route add default via {OURS}")
    peer.ping_full_mtu(FAR, 1500)
    assert "mtu = 1500" in peer.attempt(f"ping -n -c1 -W30 -Mdo -s2016 {FAR}")[1]
    peer.ping(FAR, 2016)

    lab.subnet.fault("h1", "fatal")
    router.testpmd.wait_for("net_ib0: recovered")
    peer.port.wait_neighbour(OURS, router.testpmd)
    transfer(lab, far, peer)
