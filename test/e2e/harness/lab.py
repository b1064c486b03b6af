"""One test's world: a subnet and all that runs on it. It is taken apart in reverse order.

    def test_a_packet_arrives(lab, path):
        lab.up()                                     # any options of `ibpmd-sim up`
        sender = lab.testpmd("h1", f"ip=10.0.0.1/24,path={path}",
                             options=["--tx-ip=10.0.0.1,10.0.0.2"])
        receiver = lab.frame_port("h2", "ip=10.0.0.2/24")
        sender.send(1)
        receiver.expect(frames.carries(frames.UDP))
"""

import itertools
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from . import hugepages, testpmd
from .build import FRAME_PORT, SIM
from .capture import Capture
from .dpdk import DpdkProgram, eal_arguments, net_ib
from .frame_port import FramePort
from .namespace import Namespace
from .process import Process
from .subnet import Subnet


def need_root(why):
    if os.geteuid() != 0:
        pytest.skip(f"needs root, for {why}")


class Lab:
    def __init__(self, patient=True):
        self.patient = patient
        self.cleanup = ExitStack()
        # Not pytest's tmp_path, whose length overflows a Unix socket's name.
        self.folder = Path(tempfile.mkdtemp(prefix="ibpmd-"))
        self.cleanup.callback(shutil.rmtree, self.folder)
        self.subnet = Subnet(self.folder)
        self.processes = []
        self._numbers = itertools.count()

    def close(self):
        self.cleanup.close()

    def up(self, *options):
        """Brings the subnet up and returns it: it has fault(), sm(), status() and run()."""
        self.cleanup.callback(self.subnet.sim, "down", check=False)
        self.subnet.sim("up", *options, timeout=180)
        return self.subnet

    def unique(self, name):
        return f"{name}-{next(self._numbers)}"

    def adopt(self, process):
        """Has a Process closed with the lab, and its log shown when the test fails."""
        self.processes.append(process)
        self.cleanup.callback(process.close)
        return process

    def spawn(self, *command, host=None, name="process", **options):
        """Any program in the background, on `host` if one is given."""
        if host:
            command = self.subnet.on(host, *command)
        options.setdefault("env", self.subnet.env)
        return self.adopt(Process(command, self.folder / f"{self.unique(name)}.log", **options))

    def dpdk(self, host, program, *devargs, options=(), eal=(), vdevs=(), wrapper=(), link=True,
             kind=DpdkProgram, **eal_options):
        """A DPDK program on `host`, with the port net_ibN for the Nth of `devargs`.

        options   the program's own arguments, after `--`
        eal       more EAL arguments
        vdevs     more ports, which follow the net_ib ones
        wrapper   a command that execs the rest, such as Namespace.inside() or prlimit
        link      whether to wait until every net_ib link is up
        lcores    how many; 2 by default
        memory    EAL arguments in place of --no-huge, such as those from hugepages()
        """
        prefix = self.unique(f"{Path(program).name}-{host}")
        ports = [net_ib(arguments, index, self.patient) for index, arguments in enumerate(devargs)]
        arguments = [*eal_arguments(prefix, [*ports, *vdevs], **eal_options), *eal, "--", *options]
        command = [*wrapper, *self.subnet.on(host, "stdbuf", "-oL", program, *arguments)]
        process = self.adopt(kind(command, self.folder / f"{prefix}.log", prefix, self.subnet.env))
        process.wait_ready()
        for port in range(len(devargs) if link else 0):
            process.wait_link(port)
        return process

    def testpmd(self, host, *devargs, options=(), **more):
        """dpdk-testpmd at its prompt, not yet forwarding. The arguments are those of dpdk()."""
        options = [*testpmd.OPTIONS, *options]
        return self.dpdk(host, "dpdk-testpmd", *devargs, options=options, kind=testpmd.Testpmd,
                         **more)

    def frame_port(self, host, devargs="", promiscuous=False, mtu=1500, **more):
        """A net_ib port through which the test sends and receives Ethernet frames."""
        options = [int(promiscuous), mtu]
        return self.dpdk(host, FRAME_PORT, devargs, options=options, kind=FramePort, lcores=1,
                         **more)

    def namespace(self):
        need_root("network namespaces")
        namespace = Namespace(self.unique(self.folder.name))
        self.cleanup.callback(namespace.close)
        return namespace

    def tap_host(self, host, *addresses, devargs="", mtu=1500, options=(), **more):
        """A Namespace whose interface ib0 has `addresses` (as 10.0.0.1/24) and leads to `host`.

        Its `testpmd` forwards between net_ib (port 0) and net_tap (port 1).
        """
        namespace = self.namespace()
        options = [f"--max-pkt-len={mtu + 18}", *options]
        namespace.testpmd = self.testpmd(host, devargs, vdevs=["net_tap0,iface=ib0"],
                                         options=options, wrapper=namespace.inside(), **more)
        namespace.testpmd.start("io")
        namespace.run("ip", "link", "set", "ib0", "mtu", mtu, "up")
        for address in addresses:
            usable_at_once = ["nodad"] if ":" in address else []
            namespace.run("ip", "address", "add", address, "dev", "ib0", *usable_at_once)
        return namespace

    def capture(self):
        """Captures the fabric. The result's stop() gives the file, for tshark()."""
        log_path = self.folder / f"{self.unique('capture')}.log"
        capture = self.adopt(Capture([SIM, "capture"], log_path, self.subnet.env))
        capture.wait_ready()
        return capture

    def hugepages(self, megabytes=256):
        """Reserves hugepages, and returns EAL arguments for the `memory` of dpdk()."""
        need_root("reserving hugepages")
        folder = self.folder / self.unique("huge")
        hugepages.reserve(self.cleanup, folder, megabytes)
        return ["--huge-dir", str(folder)]
