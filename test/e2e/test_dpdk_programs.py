"""DPDK's own examples and Open vSwitch, unmodified."""

import re
import shutil
import struct
from ipaddress import ip_address
from pathlib import Path

import pytest
from harness import frames, run, wait_until
from harness.examples import EXAMPLES, example

VSWITCHD = Path("/usr/lib/openvswitch-switch-dpdk/ovs-vswitchd-dpdk")


@pytest.fixture(scope="module")
def shared(module_lab):
    partitions = module_lab.folder / "partitions.conf"
    partitions.write_text("Default=0x7fff,ipoib:ALL=full;\nFar=0x8001,ipoib:ALL=full;\n")
    module_lab.up("--hosts", "3", "--partitions", partitions)
    return module_lab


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


class Between:
    """An example on h1, with port 0 on the subnet `near`.0/24 of h2, and port 1 on `far` of h3."""

    def __init__(self, lab, name, near, far, *options, devargs="", **more):
        self.addresses = f"{near}.2", f"{far}.2"
        self.sender = lab.frame_port("h2", f"ip={near}.2/24,gw={near}.1", mtu=2044)
        self.receiver = lab.frame_port("h3", f"ip={far}.2/24,pkey=0x8001,{devargs}".strip(","),
                                       mtu=2044)
        ports = [f"ip={near}.1/24,{devargs}", f"ip={far}.1/24,pkey=0x8001,{devargs}"]
        self.program = lab.dpdk("h1", example(name), *(port.strip(",") for port in ports),
                                options=options, memory=["--no-huge", "-m", "768"],
                                **{"lcores": 1, **more})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.program.kill()  # Most examples have no other end.
        self.sender.quit()
        self.receiver.quit()

    def frame(self, payload, **ports):
        return frames.udp(self.sender.mac(), frames.ANY_MAC, *self.addresses, payload, **ports)

    def arrival(self):
        return frames.parse(self.receiver.expect(frames.carries(frames.UDP))).payload

    def carry_flows(self):
        for port in range(1000, 1016):
            self.sender.send(self.frame(b"flow %d" % port, src_port=port))
            assert self.arrival()[8:] == b"flow %d" % port

    def has_used_both_queues(self):
        return all(self.program.xstats()[f"rx_qp{qp}_packets"] > 0 for qp in (0, 1))


PAYLOAD = bytes(range(250)) * 8


def test_ip_fragmentation_cuts_a_long_packet_in_two(shared):
    with Between(shared, "ip_fragmentation", "100.10.0", "100.20.0", "-p", 3, "-q", 2) as path:
        path.program.wait_for("entering main loop")
        path.sender.send(path.frame(PAYLOAD))
        first, second = path.arrival(), path.arrival()
        assert len(first) <= 1480 and (first + second)[8:] == PAYLOAD


