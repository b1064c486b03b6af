"""The kernel's own stack talks across net_tap and net_ib, between two network namespaces."""

import hashlib
import json
import random
import re
import sys

import pytest

pytestmark = pytest.mark.default_deadlines

RECEIVE_FILE = """
import hashlib, socket
with socket.create_server(("", 7000)) as server:
    print("listening", flush=True)
    print("sha256", hashlib.file_digest(server.accept()[0].makefile("rb"), "sha256").hexdigest())
"""
SEND_FILE = """
import socket, sys
with socket.create_connection(("10.0.0.2", 7000)) as server, open(sys.argv[1], "rb") as file:
    server.sendfile(file)
"""


def two_hosts(lab, path):
    return [lab.tap_host(f"h{n}", f"10.0.0.{n}/24", devargs=f"path={path}") for n in (1, 2)]


def ping(host, address, count, *options):
    result = host.run("ping", "-c", count, "-A", "-w", 30, *options, address)
    # With a deadline, ping goes on sending until enough replies have come.
    assert int(re.search(r"(\d+) received", result.stdout)[1]) >= count and "DUP" not in result.stdout


def test_ping_iperf3_and_a_50_mb_file_cross(lab, subnet, path):
    left, right = two_hosts(lab, path)
    ping(left, "10.0.0.2", 5)
    ping(right, "10.0.0.1", 5, "-s", 1472, "-M", "do")

    lab.spawn(*right.inside("iperf3", "--server", "--one-off", "--forceflush")).wait_for("listening")
    report = json.loads(left.run("iperf3", "--client", "10.0.0.2", "--time", 1, "--json").stdout)
    assert report["end"]["sum_received"]["bytes"] > 0

    file = lab.folder / "file"
    file.write_bytes(random.Random(1).randbytes(50_000_000))
    receiver = lab.spawn(*right.inside(sys.executable, "-c", RECEIVE_FILE))
    receiver.wait_for("listening")
    left.run(sys.executable, "-c", SEND_FILE, file, timeout=180)
    assert receiver.wait_for(r"sha256 (\w{64})")[1] == hashlib.sha256(file.read_bytes()).hexdigest()
