"""ibpmd-shell's commands for the fabric, against planted faults and against infiniband-diags."""

import json
import re

import pytest
from app_programs import ONE, SHELL, TWO, eal, json_lines, run_on, shell, start_ping_responder
from harness import run
from harness.build import data_file
from harness.wait import wait_until

# So that a busy machine makes no node look slow.
PATIENT = "timeout 60"
SPEEDS = {"2.5": "SDR", "5.0": "DDR", "10.0": "QDR", "14.0625": "FDR", "25.78125": "EDR",
          "53.125": "HDR", "106.25": "NDR"}
COUNTERS = {"SymbolErrorCounter": "symbol_errors", "LinkDownedCounter": "link_downed",
            "LinkErrorRecoveryCounter": "link_error_recoveries", "PortRcvErrors": "rcv_errors",
            "PortRcvRemotePhysicalErrors": "rcv_remote_physical_errors",
            "PortRcvSwitchRelayErrors": "rcv_switch_relay_errors",
            "PortXmitDiscards": "xmit_discards", "VL15Dropped": "vl15_dropped",
            "PortXmitConstraintErrors": "xmit_constraint_errors",
            "PortRcvConstraintErrors": "rcv_constraint_errors",
            "LocalLinkIntegrityErrors": "local_link_integrity_errors",
            "ExcessiveBufferOverrunErrors": "excessive_buffer_overruns"}


def up_fat_tree(lab, *options):
    """Spines s1 and s2. Leaves s3 to s5 have two hosts, two uplinks and two unused ports each."""
    lines = [f'Switch 4 "spine-{spine}"' for spine in (1, 2)]
    for leaf in (1, 2, 3):
        lines += [f'Switch 6 "MF0;leaf-{leaf}:MQM8700/U1"',
                  f'[1] "node{2 * leaf - 1} mlx5_0"[1]', f'[2] "node{2 * leaf} mlx5_0"[1]',
                  f'[3] "spine-1"[{leaf}]', f'[4] "spine-2"[{leaf}]']
    lines += [f'Hca 1 "node{host} mlx5_0"' for host in range(1, 7)]
    return lab.up("--topology", saved(lab, "\n".join(lines)), *options)


def saved(lab, text):
    path = lab.folder / lab.unique("file")
    path.write_text(text + "\n")
    return path


def ask(lab, commands, host="h1", **options):
    return run_on(lab, host, SHELL, *eal(), "--", "-c", commands, **options)


def failure(lab, commands, **options):
    result = ask(lab, commands, check=False, **options)
    assert result.returncode == 1
    return result.stderr


def check(lab, options=PATIENT, before="", **more):
    result = ask(lab, f"{before}; check fabric {options} json", check=False, **more)
    (report,) = json_lines(result)
    assert result.returncode == (1 if report["findings"] else 0), result.stderr
    return report


def places(report, *kinds):
    """Each finding's kind, LID and port. Hosts have the LIDs 1 to 6, and switches 7 to 11."""
    return sorted((each["kind"], each.get("lid"), each.get("port"))
                  for each in report["findings"] if not kinds or each["kind"] in kinds)


def plant(lab, *faults):
    for fault in faults:
        lab.subnet.fault(*fault.split())
    lab.subnet.sm("reload")


def tool(lab, *command, host="h1"):
    return lab.subnet.run(host, *command, check=False).stdout


