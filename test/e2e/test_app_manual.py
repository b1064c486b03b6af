"""The manual is true: its commands run, its links lead somewhere, and it omits no option.

A page's ```sh blocks run in order, in one shell. Other blocks are only shown.
"""

import os
import re
import signal
from contextlib import suppress

import pytest
from app_programs import PERF, SHELL, shell
from harness import BUILD, SOURCE, run
from harness.build import SIM

PAGES = [page for page in [SOURCE / "README.md", *sorted(SOURCE.glob("docs/*.md"))] if page.exists()]


def commands_of(page):
    return "".join(re.findall(r"^ *```sh\n(.*?)^ *```$", page.read_text(), re.MULTILINE | re.DOTALL))


def end_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


@pytest.mark.parametrize("page", [*filter(commands_of, PAGES)], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(lab, page):
    home = lab.folder / "home"
    home.mkdir()
    for name, target in [("config", SOURCE / "config"), ("examples", SOURCE / "examples"),
                         ("build", BUILD)]:
        (home / name).symlink_to(target)
    folders = [str(program.parent) for program in (SIM, SHELL, PERF)]
    env = {**lab.subnet.env, "PATH": ":".join([*folders, os.environ["PATH"], "/usr/sbin"])}

    lab.cleanup.callback(lab.subnet.sim, "down", check=False)
    process = lab.spawn("bash", "-exc", "exec </dev/null\n" + commands_of(page), name=page.stem,
                        cwd=home, env=env, start_new_session=True)
    lab.cleanup.callback(end_group, process.pid)
    assert process.wait(180) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("program", [SHELL, PERF], ids=lambda program: program.name)
def test_help_the_man_page_and_the_manual_know_the_same_options(program):
    area = program.parent.name
    own_help = run(program, "--help").stdout.split("Common EAL")[0]
    options = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", own_help, re.MULTILINE))
    man = run("man", "--warnings", "-l", SOURCE / f"app/man/{program.name}.1",
              env={**os.environ, "MANWIDTH": "500", "LC_ALL": "C"})
    assert len(options) > 5 and man.stderr == ""
    for text in (man.stdout, (SOURCE / "docs" / f"{area}.md").read_text()):
        assert options - set(re.findall(r"--[\w-]+", text)) == set()


def test_the_manual_has_every_command_of_the_shell(lab):
    listed = re.findall(r"^[a-z][a-z|]*(?: [a-z|]+\b)*", shell(lab, None, "net_null0", "help").stdout,
                        re.MULTILINE)
    page = (SOURCE / "docs/shell.md").read_text().replace("\\|", "|")
    assert len(listed) > 25 and [command for command in listed if f"`{command}" not in page] == []


@pytest.mark.parametrize("program", [SIM, SHELL, PERF], ids=lambda program: program.name)
def test_programs_and_the_debian_package_have_the_projects_version(program):
    version = re.search(r"version: '(.*)'", (SOURCE / "meson.build").read_text())[1]
    assert run(program, "--version").stdout == f"{program.name} {version}\n"
    assert (SOURCE / "debian/changelog").read_text().startswith(f"ibpmd ({version})")
