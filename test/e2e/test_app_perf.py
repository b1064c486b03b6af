"""ibpmd-perf's measurements, against the simulator's own counts and on other drivers."""

import os
import re
import shutil
import signal
import struct
import time

import pytest
from app_programs import ONE, PERF, TWO, eal, memif, perf, run_on, start_perf
from harness import run

TO_TWO = ["--to", "10.0.0.2"]
FAULTS = ["lost", "reordered", "duplicated", "corrupt"]


def counters(lab, host):
    return next(h["counters"] for h in lab.subnet.status()["hosts"] if h["name"] == host)


def drops(lab):
    return sum(count for host in ("h1", "h2") for name, count in counters(lab, host).items()
               if name.startswith("dropped_"))


def test_counts_equal_the_fabrics_own(lab, path):
    lab.up()
    receiver = start_perf(lab, "h2", f"{TWO},path={path}", "recv")
    capture = lab.capture()
    sender = perf(lab, "h1", f"{ONE},path={path}", "send", *TO_TWO, "--size", "64,imix,2058",
                  "--count", 600, "--rate", "5kpps", "--flows", 6)
    received = receiver.finish()

    for result in sender["results"] + received["results"]:
        assert [result[name] for name in ["sent", "received", *FAULTS]] == [600, 600, 0, 0, 0, 0]
    on_wire = [line.split() for line in run(
        "tshark", "-r", capture.stop(), "-o", "udp.check_checksum:TRUE", "-Y", "udp.dstport == 18515",
        "-T", "fields", "-e", "udp.checksum.status", "-e", "udp.srcport", "-e", "ip.len",
    ).stdout.splitlines()]
    control = sum(result["control_packets"] for result in sender["results"])
    assert len(on_wire) == 1800 + control == 1800 + received["control_packets"]
    assert {status for status, _, _ in on_wire} == {"1"}
    assert len({port for _, port, _ in on_wire}) == 6
    frame_bytes = sum(600 * result["mean_frame_bytes"] for result in received["results"])
    assert sum(int(length) + 14 for _, _, length in on_wire) == round(frame_bytes) + 64 * control
    assert sender["simulated"] and received["simulated"] and "SIMULATED" in receiver.log


def test_an_injected_loss_of_one_percent_is_reported_as_the_simulator_counts_it(lab):
    subnet = lab.up()
    receiver = start_perf(lab, "h2", TWO, "recv")
    subnet.fault("h1", "loss", 0.01)
    before = drops(lab)
    (result,) = perf(lab, "h1", ONE, "send", *TO_TWO, "--count", 20000, "--rate", "20kpps")["results"]
    report = receiver.finish()
    (seen,) = report["results"]

    assert (seen["received"], seen["lost"]) == (result["received"], result["lost"])
    # The simulator's counts include questions, answers and ARP, of which it loses a few too.
    injected = counters(lab, "h1")["dropped_loss"]
    overflowed = (counters(lab, "h2")["dropped_no_buffer"]
                  + report["port_counters"].get("rx_ring_full", 0))
    assert drops(lab) - before >= injected and 0 <= injected + overflowed - result["lost"] <= 6
    assert 0.7 < 100 * (result["lost"] - overflowed) / 20000 < 1.3
    assert result["loss_percent"] == pytest.approx(result["lost"] / 200)


def test_the_share_of_line_rate_follows_the_links_width_and_speed(lab):
    lab.up("--rate", "1xQDR")
    (result,) = perf(lab, "h1", ONE, "send", *TO_TWO, "--no-peer", "--size", 2058, "--count", 50,
                     "--rate", "0.1%")["results"]
    assert result["offered_mpps"] * 1e6 == pytest.approx(0.001 * 8e9 / 8 / 2082)
    assert result["line_rate_percent"] == pytest.approx(result["mpps"] * 1e6 * 2082 * 8 / 8e9 * 100)


