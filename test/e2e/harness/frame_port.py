"""Any Ethernet frame into and out of a net_ib port. It needs no root and does not spin."""

import socket
import threading

from .dpdk import DpdkProgram
from .wait import DEADLINE


class FramePort(DpdkProgram):
    """The test's end of frame_port.c. `received` has every frame so far, in order."""

    def __init__(self, command, log_path, prefix, env):
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            descriptor = theirs.fileno()
            super().__init__([*command, descriptor], log_path, prefix, env, pass_fds=[descriptor])
        self.received = []
        self._examined = 0
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            while frame := self._socket.recv(65536):
                self.received.append(frame)
        except ConnectionResetError:
            pass  # It ended with frames unread, and close() reports why.

    def wait_ready(self):
        self.wait_for("frame-port: ready")

    def send(self, *frames):
        for frame in frames:
            self._socket.send(bytes(frame))

    def expect(self, wanted=lambda frame: True, timeout=DEADLINE):
        """The next frame for which wanted(frame) is true. It passes over the others for good."""

        def next_wanted():
            while self._examined < len(self.received):
                frame = self.received[self._examined]
                self._examined += 1
                if wanted(frame):
                    return frame
            return None

        def what():
            return f"a frame; the last were {[frame[:64].hex() for frame in self.received[-3:]]}"

        return self.wait_until(next_wanted, what, timeout)

    def ask_to_quit(self):
        self._socket.shutdown(socket.SHUT_WR)

    def close(self):
        try:
            super().close()
        finally:
            self._reader.join()
            self._socket.close()
