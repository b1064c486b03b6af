"""The Linux guest's fixtures. A test file asks with pytest_plugins = "harness.linux_peer".

One guest on h2 serves the whole run, because booting is slow. So a test that changes it says how
to change it back: `linux.change(command, undo)`.
"""

import functools
import platform
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from . import testpmd
from .build import BUILD, FRAME_PORT, SOURCE
from .dpdk import net_ib
from .frame_port import FramePort
from .guest_programs import ENVIRONMENT, GuestPopen, GuestTestpmd
from .lab import Lab
from .process import Process, run
from .wait import DEADLINE, wait_until

LINUX_HOST = "h2"
KERNEL_NAME = "vhca0"  # The adapter's, until udev renames it.
ADAPTER_CONTROL = "/sys/class/misc/vhca/control"
NO_DEBIAN_MIRROR = 77  # The status of fetch-kernel.sh.
# Without them root is held to its locked-memory limit, and may not set a controlled Q_Key.
WITHOUT_CAPABILITIES = ["setpriv", "--bounding-set=-ipc_lock,-net_raw"]
MTU = 2044
BLUE_PKEY, BLUE_MTU = 0x8123, 4092
PARTITIONS = f"Default=0x7fff,ipoib:ALL=full;\nBlue={BLUE_PKEY:#x},ipoib,mtu=5:ALL=full;\n"

# By IP version.
OURS = {4: "10.0.0.1", 6: "fd00::1"}
LINUX = {4: "10.0.0.2", 6: "fd00::2"}


def on_link(addresses):
    return [f"{address}/{24 if version == 4 else 64}" for version, address in addresses.items()]


def ip_devargs(addresses):
    return ",".join(f"ip={prefix}" for prefix in on_link(addresses))


def bracketed(address):
    return f"[{address}]" if ":" in address else address


class Stack:
    """A kernel's IP stack that takes shell commands: the guest's, or a namespace's on the host."""

    def __init__(self, addresses, folder):
        self.addresses = addresses
        self.folder = folder

    def attempt(self, command):
        """The exit status and output of a one-line command."""
        raise NotImplementedError

    def start(self, command):
        """Runs a program in the background until the test ends."""
        raise NotImplementedError

    def sh(self, command):
        status, output = self.attempt(command)
        assert status == 0, f"{command} ended with status {status}:\n{output}"
        return output

    def wait(self, command):
        """Repeats the command until it succeeds."""
        wait_until(lambda: self.attempt(command)[0] == 0,
                   lambda: f"{command}: {self.attempt(command)[1]}")

    def ping(self, address, size=56, options=""):
        """One request, so that a packet lost during resolution shows."""
        output = self.sh(f"ping -n -c1 -W{DEADLINE:g} -s{size} {options} {address}")
        assert not re.search("wrong data|BAD CHECKSUM|truncated", output), output
        return output

    def ping_full_mtu(self, address, mtu=MTU):
        self.ping(address, mtu - (48 if ":" in address else 28), "-Mdo")

    def wait_listening(self, protocol, port):
        self.wait(f"grep -qE '^ *[0-9]+: [0-9A-F]+:{port:04X} 0+:0000' /proc/net/{protocol}*")

    def listen(self, port, group=None):
        """Collects UDP datagrams, and returns a function that gives their text so far."""
        path = f"{self.folder}/udp-{port}"
        if group and ":" not in group:
            source = f"UDP4-RECV:{port},ip-add-membership={group}:ib0"
        else:
            source = f"UDP6-RECV:{port}" + (f",ipv6-join-group=[{group}]:ib0" if group else "")
        self.sh(f": >{path}")
        self.start(f"socat -u {source} OPEN:{path},append")
        self.wait_listening("udp", port)
        return lambda: self.sh(f"cat {path}")

    def send(self, address, port, text):
        target = f"UDP-SENDTO:{bracketed(address)}:{port},so-bindtodevice=ib0,broadcast"
        self.sh(f"printf %s {text} | socat -u - {target}")

    def sha256(self, name):
        return self.sh(f"sha256sum {self.folder}/{name}").split()[0]


class RelayedPort(FramePort):
    """A frame port whose frames another program takes, on `descriptor`."""

    def _read(self):
        pass

    @property
    def descriptor(self):
        return self._socket.fileno()


