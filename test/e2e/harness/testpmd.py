"""Stock dpdk-testpmd, driven through its prompt."""

import os
import re
from pathlib import Path

from .dpdk import DpdkProgram
from .wait import DEADLINE

# testpmd writes its prompt a character at a time, and other threads print whole lines meanwhile.
OTHER_LINES = r"(?:\n|(?:(?:Port \d+|net_ib\d*|EAL|port \d+/queue \d+): |  src=|  ol_flags: ).*\n)*"
PROMPT = OTHER_LINES.join("testpmd> ")
# Spinning lcores give way to the threads that play the hardware, which a real adapter has.
WORKER_NICENESS = 5

OPTIONS = [
    "-i",
    "--total-num-mbufs=8192",
    "--no-mlockall",
    "--disable-link-check",
    "--no-flush-rx",
]


class Testpmd(DpdkProgram):
    __test__ = False

    def wait_ready(self):
        self.wait_for(PROMPT)
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            try:
                if "worker" in (task / "comm").read_text():
                    os.setpriority(os.PRIO_PROCESS, int(task.name), os.nice(0) + WORKER_NICENESS)
            except (FileNotFoundError, ProcessLookupError):
                continue  # That thread has just ended.

    def cmd(self, *lines, timeout=DEADLINE):
        """Types each line, waits for the prompt after it, and returns what was printed."""
        start = len(self.log)
        for line in lines:
            since = len(self.log)
            self.popen.stdin.write(line.encode() + b"\n")
            self.wait_for(PROMPT, since, timeout)
            refused = re.search("Bad arguments|Command not found", self.log[since:])
            assert not refused, f"testpmd does not understand {line!r}"
        return self.log[start:]

    def start(self, mode="io"):
        """Starts forwarding. A forwarding lcore spins, so stop() when done."""
        self.cmd(f"set fwd {mode}", "start")

    def stop(self):
        return self.cmd("stop")

    def send(self, count, arrived=None, batch=250):
        """Sends exactly `count` of txonly's packets (see --tx-ip) from every forwarding port.

        With `arrived`, a function that counts packets at the far end, each batch waits for the
        one before it, so no queue on the way can overflow however the machine is loaded. The
        first batch is one packet, because few can wait for a neighbour. Leaves forwarding
        stopped, in rxonly mode.
        """
        before = arrived() if arrived else 0
        sent = 0
        self.cmd("set fwd rxonly")
        while sent < count:
            size = 1 if arrived and sent == 0 else min(batch, count - sent)
            self.cmd(f"set burst {size}", "start tx_first 1")
            sent += size
            if arrived:
                self.wait_until(
                    lambda: arrived() - before >= sent,
                    lambda: f"{sent} packets to arrive; {arrived() - before} have",
                )
            self.stop()
        self.cmd("set burst 32")

    def ask_to_quit(self):
        self.popen.stdin.write(b"quit\n")
