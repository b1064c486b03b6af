"""Running ibpmd-shell and ibpmd-perf, from the build or from an installation."""

import json
import os

from harness import BUILD, run

SHELL = BUILD / "app/shell/ibpmd-shell"
PERF = BUILD / "app/perf/ibpmd-perf"
ONE = "net_ib0,ip=10.0.0.1/24,ip=fd00::1/64"
TWO = "net_ib0,ip=10.0.0.2/24,ip=fd00::2/64"


def eal(*vdevs, lcores=1):
    """As a user writes them: without -d."""
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    arguments = ["--no-pci", "--no-huge", "-m", "128", "--no-shconf"]
    arguments += ["--lcores", f"({','.join(map(str, range(lcores)))})@({cpus})"]
    return arguments + [word for vdev in vdevs for word in ("--vdev", vdev)]


def run_on(lab, host, *command, **options):
    """On a host of the subnet, or with None beside it."""
    return run(*(lab.subnet.on(host, *command) if host else command), env=lab.subnet.env, **options)


def shell(lab, host, vdev, commands, **options):
    return run_on(lab, host, SHELL, *eal(vdev), "--", "-c", commands, **options)


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith(("[", "{"))]


def start_ping_responder(lab, host, *vdevs):
    process = lab.spawn(SHELL, *eal(*vdevs), "--", "-c", "set fwd icmpecho; start; wait; stop",
                        host=host, name="responder")
    process.wait_for("forwarding started")
    return process


def perf(lab, host, vdev, *arguments, **options):
    """The report of one run."""
    result = run_on(lab, host, PERF, *eal(vdev), "--", *arguments, "--json", "-", **options)
    return json.loads(result.stdout)


def start_perf(lab, host, vdev, *arguments, ready="Listening", lcores=1):
    """In the background. The result's finish() presses Ctrl-C, and gives the report."""
    path = lab.folder / lab.unique("report")
    process = lab.spawn(PERF, *eal(vdev, lcores=lcores), "--", *arguments, "--json", path,
                        host=host, name="perf")
    process.wait_for(ready)
    process.report = lambda: json.loads(path.read_text())

    def finish():
        assert process.interrupt() == 0, process.log
        return process.report()

    process.finish = finish
    return process


def memif(lab, role):
    return f"net_memif0,role={role},socket={lab.folder}/memif,socket-abstract=no"