class Tap(Stack):
    """The host's kernel, in a namespace whose Ethernet interface ib0 leads to the net_ib `port`.

    With `net_tap`, testpmd carries the frames. But net_tap refuses an MTU above 1500, and testpmd
    spins, so otherwise socat and a frame port do.
    """

    def __init__(self, lab, addresses=OURS, host="h3", devargs="", mtu=MTU, net_tap=False,
                 options=()):
        super().__init__(addresses, lab.folder)
        self._lab = lab
        if net_tap:
            self.namespace = lab.tap_host(host, devargs=devargs, options=options)
            self.port = self.namespace.testpmd
        else:
            self.namespace = lab.namespace()
            self.port = lab.dpdk(host, FRAME_PORT, devargs, options=[1, mtu], kind=RelayedPort,
                                 lcores=1)
            self.start(f"socat TUN,tun-type=tap,tun-name=ib0,iff-no-pi,iff-up "
                       f"FD:{self.port.descriptor}", pass_fds=[self.port.descriptor])
            self.wait(f"ip link set ib0 mtu {mtu} up")
        for prefix in on_link(addresses):
            self.sh(f"ip address add {prefix} dev ib0 {'nodad' if ':' in prefix else ''}")

    def attempt(self, command):
        result = self.namespace.run("sh", "-c", command, check=False)
        return result.returncode, result.output

    def start(self, command, **options):
        self._lab.spawn(*self.namespace.inside(*shlex.split(command)), **options)


class Guest(Stack):
    PATIENCE = 6 * DEADLINE  # For a program to start or run on the emulated processor.

    def __init__(self, lab, kernel):
        super().__init__(LINUX, "/tmp")
        self.subnet = lab.subnet
        self.shared = lab.folder
        self.launch = functools.partial(GuestPopen, self)
        self.lab = None  # That of the test which has the guest now.
        self._unique = lab.unique
        self.undo = ExitStack()
        self._control, theirs = socket.socketpair()
        lab.cleanup.enter_context(self._control)
        self._replies = lab.cleanup.enter_context(self._control.makefile("rb"))
        with theirs:
            self.console = lab.spawn(
                SOURCE / "test/guest/linux-peer", LINUX_HOST, *on_link(LINUX), "--build", BUILD,
                "--kernel", kernel, "--share", self.shared, "--control-fd", theirs.fileno(),
                name="linux", pass_fds=[theirs.fileno()])
        self.console.wait_until(lambda: f"{LINUX_HOST}# " in self.console.log,
                                lambda: f"the guest's prompt:\n{self.console.log[-4000:]}",
                                self.PATIENCE)
        self._control.settimeout(3 * DEADLINE)
        self.version = tuple(map(int, re.search(r"Linux (\d+)\.(\d+)", self.console.log).groups()))
        self.wait_usable("ib0")

    def attempt(self, command):
        self._control.sendall(command.encode() + b"\n")
        header = self._replies.readline()
        assert header, f"the guest stopped:\n{self.console.log[-4000:]}"
        status, size = map(int, header.split())
        return status, self._replies.read(size).decode(errors="replace")

    def start(self, command):
        pid = int(self.sh(f"{command} >/dev/console 2>&1 & echo $!"))
        self.undo.callback(self.wait, f"! kill {pid} || ! test -e /proc/{pid}/exe")

    def change(self, command, undo):
        self.sh(command)
        self.undo.callback(self.sh, undo)

    def wait_usable(self, interface):
        self.wait(f"ip link show {interface} | grep LOWER_UP")
        self.wait(f"ip address show {interface} | grep 'inet6 fe80'")
        self.wait(f"! ip address show {interface} tentative | grep .")

    def add_child(self, addresses):
        """The interface `blue`, on the second partition."""
        self.change(f"ip link add blue link ib0 type ipoib pkey {BLUE_PKEY:#x}",
                    undo="ip link delete blue || ! ip link show blue")
        for prefix in on_link(addresses):
            self.sh(f"ip address add {prefix} dev blue")
        self.sh("ip link set blue up")
        self.wait_usable("blue")

    def device(self):
        return self.sh("ls /sys/class/infiniband").strip()

    def remove_adapter(self, fatal_first=False):
        """Has the kernel unregister the device, until add_adapter() or the end of the test."""
        self.undo.callback(self._restore_adapter)
        if fatal_first:
            self.sh(f"echo fatal >{ADAPTER_CONTROL}")
        self.sh(f"echo remove >{ADAPTER_CONTROL}")

    def add_adapter(self):
        self.sh(f"echo add >{ADAPTER_CONTROL} && start-ib0 && udevadm settle")

    def reset_adapter(self):
        self.remove_adapter(fatal_first=True)
        self.add_adapter()

    def _restore_adapter(self):
        if not self.device():
            self.add_adapter()

    def _adopt(self, process):
        self.lab.processes.append(process)
        self.undo.callback(process.close)
        return process

    def spawn(self, *command):
        """A program of the host, in the background inside the guest."""
        log_path = self.shared / f"{self._unique('inside')}.log"
        return self._adopt(Process(command, log_path, launch=self.launch, env=ENVIRONMENT))

    def run(self, *command, check=True):
        """The same, to its end. The result's `stdout` has both streams."""
        process = self.spawn(*command)
        status = process.wait(self.PATIENCE)
        assert status == 0 or not check, f"{shlex.join(process.argv)} ended with status {status}"
        return subprocess.CompletedProcess(process.argv, status, process.log)

    @staticmethod
    def eal(prefix, *vdevs, lcores="0", memory=("--no-huge", "-m", "128")):
        return ["--no-pci", *memory, "--file-prefix", prefix, "--lcores", f"({lcores})@0",
                "-d", "librte_net_ib.so", "--log-level", "pmd.net.ib:info",
                *(f"--vdev={vdev}" for vdev in vdevs)]

    def dpdk(self, program, devargs, kind, options=(), wrapper=(), link=True, **eal_options):
        """As Lab.dpdk, inside the guest and with one port."""
        prefix = self._unique(Path(program).name)
        arguments = [*self.eal(prefix, net_ib(devargs), **eal_options), "--", *options]
        process = self._adopt(kind(self, [*wrapper, "stdbuf", "-oL", program, *arguments],
                                   self.shared / f"{prefix}.log", prefix))
        process.wait_ready()
        if link:
            process.wait_link()
        return process

    def testpmd(self, devargs, options=(), **more):
        return self.dpdk("dpdk-testpmd", devargs, GuestTestpmd, [*testpmd.OPTIONS, *options],
                         lcores="0,1", **more)

    def hugepages(self):
        """Reserves the guest's hugepages, and returns EAL arguments for the `memory` of dpdk()."""
        self.change("sysctl -q vm.nr_hugepages=48",
                    undo="rm -f /host/dev/hugepages/*; sysctl -q vm.nr_hugepages=0")
        return ["--huge-dir", "/dev/hugepages"]

    def lid(self):
        return int(self.sh("cat /sys/class/infiniband/*/ports/1/lid"), 16)

    def neighbour(self, address):
        """The 20-byte link address that Linux has for an IP address, or None."""
        found = re.search(r"lladdr (\S+)", self.sh(f"ip neighbour show {address}"))
        return found and bytes.fromhex(found[1].replace(":", ""))

    def complaints(self):
        """What the kernel and the adapter have objected to since the last call."""
        return self.sh("dmesg -rc | grep '^<[0-4]>'; true")