def test_flows_cross_several_queues_in_order_over_ipv6(lab):
    lab.up()
    reflector = start_perf(lab, "h2", TWO, "reflect", "--queues", 3, lcores=3)
    (result,) = perf(lab, "h1", ONE, "send", "--to", "fd00::2", "--queues", 2, "--flows", 101,
                     "--count", 901, "--rate", "5kpps")["results"]
    assert [result[name] for name in ["received", "reached_peer", *FAULTS]] == [901, 901, 0, 0, 0, 0]
    by_queue = reflector.finish()["port_counters"]
    assert all(by_queue[f"rx_q{queue}_packets"] > 0 for queue in range(3))


def test_a_group_is_counted_at_its_receiver(lab):
    lab.up()
    receiver = start_perf(lab, "h2", TWO + ",group=239.1.2.3", "recv")
    # The subnet manager routes a group some time after the join, so early packets may be lost.
    perf(lab, "h1", ONE, "send", "--to", "239.1.2.3", "--no-peer", "--count", 500, "--rate", "1kpps")
    (result,) = receiver.finish()["results"]
    assert result["sent"] == 500 and result["received"] > 0


def test_damage_on_the_way_is_told_apart(lab):
    """A capture of real packets is edited, and replayed into `recv`."""
    sent, edited = lab.folder / "sent.pcap", lab.folder / "edited.pcap"
    perf(lab, None, f"net_pcap0,tx_pcap={sent}", "send", "--no-peer", "--count", 100, "--size", 200)
    data = sent.read_bytes()
    records, at = [], 24
    while at < len(data):
        size = 16 + struct.unpack_from("=I", data, at + 8)[0]
        records.append(bytearray(data[at:at + size]))
        at += size
    hello, packets, goodbyes = records[:1], records[1:101], records[101:]
    packets[10][-1] ^= 1
    packets[20:22] = packets[21], packets[20]
    packets.insert(31, packets[30])
    del packets[50:53], packets[-2:]
    edited.write_bytes(data[:24] + b"".join(hello + packets + goodbyes))

    receiver = start_perf(lab, None, f"net_pcap0,rx_pcap={edited}", "recv", ready="Run from")
    (result,) = receiver.finish()["results"]
    assert [result[name] for name in ["sent", "received", *FAULTS]] == [100, 94, 5, 1, 1, 1]


def test_it_runs_between_two_processes_on_another_driver(lab):
    reflector = start_perf(lab, None, memif(lab, "server"), "reflect", ready="")
    reflector.wait_until((lab.folder / "memif").exists, "the memif socket")
    report = perf(lab, None, memif(lab, "client"), "send", "--count", 500, "--rate", "5kpps")
    assert (report["format_version"], report["simulated"]) == (1, False)
    assert (report["results"][0]["peer"], report["results"][0]["received"]) == ("reflect", 500)


def test_a_stall_of_the_sender_shows_in_the_latency_of_every_packet_that_it_delayed(lab):
    sender = start_perf(lab, None, "net_ring0", "latency", "--rate", "1kpps", "--time", 2,
                        ready="1 s  sent")
    sender.popen.send_signal(signal.SIGSTOP)
    time.sleep(0.6)  # The stall itself.
    sender.popen.send_signal(signal.SIGCONT)
    assert sender.wait() == 0
    (result,) = sender.report()["results"]
    assert result["received"] == 2000
    assert list(result["latency_us"]) == ["min", "p50", "p90", "p99", "p99.9", "p99.99", "max"]
    # With coordinated omission, one packet would be slow. Here 200 waited for 0.4 s or more.
    assert result["latency_us"]["p90"] > 300_000


