"""What a testpmd user types into ibpmd-shell works, or is answered with a pointer to testpmd."""

import re

import pytest
from app_programs import ONE, SHELL, TWO, eal, json_lines, run_on, shell, start_ping_responder
from harness import frames


@pytest.fixture(scope="module")
def fabric(module_lab):
    module_lab.up("--hosts", 3)
    start_ping_responder(module_lab, "h2", TWO)
    return module_lab


def test_the_habitual_commands_run_on_net_ib(fabric):
    shell(fabric, "h1", ONE, """
        show port info 0; show port stats all; show port summary all; show port xstats all nonzero
        clear port stats all; show fwd stats all; clear fwd stats all
        show config fwd; show config rxtx; show config cores; start tx_first; stop
        set fwd mac; set fwd 5tswap; set fwd io retry; set verbose 0; set burst 64; set nbcore 1
        set promisc all on; set promisc 0 off; set allmulti 0 on; set xstats-hide-zero on
        set txpkts 64,64; set txpkts 4000; set eth-peer 0 06:00:0a:00:00:02
        show port 0 rss-hash key; show port 0 rx_offload capabilities; show port 0 macs
        show port 0 tx_offload configuration; show rxq info 0 0; show txq info 0 0
        show device info all; dump_mempool; load /dev/null; help all; help ports; help show
        show neighbors; port stop all; port start all; port close all""")


@pytest.mark.parametrize("line", ["set fwd csum", "flow list 0", "csum set ip hw 0", "set vlan on",
                                  "port config 0 rxq 0 ring_size 512", "show port cap all", "help filters"])
def test_the_rest_point_to_testpmd(lab, line):
    result = shell(lab, None, "net_null0", line, check=False)
    assert result.returncode == 1 and "dpdk-testpmd" in result.stderr


def test_a_reconfigured_port_has_its_settings_and_still_works(fabric):
    (config,), (queue,), (rss,), ping = json_lines(shell(fabric, "h1", ONE, """
        port stop all; port config all rxd 256; port config all rxq 3; port config all txq 2
        port config mtu 0 1500; port start all; port config all rss udp
        show config rxtx json; show rxq info 0 2 json; show port 0 rss-hash key json
        set fwd rxonly; start; ping 10.0.0.2 count 1 json"""))
    assert [config[name] for name in ("rxq", "txq", "rxd", "mtu")] == [3, 2, 256, 1500]
    assert (queue["descriptors"], rss["types"], len(rss["key"])) == (256, ["udp"], 80)
    assert ping["received"] == 1


def test_a_refused_setting_leaves_the_port_working(fabric):
    result = run_on(fabric, "h1", SHELL, *eal(ONE), "--", "-i",
                    input="port config mtu 0 9000\nping 10.0.0.2 count 1\n")
    assert "at most, not 9000" in result.stderr and "1 received" in result.stdout


def test_addresses_filters_and_the_link_change(fabric):
    (own,), (listed,), groups, (on,), (down,) = json_lines(shell(fabric, "h1", ONE, """
        mac_addr set 0 02:00:00:00:00:01; mcast_addr add 0 01:00:5e:00:00:05; set promisc 0 on
        show port 0 macs json; show port 0 mcast_macs json; ping 10.0.0.2 count 1; show groups json
        show port info json; set link-down port 0; show port info json"""))
    assert (own["macs"], listed["macs"]) == (["02:00:00:00:00:01"], ["01:00:5E:00:00:05"])
    assert "ff12:401b:ffff::5" in [group["mgid"] for group in groups]
    assert on["promiscuous"] and on["link"] == "up" and down["link"].startswith("down")


def test_ports_are_attached_and_closed(lab):
    both, one = json_lines(shell(lab, None, "net_null0", """
        port attach net_null1; show port summary json; port close 0; start; show fwd stats json"""))
    assert [port["name"] for port in both] == ["net_null0", "net_null1"]
    assert [(stream["rx_port"], stream["tx_port"]) for stream in one] == [(1, 1)]


@pytest.mark.parametrize("mode, changed", [
    ("io", "{own} > 02:00:00:00:00:07, type 0x0800, 198.18.0.1 > 198.18.0.2"),
    ("macswap", "02:00:00:00:00:07 > {own}, type 0x0800, 198.18.0.1 > 198.18.0.2"),
    ("5tswap", "02:00:00:00:00:07 > {own}, type 0x0800, 198.18.0.2 > 198.18.0.1"),
])
def test_a_first_burst_circles_a_ring_and_each_mode_changes_it(lab, mode, changed):
    process = lab.spawn(SHELL, *eal("net_ring0"), "--", "-c", f"""
        set eth-peer 0 02:00:00:00:00:07; set fwd {mode}
        set burst 1; set verbose 2; start tx_first; wait""")
    process.wait_for(r"(?s)sends.*?\n.*?sends.*?\n")
    assert process.interrupt() == 0
    first, second, *_ = re.findall(r"sends 64 bytes in 1 segment\(s\), (.*)", process.log[:4000])
    assert second.startswith(changed.format(own=first.split()[0]))


def test_chained_frames_arrive_whole(fabric):
    receiver = fabric.frame_port("h3", "ip=10.0.0.3/24")
    shell(fabric, "h1", ONE, "set fwd rxonly; set txip 10.0.0.3; set txpkts 64,100,36; set burst 1; "
                             "start tx_first; ping 10.0.0.2 count 2")
    receiver.expect(lambda frame: frames.carries(frames.UDP)(frame) and len(frame) == 200)


def test_options_set_queues_mode_and_cores(lab):
    (queues,), config = json_lines(run_on(
        lab, None, SHELL, *eal("net_null0", lcores=3), "--", "--rxq=4", "--txq", "2", "--forward-mode=mac",
        "--nb-cores=1", "--burst=8", "-a", "-c", "show config rxtx json; show config fwd json"))
    assert (queues["rxq"], queues["txq"], config["mode"], config["burst"]) == (4, 2, "mac", 8)
    assert [(stream["queue"], stream["lcore"]) for stream in config["streams"]] == [(0, 1), (1, 1)]


def test_stats_period_forwards_and_reports_until_ctrl_c(lab):
    process = lab.spawn(SHELL, *eal("net_null0"), "--", "--forward-mode", "txonly", "--stats-period", "0.05")
    process.wait_for(r"(?s)txonly forwarding started.*tx_pps.*tx_pps")
    assert process.interrupt() == 0 and "tx_dropped" in process.log


def test_load_runs_a_script_and_refuses_one_that_loads_itself(lab):
    script = lab.folder / "again.cmd"
    script.write_text(f"show lcores json\nload {script}\n")
    result = shell(lab, None, "net_null0", f"load {script}", check=False)
    assert len(json_lines(result)) == 8 and "more than 8 deep" in result.stderr
