"""grout and Suricata, unmodified, with the manual's own configurations."""

import json
import re
import shlex
import shutil
import signal

import pytest
from harness import SOURCE, frames, run, wait_until
from harness.linux_peer import Tap

NEAR, OURS, FAR = "10.0.0.2", "10.0.0.1", "192.0.2.2"


def need(program):
    path = shutil.which(program)
    if not path or "librte_eal" not in run("ldd", path).stdout:
        pytest.skip(f"needs {program}, built on DPDK; `./run on forky test` installs it")


def listing(heading):
    page = (SOURCE / "docs/applications.md").read_text()
    return page.split(f"## {heading}\n")[1].split("```")[1].replace("\\\n", "").split("\n", 1)[1]


def test_grout_tells_of_the_smaller_mtu_and_resumes_after_a_reset(lab):
    need("grout")
    lab.up()
    router, far = lab.namespace(), lab.namespace()
    text = listing("A router between InfiniBand and Ethernet")
    name, *options = shlex.split(re.search(r"^# (grout .*)", text, re.M)[1])
    socket = lab.folder / "grout.sock"
    private = ["--test-mode", "--socket", socket, "--metrics", f"unix:{lab.folder}/metrics"]
    grout = lab.spawn(*router.inside(*lab.subnet.on("h1", name, *private, *options)), name="grout",
                      env={**lab.subnet.env, "GROUT_MAX_ROUTES": "128", "GROUT_MAX_NEXTHOPS": "128"})
    grout.wait_until(socket.exists, "its socket")
    commands = "\n".join(re.findall(r"^grout# (.*)", text, re.M))
    run("grcli", "-e", "-s", socket,
        input=commands.replace("0000:3b:00.0", "net_tap0,iface=wire") + "\n")
    router.run("ip", "link", "set", "wire", "netns", far.name)
    far.run("sh", "-ec", "ip link set wire address 02:00:00:00:00:02 up;"
            f"ip address add {FAR}/24 dev wire; ip route add default via 192.0.2.1")

    peer = Tap(lab, {4: NEAR}, "h2", mtu=2044)
    peer.sh(f"ip route add default via {OURS}")
    peer.ping_full_mtu(FAR, 1500)
    assert re.search("Frag needed", peer.attempt(f"ping -n -c1 -W30 -Mdo -s2016 {FAR}")[1])
    peer.ping(FAR, 2016)

    lab.subnet.fault("h1", "fatal")
    grout.wait_for("net_ib0: recovered")
    far.run("ping", "-c3", "-i0.05", "-w30", NEAR)
    assert grout.interrupt(signal.SIGTERM) == 0


@pytest.mark.parametrize("interrupts", ["false", "true"])
def test_suricata_inspects_two_queues(lab, interrupts):
    need("suricata")
    lab.up()
    text = listing("Suricata").replace("interrupt-mode: true", f"interrupt-mode: {interrupts}")
    text = text.replace("  eal-params:\n", "  eal-params:\n    no-huge:\n    m: 512\n")
    (lab.folder / "suricata.yaml").write_text(
        text + "outputs:\n  - eve-log: {enabled: yes, filename: eve.json, types: [alert]}\n")
    (lab.folder / "rules").write_text('alert udp any any -> any any (content:"needle"; sid:1;)\n')
    suricata = lab.spawn("suricata", "--dpdk", "-c", lab.folder / "suricata.yaml", "-v",
                         "-S", lab.folder / "rules", "-l", lab.folder, host="h1", name="suricata")
    suricata.wait_for("(?i)engine started")

    sender = lab.frame_port("h2", f"ip={NEAR}/24")
    ports = range(1000, 1032)
    for port in ports:
        for payload in b"hay", b"a needle":
            sender.send(frames.udp(sender.mac(), frames.ANY_MAC, f"10.9.0.{port - 990}", OURS,
                                   payload, src_port=port))

    def alerts():
        lines = (lab.folder / "eve.json").read_text().split("\n")[:-1]
        return sorted(json.loads(line)["src_port"] for line in lines)

    wait_until(lambda: alerts() == list(ports), lambda: f"an alert for each flow, in {alerts()}")
    assert suricata.interrupt(signal.SIGTERM) == 0
