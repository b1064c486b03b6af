"""Programs that a test runs: to their end, or in the background with a log."""

import re
import shlex
import signal
import subprocess

from .wait import DEADLINE, wait_until


def run(*command, check=True, timeout=2 * DEADLINE, **options):
    """Runs a command to its end. The result has `stdout`, `stderr` and both as `output`."""
    command = [str(word) for word in command]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=timeout, **options
    )
    result.output = result.stdout + result.stderr
    if check and result.returncode != 0:
        raise AssertionError(
            f"{shlex.join(command)} ended with status {result.returncode}:\n{result.output}"
        )
    return result


class Process:
    """A background program. Both of its output streams go to one file."""

    def __init__(self, command, log_path, launch=subprocess.Popen, **options):
        self.argv = [str(word) for word in command]
        self.log_path = log_path
        with open(log_path, "ab") as log:
            self.popen = launch(
                self.argv, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0, **options
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_bytes().decode(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_until(self, condition, what, timeout=DEADLINE):
        """Like wait_until, but fails at once when the program ends."""

        def holds():
            ended = not self.running
            value = condition()
            assert value or not ended, (
                f"{self.log_path.stem} ended with status {self.popen.returncode} "
                f"before {what() if callable(what) else what}"
            )
            return value

        return wait_until(holds, what, timeout)

    def wait_for(self, pattern, since=0, timeout=DEADLINE):
        """The first match of a regular expression in the log, from the offset `since` on."""
        search = re.compile(pattern, re.MULTILINE).search
        what = f"{pattern!r} in the log of {self.log_path.stem}"
        return self.wait_until(lambda: search(self.log, since), what, timeout)

    def wait(self, timeout=DEADLINE):
        """The exit status."""
        return self.popen.wait(timeout)

    def interrupt(self, how=signal.SIGINT):
        """Signals the program and returns its exit status."""
        self.popen.send_signal(how)
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def close(self):
        self.popen.terminate()
        try:
            self.wait(5)
        except subprocess.TimeoutExpired:
            self.kill()
        self.popen.stdin.close()
