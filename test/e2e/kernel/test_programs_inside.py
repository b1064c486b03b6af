"""Stock testpmd and ibpmd's programs carry traffic on the real kernel."""

import json

from app_programs import PERF, SHELL
from harness.guest_programs import GuestDpdkProgram
from harness.linux_peer import LINUX, ip_devargs

INSIDE = {4: "10.0.0.9", 6: "fd00::9"}
# So much longer than ARP frames, which reach applications too, that bytes tell how many arrived.
SIZE = 1400


class Responder(GuestDpdkProgram):
    READY = "forwarding started"


def arrived(port):
    return port.stats()["ibytes"] // SIZE


def test_testpmd_exchanges_packets_with_a_simulated_host(lab, guest):
    outside = lab.testpmd("h1", "ip=10.0.0.1/24",
                          options=[f"--tx-ip=10.0.0.1,{INSIDE[4]}", f"--txpkts={SIZE}"])
    inside = guest.testpmd(f"ip={INSIDE[4]}/24", memory=guest.hugepages(),
                           options=[f"--tx-ip={INSIDE[4]},10.0.0.1", f"--txpkts={SIZE}"])
    libraries = guest.sh(f"grep -E 'hfi1verbs|ibpmd-sim-preload' /proc/{inside.pid}/maps")
    assert "hfi1verbs" in libraries and "ibpmd-sim-preload" not in libraries

    for sender, receiver in (inside, outside), (outside, inside):
        receiver.start("rxonly")
        sender.send(251, lambda port=receiver: arrived(port))
        receiver.stop()
    for port in inside, outside:
        stats = port.stats()
        assert stats["opackets"] == stats["ibytes"] // SIZE == 251
        assert stats["ierrors"] == stats["oerrors"] == stats["imissed"] == 0, port.xstats()

    # Each side sends back what it receives.
    inside.start("5tswap")
    outside.cmd("set fwd 5tswap", "start tx_first")
    outside.wait_until(lambda: arrived(outside) > 500, "packets to go round")
    outside.stop()
    inside.stop()


def test_ping_with_the_ib_ipoib_of_the_same_kernel(guest):
    pings = "; ".join(f"ping {address} count 1 size {size} timeout 30 json"
                      for address in LINUX.values() for size in (0, 1995))
    shell = guest.dpdk(SHELL, ip_devargs(INSIDE), kind=Responder, link=False,
                       options=["-c", f"{pings}; set fwd icmpecho; start; wait; stop"])
    answers = [json.loads(line) for line in shell.log.splitlines() if line.startswith("{")]
    assert [ping["received"] for ping in answers] == [1] * 4

    guest.sh("ip neighbour flush all")
    for address in INSIDE.values():
        guest.ping_full_mtu(address)
    assert shell.interrupt() == 0


def test_selftest_passes_and_does_not_call_the_adapter_simulated(guest):
    report_path = guest.shared / "selftest.json"
    guest.run(PERF, *guest.eal("selftest"), "--", "selftest", "--time", 0.1, "--wait", 60,
              "--json", report_path)
    report = json.loads(report_path.read_text())
    verdicts = {finding["check"]: finding["verdict"] for finding in report["findings"]}
    for check in ["verbs to verbs", "multicast, verbs to verbs", "joins", "datagram with a GRH",
                  "datagram without a GRH", "SA tables", "traps", "SMPs", "port reset"]:
        assert verdicts[check] == "ok", report["findings"]
    assert verdicts["direct path"] == "skip"
    assert report["adapter"]["device"] == guest.device()
    assert not report["simulated"]


def test_a_port_can_be_named_by_the_kernels_interface(guest):
    inside = guest.testpmd(f"dev=ib0,ip={INSIDE[4]}/24")
    assert inside.telemetry("/net_ib/info,0")["device"] == guest.sh("ls /sys/class/infiniband").strip()