def assert_equal_to_infiniband_diags(lab):
    links, down, narrow, slow = {}, set(), {}, {}
    for line in tool(lab, "iblinkinfo", "--line").splitlines():
        guid, port, state, rest = re.fullmatch(
            r'(0x\w+) ".*?" +\d+ +(\d+)\[ *\] ==\((.*?)\)==> +(.*)', line).groups()
        end = (guid, int(port))
        if "Down" in state:
            down.add(end)
            continue
        far_guid, far_port = re.match(r"(0x\w+) +\d+ +(\d+)\[", rest).groups()
        width, gbps = re.match(r" *(\d+)X +([\d.]+) Gbps", state).groups()
        links[end] = (far_guid, int(far_port), f"{width}x", SPEEDS[gbps])
        if better := re.search(r"Could be (\d+)X", rest):
            narrow[end] = f"{better[1]}x"
        if better := re.search(r"Could be +([\d.]+) Gbps", rest):
            slow[end] = SPEEDS[better[1]]
    errors = {
        (f"{int(guid, 16):#018x}", int(port)):
            {COUNTERS[name]: int(value) for name, value in re.findall(r"\[(\w+) == (\d+)\]", rest)}
        for guid, port, rest in re.findall(r"GUID (0x\w+) port (\d+):(.*)", tool(lab, "ibqueryerrors"))
    }

    (nodes,) = json_lines(ask(lab, f"show fabric {PATIENT} json"))
    assert links == {(node["guid"], link["port"]): (link["to_guid"], link["to_port"], link["width"], link["speed"])
                     for node in nodes for link in node["links"]}
    report = check(lab, f"unused {PATIENT}")

    def found(kind, value, both_ends=False):
        return {(end["guid"], end["port"]): each[value] for each in report["findings"]
                if each["kind"] == kind for end in [each, each["peer"]][:1 + both_ends]}

    assert down and set(found("link_down", "kind")) == down
    assert narrow and found("link_narrow", "could_be", both_ends=True) == narrow
    assert slow and found("link_slow", "could_be", both_ends=True) == slow
    assert errors and found("errors", "counters") == errors
    assert len(places(report)) == len(places(report, "link_down", "link_narrow", "link_slow", "errors"))


def assert_traces_equal_ibtracert(lab, pairs):
    ours = json_lines(ask(lab, "; ".join(f"trace {to} from {start} {PATIENT} json" for start, to in pairs)))
    # ibtracert runs at the source: the simulator has no SMPs that go partly by LID.
    status = lab.subnet.status()
    names = {node["lid"]: node["name"] for node in status["hosts"] + status["switches"]}
    for (start, to), hops in zip(pairs, ours, strict=True):
        theirs = re.findall(r"^\[(\d+)\] -> \w+ port \{(0x\w+)\}\[(\d+)\]",
                            tool(lab, "ibtracert", start, to, host=names[start]), re.MULTILINE)
        assert (hops[0]["lid"], hops[-1]["lid"]) == (start, to)
        assert [(str(hop["from_port"]), hop["guid"], str(hop["port"])) for hop in hops[1:]] == theirs


@pytest.fixture(scope="module")
def healthy(module_lab):
    up_fat_tree(module_lab)
    return module_lab


def test_a_healthy_fabric_has_no_findings_though_ports_are_unused(healthy):
    report = check(healthy)
    assert (report["findings"], report["notes"]) == ([], [])
    assert (report["switches"], report["other_ports"], report["ports_without_link"]) == (5, 6, 8)
    assert report["link_rates"] == {"4xEDR": 12}
    text = ask(healthy, f"show fabric {PATIENT}").stdout
    assert '[ 1] 4xEDR  active -- [ 1] adapter "node1 mlx5_0", LID 1 (this port)' in text
    assert text.count("unused: 5-6") == 3


def test_a_rate_and_a_partition_can_be_expected(healthy):
    assert len(places(check(healthy, f"rate 4xHDR {PATIENT}"), "link_slow")) == 12
    assert places(check(healthy, f"pkey 0x8010 {PATIENT}")) == [("cannot_join", lid, 1) for lid in range(1, 7)]


