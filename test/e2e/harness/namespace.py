"""Network namespaces, in which the kernel's own stack talks through net_ib."""

from .process import run


class Namespace:
    def __init__(self, name):
        self.name = name
        self.testpmd = None  # Set by Lab.tap_host.
        run("ip", "netns", "add", name)
        self.run("ip", "link", "set", "lo", "up")

    def inside(self, *command):
        """The command line that runs `command` here, with the same process id."""
        return ["ip", "netns", "exec", self.name, *command]

    def run(self, *command, **options):
        return run(*self.inside(*command), **options)

    def close(self):
        run("ip", "netns", "delete", self.name)
