"""IP traffic between net_ib and Linux's own ib_ipoib."""

import re

import pytest
from harness import frames, tshark, wait_until
from harness.capture import broken_packets
from harness.linux_peer import BLUE_MTU, BLUE_PKEY, LINUX, MTU, OURS, Tap, bracketed, ip_devargs

pytest_plugins = "harness.linux_peer"

FAR = {4: "192.0.2.2", 6: "2001:db8::2"}
GROUPS = {4: "239.129.2.3", 6: "ff05::7:8:9:a"}  # An Ethernet address cannot hold either.


def echo_over_tcp(client, server, version, megabytes=1):
    port = 5000 + version
    server.start(f"socat -t30 TCP{version}-LISTEN:{port},reuseaddr 'EXEC:tee {server.folder}/got'")
    target = f"TCP:{bracketed(server.addresses[version])}:{port}"
    server.wait_listening("tcp", port)
    client.sh(f"cd {client.folder}; head -c {megabytes << 20} /dev/urandom >sent"
              f" && socat -t30 - {target} <sent >back")
    assert client.sha256("sent") == server.sha256("got") == client.sha256("back")


def udp_with(payload):
    return lambda frame: frames.carries(frames.UDP)(frame) and frame.endswith(payload)


def add_far_network(router, enter_far):
    """Cables FAR to the router, whose veth `near` has its other end `far` in that namespace."""
    router.sh("ip address add 192.0.2.1/24 dev near; ip address add 2001:db8::1/64 dev near nodad;"
              "ip link set near up")
    enter_far(f"ip address add {FAR[4]}/24 dev far; ip address add {FAR[6]}/64 dev far nodad;"
              "ip link set far up; ip route add default via 192.0.2.1;"
              "ip route add default via 2001:db8::1")
    router.wait("ip address show near scope link -tentative | grep inet6")


def forwarding(on):
    return f"sysctl net.ipv4.ip_forward={on:d} net.ipv6.conf.all.forwarding={on:d}"


def test_the_guest_has_a_console_and_runs_the_stock_driver(linux):
    linux.console.popen.stdin.write(b"echo taint=[$(cat /sys/module/ib_ipoib/taint)]\n")
    linux.console.wait_for(r"taint=\[\]")  # An unsigned or out-of-tree module has letters here.
    assert f"mtu {MTU} " in linux.sh("ip link show ib0")


@pytest.mark.parametrize("first", ["ibpmd", "linux"])
def test_pings_pass_both_ways_up_to_the_mtu_and_fragmented(lab, linux, path, first):
    ends = [Tap(lab, devargs=f"path={path}"), linux][:: 1 if first == "ibpmd" else -1]
    for version in 4, 6:
        for asker, answerer in ends, ends[::-1]:
            address = answerer.addresses[version]
            asker.ping(address)
            asker.ping_full_mtu(address)
            asker.ping(address, 5001)


def test_tcp_through_net_tap_arrives_whole_whichever_side_connects(lab, linux, path):
    tap = Tap(lab, devargs=f"path={path}", net_tap=True)
    echo_over_tcp(tap, linux, 4)
    echo_over_tcp(linux, tap, 6)


def test_linux_is_pinned_and_pinned_again_under_a_tcp_transfer(lab, linux):
    capture = lab.capture()
    tap = Tap(lab, net_tap=True, options=["--rxq=4", "--txq=4"])

    def is_pinned(version):
        """To another of our QPs than the first, which is the one that broadcasts name."""
        first = tap.port.telemetry("/net_ib/info,0")["qpn"]
        address = linux.neighbour(OURS[version])
        return address and 0 < int.from_bytes(address[1:4], "big") - first < 16

    for version in 4, 6:
        linux.ping(OURS[version])
        wait_until(lambda: is_pinned(version), f"a pin for IPv{version}")
    assert not broken_packets(capture.stop())

    # The sender goes on, slowly, for as long as the file `more` is there.
    tap.start(f"socat -u TCP4-LISTEN:5004,reuseaddr CREATE:{tap.folder}/got")
    tap.wait_listening("tcp", 5004)
    linux.sh("cd /tmp; : >more; echo 'while test -e /tmp/more; do head -c 20000 /dev/urandom; done"
             f" | tee /tmp/sent | socat -u - TCP:{OURS[4]}:5004; : >/tmp/done' >transfer; rm -f done")
    linux.start("sh /tmp/transfer")
    wait_until((tap.folder / "got").exists, "the connection")

    def renewals():
        return tap.port.xstats()["rx_pins_renewed"]

    def expect_a_pin_and_more_data():
        wait_until(lambda: is_pinned(4), "the new pin")
        size = (tap.folder / "got").stat().st_size
        wait_until(lambda: (tap.folder / "got").stat().st_size > size + 100_000, "more data")

    # Linux lets a broadcast overwrite an entry only when that is a second old.
    before = renewals()
    wait_until(lambda: tap.sh(f"arping -b -f -w30 -I ib0 {LINUX[4]}") and renewals() > before,
               "a broadcast to move Linux to the first QP")
    expect_a_pin_and_more_data()
    lab.subnet.fault("h3", "fatal")
    tap.port.wait_for("net_ib0: recovered")
    expect_a_pin_and_more_data()
    linux.sh("rm /tmp/more")
    linux.wait("test -e /tmp/done")
    wait_until(lambda: linux.sha256("sent") == tap.sha256("got"), "the whole transfer")


