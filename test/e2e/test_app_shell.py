"""ibpmd-shell, from the command line and from scripts."""

import re
import signal

import pytest
from app_programs import ONE, SHELL, TWO, eal, json_lines, run_on, shell, start_ping_responder
from harness import SOURCE


@pytest.fixture(scope="module")
def fabric(module_lab):
    """Three hosts. h2 answers ping."""
    module_lab.up("--hosts", 3)
    start_ping_responder(module_lab, "h2", TWO + ",group=239.1.2.3")
    return module_lab


def lids(lab):
    return {host["name"]: host["lid"] for host in lab.subnet.status()["hosts"]}


def test_ping_is_answered_by_another_host(fabric, path):
    output = shell(fabric, "h1", f"{ONE},path={path}", "ping 10.0.0.2; ping fd00::2 count 1").stdout
    assert len(re.findall(r"64 bytes from 10\.0\.0\.2: icmp_seq=\d ttl=64 time=", output)) == 3
    assert "3 packets transmitted, 3 received, 0% packet loss" in output
    assert "64 bytes from fd00::2: icmp_seq=1" in output


def test_ping_works_while_forwarding_runs_and_leaves_it_running(fabric):
    ping, streams = json_lines(shell(
        fabric, "h1", ONE, "set fwd rxonly; start; ping 10.0.0.2 count 1 json; show fwd stats json"))
    assert ping["received"] == 1 and streams[0]["lcore"] == 0


@pytest.mark.parametrize("vdev, commands, message", [
    (ONE, "ping 10.0.0.77 count 1 timeout 0.5", "no host in this partition has that address"),
    (ONE, "ping 10.0.0.2 size 2017", "size must be a whole number from 0 to 2016"),
    (ONE, "port stop 0; ping 10.0.0.2", "use 'port start 0'"),
    (ONE, "leave 239.9.9.9", "has not joined"),
    (ONE, "sa node 999", "no record"),
    ("net_ib0", "ping 10.0.0.2", "use 'address add 10.0.0.1/24'"),
    ("net_ib0,dev=mlx9_9", "help", "net_ib0 could not be probed"),
    ("net_null0", "show ib", "this needs a net_ib port"),
    ("net_null0", "show port info 5", "there is no port '5'; use 0 or all"),
    ("net_ring0", "start; port stop all", "'stop' it first"),
])
def test_a_failed_command_says_why_and_sets_the_status(fabric, vdev, commands, message):
    result = shell(fabric, "h1", vdev, commands + "; help quit", check=False)
    assert result.returncode == 1 and message in result.stderr
    assert "close the ports" not in result.stdout


def test_every_show_prints_text_and_json(fabric):
    listed = re.findall(r"^show ([a-z| ]+?) *\[", shell(fabric, None, "net_null0", "help").stdout,
                        re.MULTILINE)
    shows = [" ".join(["show", *words.split()[:-1], last])
             for words in listed for last in words.split()[-1].split("|")]
    assert len(shows) >= 14
    shows = [show + " interval 0.01" * show.endswith("rates") for show in shows]
    as_json = shell(fabric, "h1", ONE, "; ".join(f"{show} json" for show in shows))
    assert len(json_lines(as_json)) == len(as_json.stdout.splitlines()) == len(shows)
    assert json_lines(shell(fabric, "h1", ONE, "; ".join(shows))) == []


def test_show_ib_and_neighbours_agree_with_the_subnet(fabric):
    ping, (ib,), neighbours = json_lines(shell(
        fabric, "h1", ONE, "ping 10.0.0.2 count 1 json; show ib json; show neighbours json"))
    port = fabric.subnet.status()["hosts"][0]["devices"][0]["ports"][0]
    assert (ib["lid"], ib["gid"], ib["sm_lid"]) == (port["lid"], port["gid"], port["sm_lid"])
    assert (ib["state"], ib["hca_path"], ib["pkey"]) == ("running", "direct", "0xffff")
    assert ib["simulated"]
    assert [n["lid"] for n in neighbours if n["address"] == "10.0.0.2"] == [lids(fabric)["h2"]]


def test_addresses_and_groups_change_at_run_time(fabric):
    ping, joined, addresses = json_lines(shell(fabric, "h1", "net_ib0", """
        address add 10.0.0.5/24; join 239.1.2.3; ping 10.0.0.2 count 1 json; show groups json
        leave 239.1.2.3; address del 10.0.0.5/24; show addresses json"""))
    assert ping["received"] == 1
    assert "ff12:401b:ffff::f01:203" in [group["mgid"] for group in joined]
    assert "10.0.0.5" not in [address["address"] for address in addresses]


def test_a_port_works_again_after_a_stop_and_after_a_reset(fabric):
    ping = "port start all; ping 10.0.0.2 count 1 json"
    pings = json_lines(shell(fabric, "h1", ONE, f"port stop 0; {ping}; port reset 0; {ping}"))
    assert [ping["received"] for ping in pings] == [1, 1]


