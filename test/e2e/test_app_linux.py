"""ibpmd-shell against Linux's own ib_ipoib."""

from app_programs import ONE, json_lines, shell, start_ping_responder
from harness.linux_peer import LINUX, OURS

pytest_plugins = "harness.linux_peer"


def test_ping_is_answered_by_linux_and_answers_it(lab, linux):
    commands = "; ".join(f"ping {address} count 1 size {size} timeout 30 json"
                         for address in LINUX.values() for size in (0, 1995))
    assert [ping["received"] for ping in json_lines(shell(lab, "h1", ONE, commands))] == [1] * 4

    linux.sh("ip neighbour flush all")
    start_ping_responder(lab, "h1", ONE)
    for address in OURS.values():
        linux.ping_full_mtu(address)