@pytest.mark.parametrize("first", ["ibpmd", "linux"])
def test_udp_passes_when_the_driver_resolves_and_answers_by_itself(lab, linux, first):
    port = lab.frame_port("h3", ip_devargs(OURS))
    mac = port.mac()
    heard = linux.listen(7000)

    def ibpmd_sends(version):
        text = f"to-linux-{version}"
        port.send(frames.udp(mac, frames.ANY_MAC, OURS[version], LINUX[version], text.encode(),
                             dst_port=7000))
        wait_until(lambda: text in heard(), text)

    def linux_sends(version):
        linux.send(OURS[version], 9, f"from-linux-{version}")
        packet = frames.parse(port.expect(udp_with(b"from-linux-%d" % version)))
        assert (packet.dst_mac, packet.src) == (mac, LINUX[version])

    for version in 4, 6:
        for step in (ibpmd_sends, linux_sends)[:: 1 if first == "ibpmd" else -1]:
            step(version)


def test_stock_testpmd_answers_linux_s_ping(lab, linux):
    lab.testpmd("h3", "", options=[f"--max-pkt-len={MTU + 18}"]).start("icmpecho")
    linux.ping(OURS[4])
    linux.ping_full_mtu(OURS[4])


def test_arping_accepts_replies_from_the_driver_and_from_an_application(lab, linux):
    lab.frame_port("h3", "ip=10.0.0.3/24")
    Tap(lab)
    for address in "10.0.0.3", OURS[4]:  # It wants its own address back, flags and all.
        linux.sh(f"arping -f -w10 -I ib0 {address}")


def test_multicast_and_broadcast_reach_listening_sockets_both_ways(lab, linux):
    tap = Tap(lab)
    port = 7100
    for sender, listener in (tap, linux), (linux, tap):
        for address in *GROUPS.values(), "10.0.0.255", "255.255.255.255":
            port += 1
            heard = listener.listen(port, address if address in GROUPS.values() else None)
            # A join is answered before the switches are programmed, so the first may be lost.
            wait_until(lambda: sender.send(address, port, "hello") or "hello" in heard(), address)


def test_groups_from_the_device_arguments_hear_linux(lab, linux):
    groups = {4: "239.130.0.1", 6: "ff05::1:2:3:4"}
    port = lab.frame_port("h3", ",".join(f"group={group}" for group in groups.values()))
    for version, mac in (4, "01:00:5e:02:00:01"), (6, "33:33:00:03:00:04"):
        wanted = udp_with(b"group-%d" % version)
        wait_until(lambda: linux.send(groups[version], 9, f"group-{version}")
                   or any(map(wanted, port.received)), groups[version])
        assert frames.parse(port.expect(wanted)).dst_mac == mac


def test_a_child_interface_talks_on_its_partition_at_its_mtu_and_on_no_other(lab, linux):
    ours, child = {4: "10.1.0.1", 6: "fd01::1"}, {4: "10.1.0.2", 6: "fd01::2"}
    linux.add_child(child)
    outsider = lab.frame_port("h3", ip_devargs(ours), promiscuous=True)
    tap = Tap(lab, ours, devargs=f"pkey={BLUE_PKEY:#x}", mtu=BLUE_MTU)
    tap.ping_full_mtu(child[4], BLUE_MTU)
    linux.ping_full_mtu(ours[6], BLUE_MTU)
    linux.ping(ours[4], 9000)
    tap.ping(child[6], 9000)

    # The outsider has the same port and addresses. Whatever leaked to it came before this.
    linux.send("10.0.0.255", 9, "last")
    outsider.expect(udp_with(b"last"))
    packets = filter(None, map(frames.parse, outsider.received))
    assert not [packet for packet in packets if packet.src in child.values()]


