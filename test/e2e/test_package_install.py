"""The Debian packages, a clone's own installation, and use as a meson subproject.

The project is compiled once in full, in a clone, for both installations. The clone is removed
before anything runs. The packages go into overlays that only one mount namespace sees.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from app_programs import ONE, TWO, eal, perf
from harness import BUILD, SOURCE, run, wait_until
from harness.build import DRIVER_DIR
from harness.lab import need_root

BUILD_TIME = 1800
CLEAN_ENV = {"PATH": "/usr/sbin:/usr/bin", "LC_ALL": "C"}


def sdk_dir():
    """The main build's, to save fetching the driver headers again."""
    options = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    chosen = next(option["value"] for option in options if option["name"] == "sdk_dir")
    return chosen or next(BUILD.glob("**/ethdev_driver.h"), Path("")).parent.resolve()


@pytest.fixture(scope="module")
def git_url(module_lab):
    """The working tree as it is now, committed."""
    repository = module_lab.folder / "ibpmd.git"
    run("git", "init", "--bare", repository)
    git = ["git", "--git-dir", repository, "--work-tree", SOURCE]
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test")
    return repository.as_uri()


@pytest.fixture(scope="module")
def built(module_lab, git_url):
    """A folder with the packages, and with an installation in prefix/."""
    folder = module_lab.folder
    clone = folder / "clone"
    run("git", "clone", git_url, clone)
    env = {**CLEAN_ENV, "SDK_DIR": str(sdk_dir()), "DEB_BUILD_OPTIONS": "noopt nostrip parallel=2",
           "DEB_CFLAGS_STRIP": "-g", "DEB_CXXFLAGS_STRIP": "-g", "DPKG_DEB_COMPRESSOR_TYPE": "none"}
    run("dpkg-buildpackage", "--build=binary", "--no-sign", cwd=clone, env=env, timeout=BUILD_TIME)
    (objects,) = clone.glob("obj-*")
    run("meson", "configure", objects, "--prefix", folder / "prefix", env=env)
    run("meson", "install", "-C", objects, env=env, timeout=BUILD_TIME)
    shutil.rmtree(clone)
    return folder


class Installation:
    """Runs commands as a user of an installation would, with the examples built against it."""

    def __init__(self, folder, prefix, wrapper, env, driver_arguments):
        self.prefix, self.wrapper, self.driver_arguments = prefix, wrapper, driver_arguments
        self.env = {**CLEAN_ENV, **env}
        self.examples = folder
        folder.mkdir()
        self.run("make", "-j2", "-C", folder, "-f", prefix / "share/ibpmd/examples/Makefile",
                 "CFLAGS=-Wall -Wextra -Werror", "CXXFLAGS=-Wall -Wextra -Werror", timeout=BUILD_TIME)

    def run(self, *command, **options):
        return run(*self.wrapper, *command, env=self.env, **options)


def install_packages(lab, folder):
    need_root("installing packages in a mount namespace")
    mount = 'mkdir -p "$1/$top" "$1/$top.work" && mount -t overlay overlay ' \
            '-o "lowerdir=/$top,upperdir=$1/$top,workdir=$1/$top.work" "/$top"'
    holder = lab.spawn("unshare", "--mount", "sh", "-ec",
                       f"for top in usr etc var; do {mount} || exit; done; echo mounted; exec cat",
                       "-", folder / "overlay")
    holder.wait_for("mounted")
    inside = ["nsenter", "--mount", "--target", holder.pid]
    run(*inside, "dpkg", "--install", "--no-triggers", *folder.glob("*.deb"), env=CLEAN_ENV,
        timeout=300)
    return Installation(folder / "debian-examples", Path("/usr"), inside, {}, [])


def use_prefix(folder):
    prefix = folder / "prefix"
    (pkg_config,) = prefix.glob("lib/**/pkgconfig")
    env = {"PATH": f"{prefix}/bin:{CLEAN_ENV['PATH']}", "PKG_CONFIG_PATH": str(pkg_config)}
    stock = (["env", f"LD_LIBRARY_PATH={pkg_config.parent}"], ["-d", "librte_net_ib.so"])
    return Installation(folder / "clone-examples", prefix, [], env, stock)


@pytest.fixture(scope="module", params=["debian", "clone"])
def installation(request, module_lab, built):
    return install_packages(module_lab, built) if request.param == "debian" else use_prefix(built)