def test_nodes_are_found_by_name_guid_gid_and_route(healthy):
    (node,) = json_lines(ask(healthy, "sa node 3 json"))
    guid = node["port_guid"]
    gid = "fe80::" + ":".join(re.findall("....", guid[2:]))
    names = ["node3", "NODE3", '"node3 mlx5_0"', guid, guid[2:], gid, "0,1,3,2,1"]
    assert json_lines(ask(healthy, "; ".join(f"sa node {name} json" for name in names))) == [node] * len(names)
    leaves = json_lines(ask(healthy, 'sa node leaf-2 json; sa node "MF0;leaf-2:MQM8700/U1" json'))
    assert [leaf["lid"] for leaf in leaves] == [10, 10]


@pytest.mark.parametrize("command, message", [
    ("sa node node", "no node that can be reached is named 'node'; did you mean 'node1'?"),
    ("trace mlx5_0", "'mlx5_0' fits 6 ports"),
    ("trace 0010", "write 0x0010 if it is hexadecimal, or 10"),
    ("trace 99", 'switch "MF0;leaf-1:MQM8700/U1", LID 9, has no entry for LID 99'),
    ("check fabric rate fast", "a rate is a width and a speed"),
    ("check fabric limits /etc/passwd", "/etc/passwd:1: expected an error counter and its limit"),
    ("set mkey 1234", "write 0x1234 if it is hexadecimal"),
    ("show partitions 0x10", "no port is in partition 0x0010"),
    ("sa members broadcast", "set sakey KEY"),
])
def test_a_refusal_says_why(healthy, command, message):
    assert message in failure(healthy, command)


def test_codes_are_shown_in_words_and_keep_their_numbers_in_json(healthy):
    result = ask(healthy, "smp portinfo node2; sa path node2; smp portinfo node2 json")
    for line in ["link_width_active: 4x (2)", "physical_state: link up (5)", "vl_cap: VL0-7 (4)",
                 "link_speed_ext_active: EDR (2)", "rate: 100 Gb/s (16)", "mtu_selector: exactly (2)"]:
        assert line in re.sub(" +", " ", result.stdout).splitlines()
    (port,) = json_lines(result)
    assert (port["link_width_active"], port["link_width_active_text"]) == (2, "4x")


def test_trace_and_members_take_ip_addresses(healthy):
    start_ping_responder(healthy, "h4", TWO + ",group=239.1.2.3")
    by_ipv4, by_ipv6, group, broadcast = json_lines(shell(healthy, "h1", ONE, f"""
        trace 10.0.0.2 {PATIENT} json; trace fd00::2 {PATIENT} json
        set sakey 1; sa members 239.1.2.3 json; sa members broadcast json"""))
    assert by_ipv4 == by_ipv6 and [by_ipv4[0]["lid"], by_ipv4[-1]["lid"], len(by_ipv4)] == [1, 4, 5]
    assert [(each["description"], each["join_state"]) for each in group] == [("node4 mlx5_0", "full member")]
    assert [each["lid"] for each in broadcast] == [1, 4]


def test_planted_faults_are_found_as_infiniband_diags_find_them(lab):
    up_fat_tree(lab)
    plant(lab, "s3/3 degrade 1x", "h4 degrade FDR", "s2/2 degrade 2xQDR", "h5 flap", "h6 link-down",
          "s5/4 link-down", *(f"s4/1 errors {name} {count}" for count, name in enumerate(COUNTERS, 1)))
    assert places(check(lab), "link_down", "link_narrow", "link_slow") == [
        ("link_down", 8, 3), ("link_down", 11, 2), ("link_down", 11, 4),
        ("link_narrow", 7, 1), ("link_narrow", 8, 2), ("link_slow", 8, 2), ("link_slow", 10, 2)]
    assert_equal_to_infiniband_diags(lab)
    assert_traces_equal_ibtracert(lab, [(1, 2), (1, 3), (1, 4), (1, 5), (5, 1), (3, 5), (2, 8), (8, 5)])
    assert "[ 2]        down   polling  ! link_down" in ask(lab, f"show fabric {PATIENT}").stdout

    plant(lab, "all clear", "h6 link-up", "s2/3 link-up")
    assert {kind for kind, *_ in places(check(lab))} == {"errors"}
    assert places(check(lab, before=f"clear fabric errors {PATIENT}")) == []
    assert "GUID" not in tool(lab, "ibqueryerrors")


