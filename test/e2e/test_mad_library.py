"""The MAD library against infiniband-diags, field by field, under the real OpenSM."""

import re
from collections import namedtuple

import pytest

from harness import BUILD, data_file

PROBE = BUILD / "test/mad/mad-probe"
SA_KEY = 1  # OpenSM's default. Without it the SA hides M_Keys, P_Key tables and group members.

# `styled` is our value as libibmad would print it, where it has a way to.
Value = namedtuple("Value", "text styled")


def probe(subnet, *arguments, host="h1", **options):
    """Our answer: a list of records, each a list of (name, Value) in the order of the wire."""
    output = subnet.run(host, PROBE, *arguments, **options).stdout
    records = [[line.split("\t") for line in block.split("\n")] for block in output.split("\n\n")[:-1]]
    return [[(name, Value(*rest)) for name, *rest in record] for record in records]


def dotted(output):
    """The (name, value) of each "name:....value" line, but for those that only newer tools print."""
    fields = re.findall(r"^\s*(\w.*?):?\.{2,}(.*?)\s*$", output, re.MULTILINE)
    return [field for field in fields if not re.fullmatch(r"LinkSpeedExt\w+2", field[0])]


def styled(record):
    return dotted("\n".join(value.styled for _, value in record))


def plain(text):
    try:
        return int(text, 0)
    except ValueError:
        return text


def values(record):
    return {name: plain(value.text) for name, value in record}


def saquery(subnet, *arguments):
    """saquery's records, as text."""
    output = subnet.run("h1", "saquery", "--smkey", SA_KEY, *arguments).stdout
    return re.split(r"^\S.*(?:dump|ClassPortInfo):$", output, flags=re.MULTILINE)[1:]


def their_values(record):
    return [plain(value) for _, value in dotted(record)]


def selected(ours, name):
    """The SA packs a selector into the two bits above an MTU, a rate or a lifetime."""
    return ours[f"{name}_selector"] << 6 | ours[name]


@pytest.fixture(scope="module")
def small(module_lab):
    subnet = module_lab.up("--hosts", 3, "--sm-option", "sweep_interval=0")
    status = subnet.status()
    subnet.lids = {node["name"]: node["lid"] for node in status["hosts"] + status["switches"]}
    return subnet


@pytest.mark.parametrize(
    ("attribute", "node", "route", "modifier"),
    [
        ("NodeInfo", "h2", "0,1,2", 0),
        ("NodeInfo", "h1", "0", 0),
        ("NodeInfo", "s1", "0,1", 0),
        ("PortInfo", "h2", "0,1,2", 1),
        ("PortInfo", "s1", "0,1", 3),
        ("SwitchInfo", "s1", "0,1", 0),
    ],
)
def test_smps_by_lid_and_by_route_equal_smpquery(small, attribute, node, route, modifier):
    for flags, target in ([], small.lids[node]), (["-D"], route):
        theirs = small.run("h1", "smpquery", "-K", *flags, attribute, target, modifier).stdout
        (ours,) = probe(small, attribute, target, modifier)
        assert len(dotted(theirs)) >= 12
        assert styled(ours) == dotted(theirs)


def test_description_pkeys_and_sm_info_equal_the_tools(small):
    lid = small.lids["h2"]
    (description,) = probe(small, "NodeDesc", lid)
    theirs = small.run("h1", "smpquery", "NodeDesc", lid).stdout
    assert values(description)["text"] == dotted(theirs)[0][1]

    (block,) = probe(small, "PKeyTable", lid)
    theirs = small.run("h1", "smpquery", "PKeyTable", lid).stdout
    assert values(block)["keys"].split() == re.findall(r"0x\w{4}", theirs)[:32]

    def sminfo():
        line = small.run("h1", "sminfo").stdout
        found = re.search(r"guid (\w+), activity count (\d+) priority (\d+) state (\d+)", line)
        return [int(word, 0) for word in found.groups()]

    before = sminfo()
    ours = values(probe(small, "SMInfo", small.lids["s1"])[0])
    after = sminfo()
    assert [ours["guid"], ours["priority"], ours["state"]] == [before[0], *before[2:]]
    assert before[1] <= ours["activity_count"] <= after[1]


@pytest.mark.parametrize(("attribute", "flags"), [("PortCounters", []), ("PortCountersExtended", ["-x"])])
def test_counters_equal_perfquery(small, attribute, flags):
    # The switch's port to h3, which these queries do not cross: its counters stand still.
    target = small.lids["s1"], 3
    theirs = dotted(small.run("h1", "perfquery", *flags, *target).stdout)
    (ours,) = probe(small, attribute, *target)
    assert values(ours)["xmit_packets"] > 0
    assert set(styled(ours)) <= set(theirs)
    assert len(styled(ours)) == len(ours)


def node_records(records):
    types = {1: "Channel Adapter", 2: "Switch"}
    for ours in map(values, records):
        ours["node_type"] = types[ours["node_type"]]
        lid, *rest = ours.values()
        yield [lid, 0, *rest]


def test_node_and_link_records_equal_saquery(small):
    nodes = list(node_records(probe(small, "NodeRecord")))
    assert len(nodes) == 4
    assert nodes == [their_values(record) for record in saquery(small, "NodeRecord")]
    links = [list(values(record).values()) for record in probe(small, "LinkRecord")]
    assert len(links) == 6
    assert links == [their_values(record) for record in saquery(small, "LinkRecord")]


def test_port_info_records_equal_saquery(small):
    ours, theirs = probe(small, "PortInfoRecord", SA_KEY), saquery(small, "-K", "PortInfoRecord")
    assert len(ours) == len(theirs) > 6
    for record, text in zip(ours, theirs):
        assert list(values(record).values())[:3] == their_values(text)[:3]
        assert styled(record) == dotted(text)[3:]