class User:
    """An installation, with a subnet up."""

    def __init__(self, lab, installation):
        self.lab, self.installation = lab, installation
        self.env = {**installation.env, "IBPMD_SIM_DIR": str(lab.folder / "sim"),
                    "RUNTIME_DIRECTORY": str(lab.folder)}
        self.sim = [*installation.wrapper, "ibpmd-sim"]
        lab.cleanup.callback(run, *self.sim, "down", env=self.env)
        run(*self.sim, "up", env=self.env)

    def run(self, host, *command, **options):
        return run(*self.sim, "exec", host, "--", *command, env=self.env, **options)

    def start(self, host, *command, ready):
        process = self.lab.spawn(*self.sim, "exec", host, "--", *command, env=self.env)
        process.wait_for(ready)
        return process

    def start_example(self, name, *vdevs, lcores=1):
        program = self.installation.examples / name
        return self.start("h2", program, *eal(*vdevs, lcores=lcores), ready="Ctrl-C ends")

    def ping(self, address):
        command = f"ping {address} timeout 20"
        return self.run("h1", "ibpmd-shell", *eal(ONE), "--", "-c", command).stdout

    def send(self, *arguments):
        report = self.run("h1", "ibpmd-perf", *eal(ONE), "--", "send", "--to", "10.0.0.2",
                          "--rate", "1kpps", "--json", "-", *arguments)
        return json.loads(report.stdout)["results"][0]


@pytest.fixture
def user(lab, installation):
    return User(lab, installation)


def test_stock_testpmd_answers_ping_and_needs_no_d_with_the_package(user):
    wrapper, driver = user.installation.driver_arguments or ([], [])
    user.start("h2", *wrapper, "stdbuf", "-oL", "dpdk-testpmd", *driver, *eal(TWO, lcores=2), "--",
               "--forward-mode=icmpecho", "--total-num-mbufs=8192", ready="Press enter to exit")
    assert "64 bytes from 10.0.0.2" in user.ping("10.0.0.2")


def test_the_udp_echo_example_echoes(user):
    server = user.start_example("udp_echo", TWO)
    result = user.send("--count", 100, "--size", "imix")
    assert (result["peer"], result["received"], result["corrupt"]) == ("echo", 100, 0)
    assert server.interrupt() == 0


def test_the_pipeline_example_spreads_flows_over_its_workers(user):
    server = user.start_example("pipeline", TWO, lcores=5)
    ping = ["ibpmd-shell", *eal(ONE), "--", "-c", "ping 10.0.0.2 count 1 timeout 0.5"]
    wait_until(lambda: "is there" in user.run("h1", *ping, check=False).stderr, "an answer to ARP")
    user.send("--no-peer", "--count", 1000, "--flows", 50)
    assert server.interrupt() == 0
    counts = [int(count) for count in re.findall(r"queue \d: (\d+) packets", server.log)]
    assert len(counts) == 2 and min(counts) > 0, server.log
    assert "lcore 1: net_ib0_poller" in server.log and "lcore 2: net_ib0_mad" in server.log


def test_the_recovery_example_follows_a_reset(user):
    follower = user.start_example("recovery", TWO)
    follower.wait_for("link up, LID")
    run(*user.sim, "fault", "h2", "fatal", env=user.env)
    follower.wait_for(r"(?s)recovering: \w.*recovered: .*1 reset")
    assert follower.interrupt() == 0


def test_the_sa_example_lists_the_nodes(user):
    listing = user.run("h1", user.installation.examples / "sa_query").stdout
    assert re.findall(r"(h\d) mlx5_0 +LID (\d)", listing) == [("h1", "1"), ("h2", "2")]


def test_each_program_has_a_man_page(installation):
    for program in ("ibpmd-sim", "ibpmd-shell", "ibpmd-perf"):
        assert installation.run("man", "-w", program).stdout.startswith(str(installation.prefix))


@pytest.mark.parametrize("library, own", [("rte_net_ib", "rte_pmd_ib_"), ("ibpmd-mad", "ibpmd::mad")])
def test_a_library_exports_only_its_interface_and_that_with_a_version(built, library, own):
    (path,) = built.glob(f"prefix/lib/**/lib{library}.so")
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", path).stdout.splitlines()
    symbols = [line for line in symbols if " A " not in line]
    assert symbols and [line for line in symbols if own not in line or "@@" not in line] == []
    assert re.search(rf"SONAME +lib{library}\.so\.\d", run("objdump", "-p", path).stdout)


