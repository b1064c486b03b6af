"""ibpmd-shell through a real terminal."""

import re
import signal

import pexpect
import pytest
from app_programs import ONE, SHELL, eal
from harness import wait_until
from harness.wait import DEADLINE

PROMPT = "\nibpmd> "
UP = "\x1b[A"


def open_terminal(lab, *command):
    program, *arguments = map(str, command)
    terminal = pexpect.spawn(program, arguments, env=lab.subnet.env, timeout=DEADLINE,
                             encoding="utf-8", dimensions=(50, 200))
    lab.cleanup.callback(terminal.close, force=True)
    terminal.delaybeforesend = None
    terminal.expect_exact(PROMPT)
    return terminal


@pytest.fixture
def terminal(lab):
    return open_terminal(lab, SHELL, *eal("net_ring0"))


def enter(terminal, keys):
    terminal.send(keys + "\r")
    terminal.expect_exact(PROMPT)
    return terminal.before


def exit_status(terminal):
    terminal.expect(pexpect.EOF)
    return terminal.wait()


def test_tab_completes_each_word(terminal):
    shown = enter(terminal, "sh\tpo\tsu\ta\t").replace("\x1b[0K", "")
    assert shown.startswith("show port summary all") and "net_ring0" in shown


def test_tab_lists_the_choices_when_there_are_several(terminal):
    terminal.send("set fwd i\t")
    terminal.expect_exact(" io\r\r\n icmpecho\r\r\n")
    assert "unknown" not in enter(terminal, "c\t")
    assert "icmpecho forwarding started" in enter(terminal, "start")


def test_the_up_arrow_recalls_earlier_commands(terminal):
    enter(terminal, "show port summary")
    enter(terminal, "show lcores")
    enter(terminal, "")
    assert "net_ring0" in enter(terminal, UP + UP)


def test_a_mistake_is_explained_and_the_shell_goes_on(terminal):
    assert "did you mean 'show lcores'?" in enter(terminal, "show lcroes")
    terminal.send("quit\r")
    assert exit_status(terminal) == 0


def test_ctrl_c_drops_the_line_being_typed(terminal):
    terminal.send("quit\x03")
    terminal.expect_exact(PROMPT)
    assert "net_ring0" in enter(terminal, "show port summary")


def test_ctrl_c_ends_the_live_view_and_not_the_shell(terminal):
    terminal.send("show rates interval 0.05\r")
    terminal.expect_exact("\x1b[2F")
    terminal.sendintr()
    terminal.expect_exact(PROMPT)
    assert "net_ring0" in enter(terminal, "show port summary")


@pytest.mark.parametrize("leave", [lambda it: it.sendeof(), lambda it: it.kill(signal.SIGTERM)],
                         ids=["ctrl-d", "sigterm"])
def test_leaving_while_forwarding_restores_the_terminal(terminal, leave):
    enter(terminal, "start")
    assert not terminal.getecho()
    leave(terminal)
    assert exit_status(terminal) == 0
    assert terminal.getecho()


def test_ctrl_c_ends_a_ping_and_a_query_that_nobody_answers(lab):
    subnet = lab.up()
    terminal = open_terminal(lab, *subnet.on("h1", SHELL, *eal(ONE)))
    terminal.send("ping 10.0.0.9 count 9999\r")
    terminal.expect_exact("data bytes")
    terminal.sendintr()
    terminal.expect(r"(0 packets transmitted, 0 received, 0|0 received, 100)% packet loss")
    terminal.expect_exact(PROMPT)

    subnet.fault("h1", "mad-loss", 1)
    terminal.send("sa nodes\r")
    wait_until(terminal.getecho, "the command to start")
    terminal.sendintr()
    terminal.expect("cancel|interrupted")


def test_show_ib_tells_of_a_recovery_and_its_cause(lab):
    subnet = lab.up()
    terminal = open_terminal(lab, *subnet.on("h1", SHELL, *eal(ONE)))
    subnet.fault("h1", "fatal")
    recovered = re.compile(r"state: +running\s+link: +up.*resets: +1", re.DOTALL).search
    wait_until(lambda: recovered(enter(terminal, "show ib")), "the recovery")
    assert "catastrophic" in enter(terminal, "show ib").lower().split("reset_causes:")[1]
    assert "this port" in enter(terminal, "show fabric")
