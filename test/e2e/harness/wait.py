"""Waiting on conditions. Deadlines are generous: only a failing test ever meets one."""

import time

DEADLINE = 30.0


def wait_until(condition, what, timeout=DEADLINE):
    """Returns the first true value of condition(). `what` is text, or a function that gives it."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while True:
        late = time.monotonic() > deadline
        if value := condition():
            return value
        if late:
            raise AssertionError(f"waited {timeout:g} s for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)


def stays_true(condition, what, seconds):
    """For showing that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"no longer true: {what}"
        time.sleep(0.02)
    assert condition(), f"no longer true: {what}"