def test_findings_equal_those_of_infiniband_diags_on_a_real_topology(lab):
    lab.up("--topology", data_file("topologies/ndr-40sw-582ca.topo"), "--sm-option", "sweep_interval=0")
    assert places(check(lab)) == []
    plant(lab, "s1/35 degrade 1x", "s2/3 degrade EDR", "s3/4 flap", "s1/37 link-down")
    assert_equal_to_infiniband_diags(lab)
    lids = [host["lid"] for host in lab.subnet.status()["hosts"]]
    assert_traces_equal_ibtracert(lab, list(zip(lids[::90], lids[::-70])))


def test_counters_have_limits_can_rise_and_can_be_cleared(lab):
    subnet = up_fat_tree(lab)
    plant(lab, "h2 errors SymbolErrorCounter 7", "s4/3 errors PortRcvErrors 70000", "h3 errors PortXmitWait 9")
    symbols, stuck, waits = ("errors", 2, 1), ("errors", 10, 3), ("errors", 3, 1)
    assert places(check(lab)) == [symbols, stuck]
    assert places(check(lab, f"limit 100000 {PATIENT}")) == [stuck]
    limits = saved(lab, "# As for ibqueryerrors\nSymbolErrorCounter=7\nPortXmitWait=8")
    assert places(check(lab, f"limits {limits} {PATIENT}")) == [waits, stuck]

    subnet.fault("s1/2", "errors", "LinkErrorRecoveryCounter", 1, "every", 200)
    rising = wait_until(lambda: places(check(lab, f"limit 250 interval 0.3 {PATIENT}"), "errors_rising"),
                        "a rise")
    assert rising == [("errors_rising", 7, 2)]
    subnet.fault("s1/2", "clear")

    before, after = json_lines(ask(lab, "show counters node2 json; clear counters node2; show counters 2 json"))
    assert (before["symbol_errors"], after["symbol_errors"]) == (7, 0)
    assert after["rcv_packets"] < before["rcv_packets"]
    assert places(check(lab, before="clear counters leaf-2 3; clear counters spine-1 2")) == []


def test_a_dead_node_and_a_slow_one_are_findings_and_hide_no_other(lab):
    subnet = up_fat_tree(lab, "--sm-option", "sweep_interval=0")
    plant(lab, "h6 errors SymbolErrorCounter 1")
    subnet.fault("h3", "wedge")
    subnet.fault("s2", "mad-loss", 1)
    asked = subnet.status()["hosts"][2]["counters"]["mads_received"]
    report = check(lab, "")
    assert places(report, "node_silent", "errors") == [
        ("errors", 6, 1), ("node_silent", 3, 1), ("node_silent", 8, 0)]
    assert subnet.status()["hosts"][2]["counters"]["mads_received"] - asked == 5  # One question.
    assert 'at the far end of switch "MF0;leaf-2:MQM8700/U1", LID 10, port 1' in failure(lab, "trace 3 timeout 2")

    subnet.fault("all", "clear")
    subnet.fault("h6", "mad-delay", 800)
    assert {("errors", 6, 1), ("node_slow", 6, 1)} <= set(places(check(lab, "")))


def test_without_a_subnet_manager_directed_routes_show_the_fabric(lab):
    up_fat_tree(lab, "--no-sm")
    nodes, description = json_lines(ask(lab, f"show fabric {PATIENT} json; smp nodedesc node5 {PATIENT} json"))
    assert len(nodes) == 11 and description == {"text": "node5 mlx5_0"}
    assert {link["state"] for node in nodes for link in node["links"]} == {"init"}
    assert places(check(lab)) == [("no_sm", None, None)]