def test_pkey_table_records_equal_saquery(small):
    ours, theirs = probe(small, "PKeyTableRecord", SA_KEY), saquery(small, "PKeyTableRecord")
    assert len(ours) == len(theirs) >= 4
    for record, text in zip(map(values, ours), theirs):
        assert [record["lid"], record["port"], record["block"]] == their_values(text)
        assert record["keys"].split() == re.findall(r"0x\w{4}", text)


def test_a_path_record_equals_saquery(small):
    ends = small.lids["h1"], small.lids["h3"]
    ours = values(probe(small, "PathRecord", *ends)[0])
    (theirs,) = saquery(small, "PathRecord", "--slid", ends[0], "--dlid", ends[1])
    assert their_values(theirs)[:-1] == [
        *(ours[name] for name in ("service_id", "dgid", "sgid", "dlid", "slid")),
        ours["raw_traffic"] << 31 | ours["flow_label"] << 8 | ours["hop_limit"],
        ours["traffic_class"],
        ours["reversible"] << 7 | ours["num_paths"],
        *(ours[name] for name in ("pkey", "qos_class", "sl")),
        *(selected(ours, name) for name in ("mtu", "rate", "lifetime")),
        ours["preference"],
    ]


def test_member_records_equal_saquery_and_show_our_join(small):
    (joined,) = probe(small, "join")
    ours = [values(record) for record in probe(small, "MCMemberRecord", SA_KEY)]
    assert values(joined) in ours
    for record in ours:
        for name in "mtu", "rate", "lifetime":
            record[name] = selected(record, name)
            del record[f"{name}_selector"]
    theirs = [their_values(record) for record in saquery(small, "MCMemberRecord")]
    assert [list(record.values()) for record in ours] == theirs


def test_a_service_that_we_register_equals_saquery(small):
    probe(small, "add-service", "a service")
    ours = values(probe(small, "ServiceRecord", SA_KEY)[0])
    (theirs,) = map(their_values, saquery(small, "ServiceRecord"))
    assert theirs[:4] == [ours[name] for name in ("service_id", "gid", "pkey", "lease")]
    assert theirs[5] == ours["name"] == "a service"
    widths = [1] * 16 + [2] * 8 + [4] * 4 + [8] * 2
    data = b"".join(value.to_bytes(width, "big") for value, width in zip(theirs[6:], widths))
    assert data.hex() == ours["data"] == bytes(range(1, 65)).hex()


def test_class_port_info_equals_saquery(small):
    ours = values(probe(small, "ClassPortInfo")[0])
    for kind in "redirect", "trap":
        ours[f"{kind}_traffic_class"] <<= 24
        ours[f"{kind}_traffic_class"] |= ours.pop(f"{kind}_sl") << 20 | ours.pop(f"{kind}_flow_label")
    ours["trap_qpn"] |= ours.pop("trap_hop_limit") << 24
    (theirs,) = saquery(small, "ClassPortInfo")
    assert list(ours.values()) == their_values(theirs)


def test_tables_of_no_one_and_two_records_equal_saquery(lab):
    subnet = lab.up("--hosts", 1)
    assert probe(subnet, "nodes-named", "nobody") == []
    theirs = [their_values(record) for record in saquery(subnet, "NodeRecord")]
    assert len(theirs) == 2
    assert list(node_records(probe(subnet, "NodeRecord"))) == theirs
    assert list(node_records(probe(subnet, "nodes-named", theirs[0][-1]))) == theirs[:1]


def test_the_real_topologys_node_table_arrives_whole_even_with_mads_lost(lab):
    subnet = lab.up("--topology", data_file("topologies/ndr-40sw-582ca.topo"))
    theirs = [their_values(record) for record in saquery(subnet, "NodeRecord")]
    assert len(theirs) == 622
    for loss in 0, 0.05, 0.1:
        subnet.fault("h1", "mad-loss", loss)
        assert list(node_records(probe(subnet, "NodeRecord", timeout=120))) == theirs
    assert subnet.status()["hosts"][0]["counters"]["mads_lost"] > 30


@pytest.fixture(scope="module")
def awkward(module_lab):
    """A host for each way in which a port can be hard to use."""
    traits = ["no-umad", "umad-forbidden", "no-issm", "no-qp0", "grh-required", "ethernet"]
    settings = [f"--set=h{number}:{trait}" for number, trait in enumerate(traits, 1)]
    settings += ["--set=h7:devices=2", "--set=h7/mlx5_0:umad-forbidden"]
    lab = type(module_lab)()
    module_lab.cleanup.callback(lab.close)
    return lab.up("--hosts", 7, *settings)


@pytest.mark.parametrize(
    ("host", "query", "words"),
    [
        ("h1", ["join"], ["/dev/infiniband/umad", "modprobe ib_umad"]),
        ("h2", ["join"], ["/dev/infiniband/umad0", "Permission denied", "setfacl"]),
        ("h4", ["NodeInfo", 1], ["no QP 0", "ask the SA"]),
        ("h6", ["join"], ["mlx5_0 port 1 (in Ethernet mode)"]),
    ],
)
def test_an_unusable_port_is_named_with_the_fix(awkward, host, query, words):
    result = awkward.run(host, PROBE, *query, check=False)
    assert result.returncode == 1
    assert [word for word in words if word not in result.stderr] == [], result.stderr


@pytest.mark.parametrize("host", ["h3", "h4", "h5", "h7"], ids=["no issm", "no QP0", "GRH", "second device"])
def test_the_sa_is_reached_from_an_awkward_port(awkward, host):
    assert values(probe(awkward, "join", host=host)[0])["qkey"] == 0xB1B
    assert len(probe(awkward, "NodeRecord", host=host)) >= 7
