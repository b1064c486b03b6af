"""A program in the guest that returns UDP datagrams, and simulated hosts that check them."""

import itertools
import time

from harness import BUILD, frames, wait_until
from harness.guest_programs import GuestEcho

ECHO = BUILD / "test/guest/forking-echo"
INSIDE = "10.0.0.9"
REPEAT_AFTER = 0.5  # Seconds. Faster would only keep the emulated processor busy.


def start_echo(guest, devargs="", **more):
    return guest.dpdk(ECHO, ",".join(filter(None, [f"ip={INSIDE}/24", devargs])), kind=GuestEcho,
                      **more)


def recovery(program):
    return program.telemetry("/net_ib/recovery,0")


class Caller:
    """A port on the simulated host hN, with the address 10.0.0.N."""

    def __init__(self, lab, number):
        self.address = f"10.0.0.{number}"
        self.port = lab.frame_port(f"h{number}", f"ip={self.address}/24")
        self._mac = self.port.mac()
        self._numbers = itertools.count()

    def send(self):
        """Sends a datagram that is like no other, and returns its payload."""
        number = next(self._numbers)
        payload = number.to_bytes(4, "big") * (8 + number * 37 % 350)
        self.port.send(frames.udp(self._mac, frames.ANY_MAC, self.address, INSIDE, payload))
        return payload

    def answers(self):
        packets = filter(None, map(frames.parse, self.port.received))
        return [packet.payload[8:] for packet in packets
                if packet.protocol == frames.UDP and packet.dst == self.address]

    def reach(self):
        """Repeats a datagram until one of these comes back."""
        sent = {}

        def answered():
            if time.monotonic() > max(sent.values(), default=0) + REPEAT_AFTER:
                sent[self.send()] = time.monotonic()
            return sent.keys() & self.answers()

        wait_until(answered, f"an echo to {self.address}")

    def exchange(self, count):
        """Every one of `count` datagrams must come back, intact and in order."""
        sent = [self.send() for _ in range(count)]
        wait_until(lambda: sent[-1] in self.answers(), f"the last of {count} echoes")
        last = self.answers()[-count:]
        assert last == sent, f"these came last: {[payload[:4].hex() for payload in last]}"
        # The driver fills this checksum in, in its copy of the packet.
        headers = [frame[14:34] for frame in self.port.received if frames.carries(frames.UDP)(frame)]
        assert not any(map(frames.checksum, headers))
