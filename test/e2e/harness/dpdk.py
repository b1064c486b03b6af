"""What every DPDK program under test has: EAL arguments, telemetry, and counters through it."""

import json
import os
import socket
import subprocess

from .process import Process
from .wait import DEADLINE


def net_ib(devargs="", index=0, patient=True):
    """The --vdev value for a net_ib port.

    On a busy machine the simulated adapter can be slow enough to look wedged or stalled, so a
    patient port waits a minute for it, unless `devargs` has deadlines of its own.
    """
    keys = ("command_ms", "watchdog_ms") if patient else ()
    patience = [f"{key}=60000" for key in keys if key not in devargs]
    return ",".join(filter(None, [f"net_ib{index}", devargs, *patience]))


def eal_arguments(prefix, vdevs, lcores=2, memory=("--no-huge", "-m", "128")):
    # Lcores float over all CPUs: several programs share a few with the simulator's threads.
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    ids = ",".join(map(str, range(lcores)))
    arguments = ["--no-pci", *memory, "--file-prefix", prefix, "--lcores", f"({ids})@({cpus})"]
    arguments += ["-d", "librte_net_ib.so", "--log-level", "pmd.net.ib:info"]
    for vdev in vdevs:
        arguments += ["--vdev", vdev]
    return arguments


class DpdkProgram(Process):
    """A DPDK primary process. Secondary ones find it by `prefix`, with the subnet's `env`."""

    def __init__(self, command, log_path, prefix, env, **options):
        super().__init__(command, log_path, env=env, **options)
        self.prefix = prefix
        self.killed = False
        self._telemetry_path = f"{env['RUNTIME_DIRECTORY']}/dpdk/{prefix}/dpdk_telemetry.v2"
        self._telemetry = None
        self._longest_reply = 0

    def wait_ready(self):
        self.telemetry("/info")

    def _connect(self):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.settimeout(DEADLINE)
        if connection.connect_ex(self._telemetry_path) != 0:
            connection.close()
            return None
        self._longest_reply = json.loads(connection.recv(1024))["max_output_len"]
        return connection

    def telemetry(self, request):
        """The answer to a request such as "/ethdev/stats,0"."""
        if not self._telemetry:
            self._telemetry = self.wait_until(self._connect, "the telemetry socket")
        self._telemetry.send(request.encode())
        (answer,) = json.loads(self._telemetry.recv(self._longest_reply)).values()
        return answer

    def stats(self, port=0):
        return self.telemetry(f"/ethdev/stats,{port}")

    def xstats(self, port=0):
        return self.telemetry(f"/ethdev/xstats,{port}")

    def counters(self, port=0):
        """Statistics (ipackets, imissed, ...) and extended statistics in one dictionary."""
        return {**self.stats(port), **self.xstats(port)}

    def mac(self, port=0):
        return self.telemetry(f"/ethdev/info,{port}")["mac_addr"].lower()

    def link_up(self, port=0):
        return (self.telemetry(f"/ethdev/link_status,{port}") or {}).get("status") == "UP"

    def wait_link(self, port=0, up=True, timeout=DEADLINE):
        what = f"the link of port {port} to go {'up' if up else 'down'}"
        self.wait_until(lambda: self.link_up(port) == up, what, timeout)

    def listing(self, what, port=0):
        """All "groups" or "neighbours" of a net_ib port."""
        entries = []
        while True:
            page = self.telemetry(f"/net_ib/{what},{port},{len(entries)}")
            count = page.pop("count")
            entries += page.values()
            if len(entries) >= count:
                return entries

    def wait_neighbour(self, address, program, port=0):
        """Until `address` is known to be on the current QP of that program's port."""
        wanted = (address, program.telemetry(f"/net_ib/info,{port}")["qpn"])

        def known():
            return [(each["address"], each["qpn"]) for each in self.listing("neighbours")]

        self.wait_until(lambda: wanted in known(), lambda: f"{wanted} among {known()}")

    def wait_counter(self, name, at_least, port=0, timeout=DEADLINE):
        """Waits for one of counters() to reach a value, and returns what it has reached."""

        def what():
            seen = {key: value for key, value in self.counters(port).items() if value}
            return f"{name} >= {at_least} on port {port} of {self.log_path.stem}: {seen}"

        self.wait_until(lambda: self.counters(port)[name] >= at_least, what, timeout)
        return self.counters(port)[name]

    def ask_to_quit(self):
        self.popen.terminate()

    def quit(self, timeout=DEADLINE):
        """Ends the program in its orderly way, which must work."""
        if self._telemetry:
            self._telemetry.close()
            self._telemetry = None
        if self.running:
            self.ask_to_quit()
        try:
            status = self.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"{self.log_path.stem} hung on exit:\n{self.log[-3000:]}")
        assert status == 0, f"{self.log_path.stem} ended with {status}:\n{self.log[-3000:]}"

    def kill(self):
        super().kill()
        self.killed = True

    def close(self):
        """A crash or a hang on exit fails the test, unless the test killed the program."""
        try:
            if not self.killed:
                self.quit()
        finally:
            super().close()
