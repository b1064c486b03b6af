"""A private simulated subnet."""

import json
import os

from .build import DRIVER_DIR, SIM
from .process import run


class Subnet:
    def __init__(self, folder):
        self.folder = folder
        self.env = {
            **os.environ,
            "IBPMD_SIM_DIR": str(folder / "sim"),
            "RUNTIME_DIRECTORY": str(folder),  # DPDK's sockets and shared configuration
            # EAL refuses a driver's path below a world-writable folder, but takes a bare name.
            "LD_LIBRARY_PATH": str(DRIVER_DIR),
        }

    def sim(self, *arguments, **options):
        """Any ibpmd-sim command."""
        return run(SIM, *arguments, env=self.env, **options)

    def fault(self, host, kind, *arguments):
        self.sim("fault", host, kind, *arguments)

    def sm(self, action):
        self.sim("sm", action)

    def status(self):
        return json.loads(self.sim("status", "--json").stdout)

    def on(self, host, *command):
        """The command line that runs `command` on a host. It needs `self.env`."""
        return [SIM, "exec", host, "--", *command]

    def run(self, host, *command, **options):
        """Runs a command on a host, to its end."""
        return run(*self.on(host, *command), env=self.env, **options)
