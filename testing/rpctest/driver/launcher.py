"""Starts the servers, and asks them for ranks.

A forked rank inherits what a fresh process would have made for itself, and that can
hide a bug. So odd and even ranks come from two servers, which differ in their string
hashes and in whatever the tests drew at random on import. And if the tests read a
variable on import that is different in a rank, as `RANK` is, the ranks come from two
more servers, which have not imported the tests.
"""

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from rpctest import messages, sharing
from rpctest.descriptors import send_descriptors
from rpctest.server import kill_group
from rpctest.settings import SESSION_ATTRIBUTES, STARTUP_PATH

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_RANK_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # ranks share the cores
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "TP_SOCKET_IFNAME": _LOOPBACK,
}
_UNIMPORTED = (sys.executable, "-P", "-m", "rpctest.rank.unimported")
_STARTUP_SECONDS = 600
_EXIT_SECONDS = 10


def rank_environment() -> dict[str, str]:
    # Under `rpcbackends check` too, these ranks are checked by their own driver.
    inherited = {k: v for k, v in os.environ.items() if k != messages.ADDRESS_VARIABLE}
    return _RANK_DEFAULTS | inherited


def channel_pair() -> tuple[Connection, socket.socket]:
    """Return our end of a new channel, and the end to hand over."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    theirs.setblocking(True)
    return Connection(ours.detach()), theirs


class _Server:
    """One server process, which warms up in the background."""

    def __init__(
        self,
        command: Sequence[str],
        plan_file: Path,
        terminal: int,
        environment: Mapping[str, str],
        folder: Path,
    ) -> None:
        self.ready: messages.Ready | None = None
        self.channel, theirs = channel_pair()
        log, self.log = tempfile.mkstemp(dir=plan_file.parent, suffix=".log")
        own = {
            messages.PLAN_VARIABLE: str(plan_file),
            messages.CHANNEL_VARIABLE: str(theirs.fileno()),
        }
        with theirs, open(log, "wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={**environment, **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), terminal],
                # It must outlive a signal to pytest's group, to end the ranks.
                start_new_session=True,
            )


class Launcher:
    """Owns the servers, one for each of `hash_seeds`. If one fails, all are closed.

    With `is_exact`, no rank inherits modules that have read other variables than its.
    """

    def __init__(
        self,
        config: pytest.Config,
        files: Iterable[Path],
        backends: Iterable[str],
        terminal: int,
        runner: str,
        hash_seeds: Sequence[str],
        is_exact: bool,
    ) -> None:
        default_method = "fork" if sys.platform == "linux" else "spawn"
        spawn = (config.getoption("rpc_start_method") or default_method) == "spawn"
        self._plan = messages.ServerPlan(
            spawn,
            _pytest_command(config),
            list(map(str, files)),
            [] if spawn else list(backends),
            _seed_options(config),
            _session_attributes(config),
            terminal,
            runner,
        )
        self.directory = Path(tempfile.mkdtemp(prefix="rpctest-"))
        self._plan_file = self.directory / "plan.pickle"
        self._plan_file.write_bytes(pickle.dumps(self._plan))
        self._folder = config.invocation_params.dir
        self._hash_seeds = hash_seeds
        self._is_exact = is_exact
        self.was_ready = False
        self.stray_threads: list[str] = []
        self.startup_error: str | None = None
        import_path = config.stash.get(STARTUP_PATH, sys.path)
        self._first_environment = rank_environment()
        self._environment = self._first_environment | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, import_path))
        }
        if not spawn:  # a thread pool survives no fork; each rank applies the user's
            self._environment["OMP_NUM_THREADS"] = "1"
            # Or a module that asks `torch.cuda.is_available()` spoils CUDA for forks.
            self._environment.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        self._warm = self._start(_UNIMPORTED if spawn else self._plan.pytest_command)
        self._unimported: list[_Server] = []

    def _start(self, command: Sequence[str]) -> list[_Server]:
        return [
            _Server(
                command,
                self._plan_file,
                self._plan.terminal,
                self._environment | {"PYTHONHASHSEED": seed},
                self._folder,
            )
            for seed in self._hash_seeds
        ]

    @property
    def _servers(self) -> list[_Server]:
        return self._warm + self._unimported

    @property
    def channels(self) -> list[Connection]:
        return [server.channel for server in self._servers]

    @property
    def is_alive(self) -> bool:
        return all(
            not server.channel.closed and server.process.poll() is None
            for server in self._servers
        )

    def start_rank(
        self, job: messages.Job, request: messages.StartRank, descriptors: Sequence[int]
    ) -> None:
        self.await_ready()
        servers = self._warm
        if self._is_exact and self._has_misread(job.environment_of(request)):
            self._unimported = self._unimported or self._start(_UNIMPORTED)
            self.await_ready()
            servers = self._unimported
        channel = servers[request.rank % len(servers)].channel
        channel.send(request)
        send_descriptors(channel, descriptors)

    def _has_misread(self, environment: Mapping[str, str]) -> bool:
        ready = self._warm[0].ready
        return ready is not None and any(
            environment.get(name) != self._first_environment.get(name)
            for name in ready.variables_read
            if name != "PYTEST_CURRENT_TEST"
        )

    def failure(self, channel: Connection) -> BaseException:
        """End the servers, as one stopped answering, and return the error to raise."""
        server = self._servers[self.channels.index(channel)]
        output = Path(server.log).read_text(errors="replace")
        self.close()
        message = (
            f"the process that starts ranks failed (exit code "
            f"{server.process.returncode}). Its output:\n{output}"
        )
        if not self.was_ready:
            self.startup_error = message
        return pytest.fail.Exception(message, pytrace=False)

    def close(self, show_stacks: bool = False) -> None:
        """End the servers, which first end any rank."""
        for server in self._servers:
            if not show_stacks:
                with contextlib.suppress(OSError):  # it may be gone
                    server.channel.send(messages.Dismiss())
            server.channel.close()
        for server in self._servers:
            try:
                server.process.wait(_EXIT_SECONDS if server.ready else 0)
            except subprocess.TimeoutExpired:
                kill_group(server.process.pid)
                server.process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def await_ready(self) -> None:
        for server in self._servers:
            if server.ready:
                continue
            with contextlib.suppress(EOFError, ConnectionError):
                if server.channel.poll(_STARTUP_SECONDS):
                    server.ready = server.channel.recv()
            if not server.ready:
                raise self.failure(server.channel)
            if server is self._warm[0]:
                self.stray_threads = server.ready.threads
        self.was_ready = True


def _seed_options(config: pytest.Config) -> dict[str, int | str]:
    return {
        name: value
        for name, value in vars(config.option).items()
        if name.endswith("seed") and isinstance(value, int | str)
    }


def _session_attributes(config: pytest.Config) -> dict[tuple[str, str], bytes]:
    return {
        (kind, name): sharing.pack_or_explain(value, f"{kind}.{name}")
        for (kind, name), value in config.stash.get(SESSION_ATTRIBUTES, {}).items()
    }


def _pytest_command(config: pytest.Config) -> list[str]:
    """Return the user's pytest command, without what only the driver should do."""
    plugins = config.pluginmanager
    overrides = ["-p", "rpctest.rank.plugin", "--capture=no", "--color=no"]
    if hasattr(config.option, "numprocesses"):
        overrides += ["--numprocesses=0", "--dist=no"]
    if hasattr(config.option, "no_cov"):
        overrides += ["--no-cov", "--cov-reset"]
    if plugins.has_plugin("logging"):
        overrides += [f"--log-file={os.devnull}"]
    if plugins.has_plugin("terminal"):
        overrides += ["--no-header"]
    for plugin in config.invocation_params.plugins or ():
        if isinstance(plugin, str):
            overrides += ["-p", plugin]
    arguments = [str(argument) for argument in config.invocation_params.args]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    arguments[end:end] = overrides
    return [sys.executable, "-P", "-m", "pytest", *arguments]
