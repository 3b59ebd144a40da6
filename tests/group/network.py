"""Hosts made of network namespaces, joined by veth pairs to a bridge in another.

A namespace has no name and no route out. A `cat` keeps it in being, and that ends with
its input, so nothing outlives the test run even if that is killed.
"""

import contextlib
import ctypes
import dataclasses
import shutil
import subprocess
import time

import pytest

INTERFACE = "wire"
_CLONE_NEWNET = 0x40000000


def need(*programs):
    if missing := [name for name in programs if shutil.which(name) is None]:
        pytest.skip(f"this test needs the programs {', '.join(missing)}")


@dataclasses.dataclass(frozen=True)
class Namespace:
    pid: int

    def command(self, *words):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, words)]

    def run(self, *words, input=None):
        done = subprocess.run(
            self.command(*words), input=input, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")

    def enter(self):
        """Move this thread, and those that it goes on to start, here."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open(f"/proc/{self.pid}/ns/net") as handle:
            if libc.setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter the namespace")


@dataclasses.dataclass(frozen=True)
class Host(Namespace):
    number: int
    switch: Namespace

    @property
    def address(self):
        return f"10.77.0.{self.number + 1}"

    @property
    def address6(self):
        return f"fd77::{self.number + 1}"

    @property
    def port(self):
        return f"port{self.number}"

    @contextlib.contextmanager
    def unplugged(self):
        """Lose every packet, without a word to either side."""
        self.switch.ip(f"link set {self.port} nomaster")
        try:
            yield
        finally:
            self.switch.ip(f"link set {self.port} master lan")

    def resetting(self, ports):
        """Reset each connection from or to these ports, but refuse no new one."""
        rule = "tcp flags & (syn | rst) == 0 reject with tcp reset"
        return self.filtering(f"tcp sport {ports} {rule}", f"tcp dport {ports} {rule}")

    def losing(self, percent):
        return self.filtering(f"numgen random mod 100 < {percent} counter drop")

    @contextlib.contextmanager
    def filtering(self, *rules):
        """Apply nftables rules to what arrives. Yields a function that lists them."""
        need("nft")
        lines = [
            "add table inet faults",
            "add chain inet faults arriving { type filter hook input priority 0; }",
            *(f"add rule inet faults arriving iif {INTERFACE} {r}" for r in rules),
        ]
        self.run("nft", "-f", "-", input="\n".join(lines) + "\n")
        try:
            yield lambda: self.run("nft", "list", "ruleset")
        finally:
            self.run("nft", "delete", "table", "inet", "faults")

    @contextlib.contextmanager
    def delayed(self, milliseconds, folder):
        """Delay both directions, in user space, since not every kernel has netem."""
        need("vde_switch", "wirefilter")
        switch, hub = self.switch, folder / "hub"
        with contextlib.ExitStack() as stack:
            stack.callback(
                switch.ip, *(f"link del {n}" for n in ("near", "far", "slow"))
            )
            stack.callback(switch.ip, f"link set {self.port} master lan")
            switch.ip(
                "link add name slow up type bridge",
                "tuntap add dev near mode tap",
                "tuntap add dev far mode tap",
                "link set near master slow up",
                "link set far master lan up",
                f"link set {self.port} master slow",
            )
            words = "vde_switch", "--hub", "--tap=near", f"--sock={hub}"
            stack.enter_context(_kept_alive(switch.command(*words)))
            deadline = time.monotonic() + 60
            while not (hub / "ctl").exists():
                assert time.monotonic() < deadline, "vde_switch did not start"
                time.sleep(0.01)
            words = "wirefilter", "-v", f"{hub}:tap://far", "-d", f"{milliseconds}+1"
            stack.enter_context(_kept_alive(switch.command(*words)))
            yield


@contextlib.contextmanager
def _kept_alive(command):
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def _new_namespace():
    with _kept_alive(["unshare", "--net", "sh", "-c", "echo; exec cat"]) as holder:
        if not holder.stdout.readline():
            reason = holder.stderr.read().decode().strip()
            pytest.skip(f"this user cannot make network namespaces: {reason}")
        yield holder.pid


@contextlib.contextmanager
def network(size):
    need("ip", "unshare", "nsenter")
    with contextlib.ExitStack() as stack:
        switch = Namespace(stack.enter_context(_new_namespace()))
        switch.ip("link add name lan up type bridge mcast_snooping 0")
        hosts = []
        for number in range(size):
            host = Host(stack.enter_context(_new_namespace()), number, switch)
            switch.ip(
                f"link add {host.port} type veth peer {INTERFACE} netns {host.pid}",
                f"link set {host.port} master lan up",
            )
            host.ip(
                "link set lo up",
                f"address add {host.address}/24 dev {INTERFACE}",
                f"address add {host.address6}/64 dev {INTERFACE} nodad",
                f"link set {INTERFACE} up",
            )
            hosts.append(host)
        yield hosts
