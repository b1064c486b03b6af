"""DPDK's own examples and Open vSwitch, unmodified."""

import shutil
from ipaddress import ip_address
from pathlib import Path

import pytest
from harness import BUILD, frames, run, wait_until

EXAMPLES = Path("/usr/share/dpdk/examples")
VSWITCHD = Path("/usr/lib/openvswitch-switch-dpdk/ovs-vswitchd-dpdk")


@pytest.fixture(scope="module")
def shared(module_lab):
    module_lab.up("--hosts", "3")
    return module_lab


def example(name):
    """The packaged example, compiled once for each version of DPDK."""
    sources = [source for source in sorted((EXAMPLES / name).glob("*.c"))
               if not source.match("*_route_parse.c")]  # Other sources include those.
    if not sources:
        pytest.skip("needs the package dpdk-doc")
    version = run("pkg-config", "--modversion", "libdpdk").stdout.strip()
    program = BUILD / "test/e2e" / f"dpdk-{version}" / name
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        flags = run("pkg-config", "--cflags", "--libs", "libdpdk").stdout.split()
        run("cc", "-DALLOW_EXPERIMENTAL_API", f"-I{EXAMPLES}/common", *sources, *flags,
            "-o", f"{program}.new", timeout=300)
        Path(f"{program}.new").rename(program)
    return program


def test_l2fwd_forwards_both_ways(shared):
    left = shared.frame_port("h2", "ip=10.0.0.2/24")
    right = shared.frame_port("h3", "ip=10.0.0.3/24")
    l2fwd = shared.dpdk("h1", example("l2fwd"), "ip=10.0.0.11/24,id=1", "ip=10.0.0.12/24,id=2",
                        options=["-p", "3", "-q", "2", "-T", "0"], lcores=1)
    l2fwd.wait_for("entering main loop")
    for sender, receiver, via, src, dst in ((left, right, "10.0.0.11", "10.0.0.2", "10.0.0.3"),
                                            (right, left, "10.0.0.12", "10.0.0.3", "10.0.0.2")):
        sent = frames.udp(sender.mac(), frames.neighbour_mac(via), src, dst, b"l2fwd")
        sender.send(sent)
        assert receiver.expect(frames.carries(frames.UDP))[12:] == sent[12:]
    for program in l2fwd, left, right:
        program.quit()


def test_l3fwd_routes_ipv4_and_ipv6_between_subnets(shared):
    # l3fwd's built-in routes lead 198.18.N.0/24 and 2001:200:0:N::/64 to port N.
    def on_subnet(n, host):
        return f"ip=198.18.{n}.{host}/24,ip=2001:200:0:{n}::{host}/64"

    ends = [shared.frame_port(host, f"{on_subnet(n, 2)},gw=198.18.{n}.1,gw=2001:200:0:{n}::1")
            for n, host in enumerate(["h2", "h3"])]
    l3fwd = shared.dpdk("h1", example("l3fwd"), on_subnet(0, 1) + ",id=1", on_subnet(1, 1) + ",id=2",
                        options=["-p", "3", "--config", "(0,0,0),(0,1,0),(1,0,0),(1,1,0)"],
                        lcores=1, memory=["--no-huge", "-m", "512"])
    l3fwd.wait_for("entering main loop")
    for address in "198.18.{}.2", "2001:200:0:{}::2":
        for near, far in (0, 1), (1, 0):
            src, dst = (str(ip_address(address.format(n))) for n in (near, far))
            ends[near].send(frames.udp(ends[near].mac(), frames.ANY_MAC, src, dst, b"l3fwd"))
            arrived = frames.parse(ends[far].expect(frames.carries(frames.UDP)))
            assert (arrived.src, arrived.dst, arrived.payload[8:]) == (src, dst, b"l3fwd")
    assert l3fwd.stats(0)["opackets"] >= 2 and l3fwd.stats(1)["opackets"] >= 2
    for program in l3fwd, *ends:
        program.quit()


def test_open_vswitch_passes_a_ping_from_an_internal_port(shared):
    if not VSWITCHD.exists() or not shutil.which("ovsdb-server"):
        pytest.skip("needs the package openvswitch-switch-dpdk")
    namespace = shared.namespace()
    folder = shared.folder / "ovs"
    folder.mkdir()
    env = {**shared.subnet.env,
           **{f"OVS_{kind}DIR": str(folder) for kind in ("RUN", "LOG", "DB", "SYSCONF")}}

    def vsctl(*words):
        return run("ovs-vsctl", "--timeout=60", *words, env=env).stdout.strip()

    run("ovsdb-tool", "create", env=env)
    shared.spawn("ovsdb-server", f"--remote=punix:{folder}/db.sock", env=env, name="ovsdb")
    wait_until((folder / "db.sock").exists, "the database's socket")
    shared.hugepages(256)  # Open vSwitch insists on --in-memory, which needs them.
    eal = "--no-pci --file-prefix ovs -d librte_net_ib.so"
    vsctl("--no-wait", "init", "--", "set", "Open_vSwitch", ".", "other_config:dpdk-init=true",
          "other_config:per-port-memory=true", "other_config:pmd-maxsleep=500",
          f'other_config:dpdk-extra="{eal}"')
    control = f"--unixctl={folder}/control"
    switch = shared.spawn(*namespace.inside(*shared.subnet.on("h1", VSWITCHD, control)),
                          env=env, name="vswitchd")
    switch.wait_for("DPDK Enabled - initialized")
    # The bridge has a MAC address of its own, as any guest behind it would.
    vsctl("add-br", "br0", "--", "set", "bridge", "br0", "datapath_type=netdev",
          "other_config:hwaddr=02:11:22:33:44:55", "--", "add-port", "br0", "ib0", "--",
          "set", "interface", "ib0", "type=dpdk", 'options:dpdk-devargs="net_ib0,port=1"',
          "options:n_rxq=2")
    assert vsctl("get", "interface", "ib0", "error") == "[]"
    vsctl("wait-until", "interface", "ib0", "link_state=up")
    namespace.run("ip", "link", "set", "br0", "up")
    namespace.run("ip", "address", "add", "10.0.1.1/24", "dev", "br0")

    peer = shared.tap_host("h2", "10.0.1.2/24")
    namespace.run("ping", "-c", "3", "-i", "0.05", "-w", "30", "-s", "1472", "10.0.1.2")
    peer.run("ping", "-c", "3", "-i", "0.05", "-w", "30", "10.0.1.1")
    peer.testpmd.quit()

    vsctl("del-port", "ib0")
    run("ovs-appctl", f"--target={folder}/control", "exit", "--cleanup", env=env)
    assert switch.wait() == 0
