"""Captures of the fabric, and tshark as their judge."""

import struct

from .process import Process, run

CHECKSUMS = [f"-o{protocol}.check_checksum:TRUE" for protocol in ("ip", "udp", "tcp")]
BROKEN = '_ws.malformed or _ws.expert.severity == "Error"'


def tshark(path, display_filter="", *fields):
    """One entry for each matching packet: a tuple of `fields`, or without any, its summary."""
    command = ["tshark", "-n", "-r", path, *CHECKSUMS, "-Y", display_filter]
    if not fields:
        return run(*command).stdout.splitlines()
    lines = run(*command, "-Tfields", *(f"-e{field}" for field in fields)).stdout.splitlines()
    return [tuple(line.split("\t")) for line in lines]


def broken_packets(path):
    """Summaries of the packets that tshark finds malformed, or whose checksum is wrong."""
    return tshark(path, BROKEN)


def write_pcap(path, frames):
    """Saves Ethernet frames, such as FramePort.received, for tshark."""
    with open(path, "wb") as file:
        file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1))
        for frame in frames:
            file.write(struct.pack("<8xII", len(frame), len(frame)) + frame)
    return path


class Capture(Process):
    """A running `ibpmd-sim capture`."""

    def __init__(self, command, log_path, env):
        self.path = log_path.with_suffix(".pcap")
        super().__init__([*command, self.path], log_path, env=env)

    def wait_ready(self):
        self.wait_until(lambda: self.path.exists() and self.path.stat().st_size, "the capture")

    def stop(self):
        """Ends the capture and returns its file."""
        assert self.interrupt() == 0, self.log
        return self.path