def test_a_program_links_the_driver_statically(built):
    (archive,) = built.glob("prefix/lib/**/librte_net_ib.a")
    env = {**CLEAN_ENV, "PKG_CONFIG_PATH": str(archive.parent / "pkgconfig")}
    (recipe,) = re.findall(r"^\$ (lib=.*?)```", (SOURCE / "docs/api.md").read_text(), re.M | re.S)
    recipe = recipe.replace("\n$ ", "\n")
    examples = built / "prefix/share/ibpmd/examples"
    run("sh", "-ec", recipe, cwd=examples, env=env, timeout=BUILD_TIME)
    assert "librte_net_ib" not in run("ldd", examples / "recovery").stdout
    refusal = run(examples / "recovery", *eal("net_ib0,colour=red"), check=False,
                  env={"RUNTIME_DIRECTORY": str(built)})
    assert "colour" in refusal.output, "only the driver knows its arguments"


@pytest.fixture(scope="module")
def static_echo(built):
    """The example, linked by the manual's command for a static DPDK."""
    (pkg_config,) = built.glob("prefix/lib/**/pkgconfig")
    (recipe,) = re.findall(r"^\$ (cc .*--static.*)", (SOURCE / "docs/api.md").read_text(), re.M)
    examples = built / "prefix/share/ibpmd/examples"
    run("sh", "-ec", recipe, cwd=examples, env={**CLEAN_ENV, "PKG_CONFIG_PATH": str(pkg_config)},
        timeout=BUILD_TIME)
    return examples / "udp_echo"


def assert_echoes_on_the_direct_path(lab, program):
    lab.up()
    server = lab.spawn(program, *eal(TWO + ",path=direct"), host="h2")
    server.wait_for("Ctrl-C ends")
    report = perf(lab, "h1", ONE, "send", "--to", "10.0.0.2", "--rate", "1kpps", "--count", 100)
    assert (report["results"][0]["received"], report["results"][0]["corrupt"]) == (100, 0)
    assert server.interrupt() == 0


def test_a_program_with_a_static_dpdk_forwards(lab, static_echo):
    assert not re.search("librte_|libibpmd", run("objdump", "-p", static_echo).stdout)
    assert_echoes_on_the_direct_path(lab, static_echo)


def test_a_program_with_a_static_dpdk_is_told_why_it_cannot_load_the_driver(lab, static_echo):
    env = {"RUNTIME_DIRECTORY": str(lab.folder), "LD_LIBRARY_PATH": str(DRIVER_DIR)}
    result = run(static_echo, "-d", "librte_net_ib.so", *eal(), check=False, env=env)
    assert result.returncode == 1 and "PANIC" not in result.output
    assert "has a static DPDK" in result.stderr and "pkg-config --static" in result.stderr


def test_a_meson_subproject_from_a_git_url_gets_the_tuned_driver_and_forwards(lab, git_url):
    project = lab.folder / "project"
    (project / "subprojects").mkdir(parents=True)
    manual = (SOURCE / "docs/install.md").read_text()
    (wrap,) = re.findall(r"```ini\n(.*?)```", manual, re.DOTALL)
    (build_file,) = re.findall(r"```meson\n(.*?)```", manual, re.DOTALL)
    (project / "subprojects/ibpmd.wrap").write_text(re.sub("url = .*", f"url = {git_url}", wrap))
    (project / "meson.build").write_text(build_file)
    for name in ("udp_echo.c", "example.h"):
        shutil.copy(SOURCE / "examples" / name, project)
    # Meson's default level of optimisation, which is none. The rest only saves time.
    run("meson", "setup", "build", "-Ddebug=false", "--unity=subprojects", "--unity-size=64",
        cwd=project, env={**CLEAN_ENV, "IBPMD_SDK_DIR": str(sdk_dir())}, timeout=300)
    ninja = ["ninja", "-C", project / "build"]

    steps = run(*ninja, "-t", "commands", "udp_echo").stdout.splitlines()
    levels = {step.split()[-1]: re.findall(r" -O(\w)", step)[-1] for step in steps if " -c " in step}
    assert levels.pop("../udp_echo.c") == "0" and set(levels.values()) == {"3"}

    run(*ninja, "-j2", "udp_echo", env=CLEAN_ENV, timeout=BUILD_TIME)
    assert_echoes_on_the_direct_path(lab, project / "build/udp_echo")