def test_sa_and_smp_agree_with_the_subnet_and_need_no_port(fabric):
    h1, h3 = lids(fabric)["h1"], lids(fabric)["h3"]
    commands = ["sa nodes", f"sa node {h3}", f"sa path {h3}", "sa groups", "sa ports", "sa links",
                f"smp nodeinfo {h3}", "smp nodeinfo 0,1,3", f"smp portinfo {h3} 1", "smp pkeys 0",
                f"show counters {h3}", "show fabric", "sa info", "sa services",
                "smp switchinfo 0,1", "smp nodedesc 0"]
    result = run_on(fabric, "h1", SHELL, *eal(), "--", "-c", " json;".join([*commands, ""]))
    nodes, node, path, groups, _, links, by_lid, by_route, port, pkeys, counters, fabric_map, *_ = (
        json_lines(result))
    assert len(nodes) == 4 and node in nodes and len(links) == 6
    assert (path["slid"], path["dlid"], port["lid"], counters["lid"]) == (h1, h3, h3, h3)
    assert "ff12:401b:ffff::ffff:ffff" in [group["mgid"] for group in groups]
    assert by_lid["port_guid"] == by_route["port_guid"] == node["port_guid"]
    assert (node["node_type"], port["state"], path["mtu"]) == ("adapter", "active", 4096)
    assert pkeys == [{"index": 0, "pkey": "0xffff"}]
    (switch,) = [entry for entry in fabric_map if entry["type"] == "switch"]
    assert [link["to_lid"] for link in switch["links"]] == list(lids(fabric).values())


def test_each_column_of_an_sa_table_is_a_field_of_its_records(fabric):
    tables = run_on(fabric, "h1", SHELL, *eal(), "--", "-c", "sa nodes; sa ports; sa groups").stdout
    assert "-" not in tables.split()


def test_a_node_name_cannot_steer_the_terminal(lab):
    topology = lab.folder / "hostile.topo"
    topology.write_text('Switch 2 "sw"\n[1] "a\x1b[2Jb"[1]\n\nHca 1 "a\x1b[2Jb"\n[1] "sw"[1]\n')
    lab.up("--topology", topology)
    output = run_on(lab, "h1", SHELL, *eal(), "--", "-c", "show fabric; sa nodes; smp nodedesc 0")
    assert "\x1b" not in output.output and output.stdout.count("a?[2Jb") == 3


@pytest.mark.parametrize("mode, sends, receives", [
    ("io", True, True), ("macswap", True, True), ("rxonly", False, True), ("txonly", True, False),
])
def test_forwarding_modes_move_packets_as_in_testpmd(lab, mode, sends, receives):
    process = lab.spawn(SHELL, *eal("net_null0", "net_null1", lcores=2), "--", "-c",
                        f"set fwd {mode}; start; show rates count 9999 interval 0.02")
    process.wait_for(r"^1 .*[1-9].* up$")
    assert process.interrupt() == 0
    _, rx_pps, _, _, tx_pps, *_ = re.search(r"^1 .*[1-9].* up$", process.log, re.M)[0].split()
    assert (float(tx_pps) > 0, float(rx_pps) > 0) == (sends, receives)


def test_the_sample_scripts_run(fabric):
    for name, expected in [("health", "this port"), ("flood", "tx_packets")]:
        script = SOURCE / f"config/shell/{name}.cmd"
        assert expected in run_on(fabric, "h1", SHELL, *eal(ONE), "--", "--cmdline-file", script).stdout
    responder = fabric.spawn(SHELL, *eal("net_ib0,ip=10.0.0.3/24"), "--", "--cmdline-file",
                             SOURCE / "config/shell/responder.cmd", host="h3")
    responder.wait_for("forwarding started")
    shell(fabric, "h1", ONE, "ping 10.0.0.3 count 1")
    assert responder.interrupt(signal.SIGTERM) == 0


def test_a_script_saved_on_windows_names_the_line_that_failed(lab):
    script = lab.folder / "saved.cmd"
    script.write_bytes("\ufeff# first\r\n\r\nshow port summary\r\nstrat\r\nhelp\r\n".encode())
    result = run_on(lab, None, SHELL, *eal("net_null0"), "--", "--cmdline-file", script, check=False)
    assert result.returncode == 1 and "net_null0" in result.stdout
    assert f"{script}:4: unknown command 'strat'; did you mean 'start'?" in result.stderr


def test_a_pipe_is_a_script_with_no_prompt_or_echo(lab):
    result = run_on(lab, None, SHELL, *eal("net_null0"), input="show port stats json\n")
    assert len(json_lines(result)) == len(result.stdout.splitlines()) == 1


def test_naming_the_driver_with_d_as_well_does_no_harm(fabric):
    run_on(fabric, "h1", SHELL, "-d", "librte_net_ib.so", *eal(ONE), "--", "-c", "show ib")