def test_trace_shows_where_stale_tables_lead_into_a_dead_link(lab):
    subnet = up_fat_tree(lab)
    subnet.sm("stop")
    subnet.fault("h5", "link-down")
    result = ask(lab, f"trace 5 {PATIENT} json", check=False)
    assert [hop["lid"] for hop in json_lines(result)[0]][::3] == [1, 11]
    assert result.returncode == 1 and "LID 11, port 1, whose link is down" in result.stderr
    assert places(check(lab, ""), "no_sm", "link_down") == [("link_down", 11, 1), ("no_sm", None, None)]
    subnet.fault("h1", "link-down")
    assert places(check(lab)) == [("link_down", 1, 1)]
    assert re.search("Note: mlx5_0 port 1: .*cable", ask(lab, "show fabric").stdout)


def test_ports_that_cannot_join_are_those_that_the_sa_refuses(lab):
    partitions = saved(lab, "Default=0x7fff, ipoib, mtu=5, rate=16 : ALL=full;")
    up_fat_tree(lab, "--partitions", partitions, "--set", "h2:mtu=2048")
    plant(lab, "h3 degrade FDR")
    causes = {each["lid"]: each["cause"] for each in check(lab)["findings"] if each["kind"] == "cannot_join"}
    assert causes == {2: "mtu", 3: "rate"}
    for host in ("h2", "h3", "h4"):
        lab.spawn(SHELL, *eal("net_ib0"), "--", "-c", "wait", host=host, name=host)
    for process in lab.processes[:2]:
        process.wait_for("net_ib0: .*(join|group)")
    members = wait_until(lambda: json_lines(ask(lab, "set sakey 1; sa members broadcast json"))[0], "a join")
    assert [each["lid"] for each in members] == [4]


def test_partitions_are_shown_and_paths_and_counters_use_the_right_one(lab):
    guids = [f"{0x0202c90300000000 + 0x100 * host:#x}" for host in range(1, 5)]
    lab.up("--hosts", 4, "--partitions", saved(lab, f"""
        Default=0x7fff : ALL=limited, SELF=full;
        red=0x10, ipoib : {guids[0]}=full, {guids[1]}=limited;
        blue=0x20, ipoib : {guids[0]}=full, {guids[1]}=full;
        green=0x30, ipoib : {guids[2]}=full;"""))
    partitions, red = json_lines(ask(lab, f"show partitions {PATIENT} json; show partitions 0x10 {PATIENT} json"))
    assert [(each["pkey"], each["full"], each["limited"], each["broadcast_group"]) for each in partitions] == [
        ("0x8010", 1, 1, "ff12:401b:8010::ffff:ffff"), ("0x8020", 2, 0, "ff12:401b:8020::ffff:ffff"),
        ("0x8030", 1, 0, "unknown"), ("0xffff", 1, 4, "none")]
    assert [(each["lid"], each["membership"]) for each in red] == [(1, "full"), (2, "limited")]

    own, other = json_lines(shell(lab, "h1", "net_ib0,pkey=0x8020", "sa path 2 json; sa path 2 pkey 0x10 json"))
    assert (own["pkey"], other["pkey"]) == ("0x8020", "0x8010")
    assert "no path to 3 in partition 0x8020" in shell(lab, "h1", "net_ib0,pkey=0x8020", "sa path 3", check=False).stderr

    lab.subnet.fault("h2", "errors", "SymbolErrorCounter", 1)
    report = check(lab)
    assert places(report) == [("counters_unreached", None, None), ("errors", 2, 1)]
    assert report["findings"][0]["count"] == 2 and "0x8030" in report["notes"][0]
    assert "some counters were not cleared" in failure(lab, f"clear fabric errors {PATIENT}")