@pytest.fixture
def linux_router(linux):
    linux.change("ip netns add far", undo="ip netns delete far")
    linux.change("ip link add near type veth peer far netns far", undo="ip link delete near")
    linux.change(forwarding(True), undo=forwarding(False))
    add_far_network(linux, lambda script: linux.sh(f"ip netns exec far dash -ec '{script}'"))
    return linux


def test_pings_are_routed_through_linux_both_ways(lab, linux_router):
    tap = Tap(lab)
    for version in 4, 6:
        tap.sh(f"ip route add default via {LINUX[version]}")
        assert "ttl=63" in tap.ping(FAR[version])
        from_far = f"ip netns exec far ping -n -c1 -W30 {OURS[version]}"
        assert "ttl=63" in linux_router.sh(from_far)


def test_the_driver_routes_through_linux_as_its_gateway(lab, linux_router):
    port = lab.frame_port("h3", f"{ip_devargs(OURS)},gw={LINUX[4]},gw={LINUX[6]}")
    for version, request, reply in (4, 8, 0), (6, 128, 129):
        body = b"\0\1\0\1routed-%d" % version
        port.send(frames.icmp(port.mac(), frames.ANY_MAC, OURS[version], FAR[version], request,
                              body))
        answer = frames.parse(port.expect(lambda frame: frame.endswith(body)))
        assert (answer.src, answer.payload[0]) == (FAR[version], reply)


def test_pings_are_routed_through_a_router_behind_net_ib_both_ways(lab, linux):
    router, far = Tap(lab), lab.namespace()
    router.sh(f"ip link add near type veth peer far netns {far.name} && {forwarding(True)}")
    add_far_network(router, lambda script: far.run("sh", "-ec", script))
    for version in 4, 6:
        route = f"{FAR[version]} via {OURS[version]}"
        linux.change(f"ip route add {route}", undo=f"ip route delete {route}")
        assert "ttl=63" in linux.ping(FAR[version])
        assert "ttl=63" in far.run("ping", "-n", "-c1", "-W30", LINUX[version]).stdout


def test_an_ethernet_client_gets_a_lease_from_dnsmasq_and_keeps_it_through_a_reset(lab, linux):
    linux.start("dnsmasq --keep-in-foreground --port=0 --user=root --no-ping --interface=ib0"
                " --dhcp-range=10.0.0.100,10.0.0.199 --dhcp-leasefile=/tmp/leases")
    linux.wait_listening("udp", 67)
    tap = Tap(lab, addresses={})
    capture = lab.capture()

    def lease():
        output = tap.sh("busybox udhcpc -i ib0 -f -q -n -T1 -t25 -s /bin/true")
        return re.search(rf"lease of (\S+) obtained from {LINUX[4]}", output)[1]

    address = lease()
    tap.sh(f"ip address add {address}/24 dev ib0")
    linux.ping(address)
    lab.subnet.fault("h3", "fatal")
    tap.port.wait_counter("ib_resets", 1)
    tap.port.wait_link()
    assert lease() == address
    assert [line.split()[2] for line in linux.sh("cat /tmp/leases").splitlines()] == [address]

    # RFC 4390: hardware type 32, no address in the header, and a request for broadcast replies.
    requests = tshark(capture.stop(), "dhcp.type == 1", "dhcp.hw.type", "dhcp.hw.len",
                      "dhcp.flags.bc")
    assert set(requests) in ({("0x20", "0", "1")}, {("0x20", "0", "True")})  # By tshark's version.


ADVERTISE = ("dnsmasq --keep-in-foreground --conf-file=/dev/null --pid-file --port=0 --user=root"
             " --interface=ib0 --leasefile-ro --log-facility=- --dhcp-range=fd00::,ra-only")
DEFAULT_ROUTE = "ip -6 route show default | grep 'via fe80:'"