def test_ctrl_c_gives_a_summary_of_what_was_sent(lab):
    sender = start_perf(lab, None, "net_ring0", "send", "--rate", "2kpps", "--time", 1000,
                        ready=r"1 s  sent [\d.]+ k?pps, .*b/s, [\d.]+% of line rate")
    report = sender.finish()
    (result,) = report["results"]
    assert report["interrupted"] and result["received"] == result["sent"] > 0
    assert re.search(rf"^64 .* {result['sent']} +{result['sent']} +0 ", sender.log, re.MULTILINE)


def test_rfc2544_passes_a_clean_path_and_fails_a_lossy_one(lab):
    subnet = lab.up()
    start_perf(lab, "h2", TWO, "recv")
    search = ["rfc2544", *TO_TWO, "--rate", "2kpps", "--time", 0.25, "--resolution", 50]
    (clean,) = perf(lab, "h1", ONE, *search)["results"]
    assert clean["lost"] == 0 and 0 < clean["mpps"] <= 0.002 and len(clean["trials"]) == 1

    subnet.fault("h1", "loss", 0.05)
    (tolerant,) = perf(lab, "h1", ONE, *search, "--max-loss", 20)["results"]
    assert tolerant["lost"] > 0 and tolerant["trials"][0]["passed"]
    (strict,) = perf(lab, "h1", ONE, *search, check=False)["results"]
    first, second, *_ = strict["trials"]
    assert not first["passed"] and second["sent"] <= first["sent"] / 2
    assert strict["limited_by"] == "loss"


def test_mistakes_in_the_set_up_are_named(lab):
    lab.up()
    start_perf(lab, "h2", TWO, "recv", "--mtu", 1500)
    for vdev, arguments, message in [
        (ONE, ["send"], "name the peer, such as --to"),
        ("net_ib0", ["send", *TO_TWO], "ip=10.0.0.1/24"),
        (ONE, ["send", "--to", "10.0.0.9", "--wait", 3], "no answer from 10.0.0.9"),
        (ONE, ["latency", *TO_TWO], "run 'reflect' there"),
        (ONE, ["send", *TO_TWO, "--size", 2000], "raise its --mtu"),
        (ONE, ["send", *TO_TWO, "--html", "/no/such/folder"], "cannot write /no/such/folder"),
    ]:
        result = run_on(lab, "h1", PERF, *eal(vdev), "--", *arguments, check=False)
        assert result.returncode == 1 and message in result.stderr, result.output


# Runs in the page, after layout.
INSPECTION = """<script>
const drawn = [...document.querySelectorAll('svg')].filter(svg => {
  const frame = svg.getBoundingClientRect();
  const parts = [...svg.querySelectorAll('circle, text')].map(part => part.getBoundingClientRect());
  return svg.querySelector('circle') && parts.every(part => part.width > 0 &&
      part.left >= frame.left && part.right <= frame.right &&
      part.top >= frame.top && part.bottom <= frame.bottom);
});
document.title = `plots ${drawn.length}/${document.querySelectorAll('svg').length}, ` +
    `rows ${document.querySelector('table').rows.length}, ` +
    `sideways ${[document.documentElement, ...document.querySelectorAll('.scroll, section')]
        .some(box => box.scrollWidth > box.clientWidth)}`;
</script>"""


def test_the_html_report_draws_its_plots_in_a_browser_with_no_other_file(lab):
    browser = shutil.which("chromium")
    if not browser:
        pytest.skip("chromium is not on PATH")
    page = lab.folder / "report.html"
    perf(lab, None, "net_ring0", "rfc2544", "--size", "64,imix,1514", "--time", 0.05, "--html", page)
    assert not re.search(r'<script|src=|url\(|href="(?!data:)', page.read_text())

    page.write_text(page.read_text() + INSPECTION)
    flags = ["--headless", "--window-size=1100,900",
             "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
             "--disable-background-networking", "--disable-component-update",
             f"--user-data-dir={lab.folder}/browser", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = run(browser, *flags, "--dump-dom", page.as_uri(), timeout=120).stdout
    assert "<title>plots 3/3, rows 4, sideways false</title>" in shown