def boot(world, *up_options, kernel="bookworm"):
    """Brings a subnet up in the lab `world`, with the kernel of that Debian suite on one host."""
    if platform.machine() != "x86_64" or not shutil.which("qemu-system-x86_64"):
        pytest.skip("the Linux guest needs x86-64 and the packages in scripts/packages/guest.txt")
    image = run(SOURCE / "test/guest/build-image.sh", kernel, BUILD / "test/guest/images" / kernel,
                check=False, timeout=1800)
    if image.returncode == NO_DEBIAN_MIRROR:
        pytest.skip(image.stderr.strip())
    assert image.returncode == 0, image.output
    world.up(*up_options)
    guest = Guest(world, kernel)
    guest.complaints()
    return guest


def lend(guest, lab):
    """Yields the guest to one test, knowing no neighbour. `lab` gets the guest's subnet."""
    lab.subnet, guest.lab = guest.subnet, lab
    lab.processes.append(guest.console)  # So that a failure shows its log.
    guest.sh("ip neighbour flush all; ip route flush cache; ip -6 route flush cache")
    with guest.undo:
        yield guest
    assert not guest.complaints()


@pytest.fixture(scope="session")
def booted_guest():
    world = Lab()
    try:
        partitions = world.folder / "partitions.conf"
        partitions.write_text(PARTITIONS)
        yield boot(world, "--hosts", 3, "--partitions", partitions)
    finally:
        world.close()


@pytest.fixture
def linux(booted_guest, lab):
    yield from lend(booted_guest, lab)
