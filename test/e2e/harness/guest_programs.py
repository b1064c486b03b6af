"""The host's programs, run inside the Linux guest, with the interface that they have outside it.

A program's log and exit status go to the folder that the guest shares, so waiting for either costs
the guest nothing.
"""

import json
import shlex
import signal
import subprocess
import time
from pathlib import Path

from .build import DRIVER_DIR
from .dpdk import DpdkProgram
from .testpmd import PROMPT, Testpmd

ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "RUNTIME_DIRECTORY": "/run",
    "LD_LIBRARY_PATH": str(DRIVER_DIR),
}


class GuestPopen:
    """What Process needs of subprocess.Popen. Standard input is a FIFO in the guest."""

    def __init__(self, guest, argv, stdout, env, **_):
        self._guest = guest
        self._argv = argv
        self._status = Path(f"{stdout.name}.status")
        self._fifo = f"/run/{self._status.stem}"
        self.stdin = self
        self.returncode = None
        log, status = (shlex.quote(f"/host{path}") for path in (stdout.name, self._status))
        settings = [f"{name}={value}" for name, value in env.items()]
        command = shlex.join(["env", "-i", *settings, "/bin/chroot", "/host", *argv])
        self.pid = int(guest.sh(
            f"mkfifo {self._fifo} {self._fifo}.pid; "
            f"{{ {command} <>{self._fifo} >>{log} 2>&1 & echo $! >{self._fifo}.pid; "
            f"wait $!; echo $? >{status}; }} >/dev/null 2>&1 & "
            f"read pid <{self._fifo}.pid; echo $pid"))

    def write(self, data):
        octal = "".join(f"\\{byte:03o}" for byte in data)
        self._guest.sh(f"printf '{octal}' 1<>{self._fifo}")

    def close(self):
        pass

    def poll(self):
        if self._status.exists() and (text := self._status.read_text()).endswith("\n"):
            self.returncode = int(text)
        return self.returncode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self._argv, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            self._guest.attempt(f"kill -{int(number)} {self.pid}")

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class GuestDpdkProgram(DpdkProgram):
    READY = "ready"

    def __init__(self, guest, command, log_path, prefix):
        super().__init__(command, log_path, prefix, ENVIRONMENT, launch=guest.launch)
        self._guest = guest

    def wait_ready(self):
        self.wait_for(self.READY, timeout=self._guest.PATIENCE)

    def telemetry(self, request):
        output = self._guest.sh(f"printf %s {shlex.quote(request)} | socat -b65536 -t60 - "
                                f"UNIX-CONNECT:/host{self._telemetry_path},socktype=5")
        _, greeting_end = json.JSONDecoder().raw_decode(output)
        (answer,) = json.loads(output[greeting_end:]).values()
        return answer


class GuestTestpmd(GuestDpdkProgram, Testpmd):
    READY = PROMPT


class GuestEcho(GuestDpdkProgram):
    """test/guest/programs/forking_echo.c."""

    READY = "forking-echo: ready"

    def fork(self, child_stays):
        since = len(self.log)
        self.popen.stdin.write(b"f" if child_stays else b"x")
        self.wait_for("^done", since)

    def ask_to_quit(self):
        self.popen.stdin.write(b"q")