def test_keys_open_a_protected_subnet(lab):
    up_fat_tree(lab, "--sm-option", "m_key=0x1234", "--sm-option", "m_key_protection_level=2",
                "--sm-option", "sa_key=0x55")
    assert "set mkey KEY" in failure(lab, "smp nodeinfo 2 timeout 0.1")
    assert "wrong SA_Key" in failure(lab, "set sakey 1; sa nodes timeout 0.1")
    assert "set mkey KEY" in check(lab, "")["notes"][0]
    assert check(lab, before="set mkey 0x1234; set sakey 0x55")["notes"] == []
    hops, members, groups = json_lines(run_on(
        lab, "h1", SHELL, *eal(), "--", "--m-key", "0x1234", "--sa-key", "0x55", "-c",
        "trace node6 json; sa members broadcast json; sa groups json"))
    assert hops[-1]["lid"] == 6 and members == [] and len(groups) == 1


def test_a_virtual_function_checks_the_fabric_through_the_sa(lab):
    up_fat_tree(lab, "--set", "h2:no-qp0,grh-required")
    plant(lab, "s4/3 degrade 1x", "h5 degrade FDR", "h6 link-down")
    through_sa = check(lab, host="h2", before="set sakey 1")
    assert "cannot send SMPs" in through_sa["notes"][0]
    assert through_sa["links"] == 11
    assert [place for place in places(check(lab)) if place[2] != 0] == places(through_sa)
    assert [each["lid"] for each in json_lines(ask(lab, "show counters json; show counters 3 json", host="h2"))] == [2, 3]


def test_the_drawing_marks_findings_and_keeps_names_as_text(lab):
    name = r"a\N&amp;<b>]; x [color=red"
    lab.up("--topology", saved(lab, f'Switch 3 "sw"\n[1] "{name}"[1]\n[2] "b"[1]\n[3] "c"[1]\n'
                                    f'Hca 1 "{name}"\nHca 1 "b"\nHca 1 "c"'))
    plant(lab, "h2 degrade 1x", "h3 link-down")
    drawing = ask(lab, f"show fabric dot {PATIENT}").stdout
    graph = json.loads(run("dot", "-Tjson", input=drawing).stdout)

    def texts(item):
        # Newer Graphviz doubles a backslash in its JSON, though not in a picture.
        return [step["text"].replace("\\\\", "\\") for step in item.get("_ldraw_", [])
                if step["op"] == "T"]

    assert [name, "LID 1 (this port)"] in map(texts, graph["objects"])
    assert sorted(texts(edge)[:2] for edge in graph["edges"] if edge.get("color") == "red") == [
        ["2-1 1xEDR", "link_narrow"], ["3", "link_down"]]
    assert len(graph["edges"]) == 3


def test_the_simulator_degrades_only_what_it_can(lab):
    subnet = up_fat_tree(lab)
    for fault, message in [("s3/5 link-down", "has no cable"), ("s3/7 flap", "from 1 to 6"),
                           ("h1 degrade HDR", "cannot degrade"), ("h1 degrade fast", "such as 1x"),
                           ("h1 errors Bad 1", "SymbolErrorCounter"), ("h1 flap 3", "every MS"),
                           ("s3/1 wedge", "no fault of a link")]:
        assert message in subnet.sim("fault", *fault.split(), check=False).stderr
    tool(lab, "ibportstate", 10, 1, "width", 1)
    tool(lab, "ibportstate", 10, 1, "reset")
    tool(lab, "ibportstate", 10, 2, "disable")
    subnet.fault("MF0;leaf-3:MQM8700/U1/1", "flap", "every", 3_600_000)
    subnet.sm("reload")
    texts = {(each["kind"], each["lid"], each["port"]): each["text"] for each in check(lab)["findings"]}
    assert "4x is supported, but not enabled" in texts["link_narrow", 10, 1]
    assert places(check(lab, f"rate 1xEDR {PATIENT}"), "link_narrow") == []
    assert "has been disabled" in texts["link_down", 10, 2]
    assert "link_downed 1" in texts["errors", 5, 1]
    assert "Rate: 25\n" in subnet.run("h3", "ibstat").stdout