def test_ip_reassembly_joins_two_fragments(shared):
    with Between(shared, "ip_reassembly", "100.10.0", "100.20.0", "-p", 3, "-q", 2,
                 "--maxflows=64") as path:
        path.program.wait_for("entering main loop")
        datagram = path.frame(PAYLOAD)[34:]
        for part, place in (datagram[:1000], 0x2000), (datagram[1000:], 1000 // 8):
            frame = frames.ip(path.sender.mac(), frames.ANY_MAC, *path.addresses, frames.UDP, part)
            header = frame[14:20] + struct.pack("!H", place) + frame[22:24] + bytes(2) + frame[26:34]
            path.sender.send(frame[:14] + frames.with_checksum(header, 10) + part)
        assert path.arrival() == datagram


def test_ipv4_multicast_carries_a_group_to_another_partition(shared):
    group = "224.0.0.102"  # The example sends it to port 1.
    with Between(shared, "ipv4_multicast", "10.1.0", "10.2.0", "-p", 3, "-q", 2,
                 devargs=f"group={group}") as path:
        path.program.wait_for("entering main loop")
        frame = frames.udp(path.sender.mac(), "01:00:5e:00:00:66", "10.1.0.2", group, b"to all")
        # A join is answered before the switches are programmed, so the first may be lost.
        wait_until(lambda: path.sender.send(frame) or
                   any(each.endswith(b"to all") for each in path.receiver.received), "the packet")


def test_l3fwd_power_sleeps_on_interrupts_of_two_queues(shared):
    with Between(shared, "l3fwd-power", "1.1.1", "2.1.1", "-p", 3, "--interrupt-only",
                 "--parse-ptype", "--config", "(0,0,0),(0,1,0),(1,0,0)") as path:
        path.program.wait_for("sleeps until interrupt triggers")
        path.carry_flows()
        path.program.wait_for("is waked up from rx interrupt")
        assert path.has_used_both_queues()


def test_rxtx_callbacks_forwards_with_the_adapters_timestamps(shared):
    with Between(shared, "rxtx_callbacks", "10.3.0", "10.4.0", "-t") as path:
        path.program.wait_for("forwarding packets")
        path.carry_flows()


def test_ip_pipeline_insists_on_jumbo_frames_and_forwards_on_two_queues(shared):
    script = shared.folder / "pipeline.cli"
    script.write_text("""mempool M buffer 2304 pool 8K cache 256 cpu 0
link IN port 0 rxq 2 128 M txq 1 512 promiscuous on rss 0 1
link OUT port 1 rxq 1 128 M txq 1 512 promiscuous on
pipeline P period 10 offset_port_id 0 cpu 0
pipeline P port in bsz 32 link IN rxq 0
pipeline P port in bsz 32 link IN rxq 1
pipeline P port out bsz 32 link OUT txq 0
pipeline P table match stub
pipeline P port in 0 table 0
pipeline P port in 1 table 0
pipeline P table 0 rule add match default action fwd port 0
thread 1 pipeline P enable
""")
    # It listens for commands on TCP, so it gets a namespace.
    with Between(shared, "ip_pipeline", "10.5.0", "10.6.0", "-s", script, devargs="mtu=9000",
                 lcores=2, wrapper=shared.namespace().inside()) as path:
        path.carry_flows()
        assert path.has_used_both_queues()


def test_flow_filtering_sends_one_address_to_queue_1(shared):
    program = example("flow_filtering")
    has_templates = "non-template" in (EXAMPLES / "flow_filtering/main.c").read_text()
    sender = shared.frame_port("h2", "ip=192.168.1.9/24")
    filtering = shared.dpdk("h1", program, "ip=192.168.1.1/24,ip=192.168.1.2/24", lcores=1,
                            options=["--non-template"] if has_templates else [])
    filtering.wait_for("initializing port: 0 done")

    def send(address):
        sender.send(frames.udp(sender.mac(), frames.ANY_MAC, "192.168.1.9", address, b"filter"))

    # It does not say when its rule is in place.
    filtering.wait_until(lambda: send("192.168.1.1") or "queue=0x1" in filtering.log, "queue 1")
    before = filtering.xstats()["rx_q0_packets"]
    send("192.168.1.2")
    filtering.wait_counter("rx_q0_packets", before + 1)
    for each in filtering, sender:
        each.quit()


def test_ports_come_from_the_environment_for_a_program_that_has_no_place_for_them(shared):
    ports = "net_ib0,ip=10.7.0.1/24; net_ib1,pkey=0x8001"
    testpmd = shared.testpmd("h1", wrapper=["env", f"IBPMD_VDEV={ports}"])
    for port in 0, 1:
        testpmd.wait_link(port)
    asker = shared.frame_port("h2", "ip=10.7.0.2/24")
    asker.send(frames.udp(asker.mac(), frames.ANY_MAC, "10.7.0.2", "10.7.0.1", b"hello"))
    asker.wait_neighbour("10.7.0.1", testpmd)
    for each in testpmd, asker:
        each.quit()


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