def test_linux_advertises_itself_as_a_router_and_redirects_us(lab, linux):
    linux.change(forwarding(True), undo=forwarding(False))
    linux.start(ADVERTISE)
    tap = Tap(lab, addresses={})
    tap.wait(DEFAULT_ROUTE)
    tap.wait("ip -6 address show ib0 scope global -tentative | grep fd00:")
    tap.ping(LINUX[6])

    # Only the router knows that this address is on the link.
    neighbour = "fd02::1"
    Tap(lab, {6: neighbour}, host="h1").sh("ip route add fd00::/64 dev ib0")
    linux.change(f"ip route add {neighbour} dev ib0", undo=f"ip route delete {neighbour}")
    tap.wait(f"ping -n -c1 -W1 {neighbour} && ip route get {neighbour} | grep -v 'via fe80:'")
    tap.ping(neighbour)


def test_linux_takes_a_router_behind_net_ib_and_keeps_it_through_a_reset(lab, linux):
    router = Tap(lab)
    router.sh(forwarding(True))
    router.wait("ip address show ib0 scope link -tentative | grep inet6")
    linux.undo.callback(linux.sh, "ip -6 address flush ib0 dynamic; ip -6 route flush proto ra")
    router.start(ADVERTISE)
    linux.wait(DEFAULT_ROUTE)
    gateway = linux.sh(DEFAULT_ROUTE).split()[2]
    before = linux.neighbour(gateway)

    lab.subnet.fault("h3", "fatal")
    wait_until(lambda: linux.neighbour(gateway) != before, "the announcement")
    linux.sh(DEFAULT_ROUTE)  # Linux deletes it if the announcement lacks the router flag.
    linux.ping(f"{gateway}%ib0")


def test_duplicate_addresses_are_detected_from_either_side(lab, linux):
    tap = Tap(lab)
    linux.ping(OURS[6])
    tap.sh(f"ip address add {LINUX[6]}/64 dev ib0; ip address add fd00::77/64 dev ib0")
    tap.wait(f"ip address show ib0 dadfailed | grep {LINUX[6]}/")
    tap.wait("ip address show ib0 -tentative | grep fd00::77/")

    linux.change("ip address add fd00::77/64 dev ib0", undo="ip address delete fd00::77/64 dev ib0")
    linux.wait("ip address show ib0 dadfailed | grep fd00::77/")
    linux.complaints()


@pytest.mark.parametrize("queues, devargs", [(4, "path=direct"), (4, "path=verbs"),
                                             (1, "single_qp=1")])
def test_linux_accepts_traffic_from_every_send_queue(lab, linux, queues, devargs):
    def arrived():
        return int(linux.sh("awk '/^Udp: [0-9]/ { print $3 }' /proc/net/snmp"))  # NoPorts

    options = [f"--txq={queues}", f"--rxq={queues}", f"--tx-ip={OURS[4]},{LINUX[4]}"]
    testpmd = lab.testpmd("h3", f"{ip_devargs(OURS)},{devargs}", options=options)

    def send_from_each_queue(count):
        wanted = arrived() + count * queues
        testpmd.cmd("set fwd rxonly", f"set burst {count}", "start tx_first 1")
        wait_until(lambda: arrived() == wanted, lambda: f"{wanted} packets, not {arrived()}")
        testpmd.stop()

    send_from_each_queue(1)  # These wait for the neighbour, and then leave by the service's QP.
    capture = lab.capture()
    send_from_each_queue(16)
    sources = tshark(capture.stop(), "udp.dstport == 9 and not icmp", "infiniband.deth.srcqp")
    qpns = [int(qpn, 16) for (qpn,) in sources]
    assert [qpns.count(qpn) for qpn in set(qpns)] == [16] * queues
    advertised = int.from_bytes(linux.neighbour(OURS[4])[1:4], "big")
    assert (advertised in qpns) == (devargs == "single_qp=1")


def test_a_peer_in_connected_mode_falls_back_to_datagrams(lab, linux):
    mode = "/sys/class/net/ib0/mode"
    linux.change(f"echo connected >{mode} && ip link set ib0 mtu 65520",
                 undo=f"echo datagram >{mode}")
    linux.complaints()  # It warns that multicast cannot be that large.
    tap = Tap(lab)
    capture = lab.capture()
    for version in 4, 6:
        tap.ping_full_mtu(LINUX[version])
        linux.ping_full_mtu(OURS[version])
    echo_over_tcp(tap, linux, 4)

    packets = capture.stop()
    senders = tshark(packets, "arp", "arp.src.proto_ipv4", "arp.src.hw")
    flags = {(address == LINUX[4], link_address[:2]) for address, link_address in senders}
    assert flags == {(True, "80"), (False, "00")}
    assert ("65480",) in tshark(packets, "tcp.flags.syn == 1", "tcp.options.mss_val")
    assert not broken_packets(packets)
