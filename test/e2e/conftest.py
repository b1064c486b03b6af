"""Fixtures for every test_*.py here. harness/lab.py shows how they are used."""

import signal

import pytest

pytest.register_assert_rewrite("harness")

from harness.lab import Lab  # noqa: E402


def pytest_configure():
    # A runner's timeout must unwind the fixtures too, or subnets and hugepages would stay.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture
def lab(request):
    """An empty lab. The test calls lab.up() with the options that it wants."""
    world = Lab(patient=request.node.get_closest_marker("default_deadlines") is None)
    yield world
    world.close()


@pytest.fixture(scope="module")
def module_lab():
    """A lab that one file's tests share, for what is slow to set up."""
    world = Lab()
    yield world
    world.close()


@pytest.fixture
def subnet(lab):
    """The lab's subnet, up with the default two hosts."""
    return lab.up()


@pytest.fixture(params=["direct", "verbs"])
def path(request):
    """Runs the test on each HCA path."""
    return request.param


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if not report.failed or report.when == "teardown":
        return
    for value in item.funcargs.values():
        for process in value.processes if isinstance(value, Lab) else ():
            report.sections.append((f"log of {process.log_path.stem}", process.log[-4000:]))
