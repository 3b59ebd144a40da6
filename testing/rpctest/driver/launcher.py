"""Starts the server, and asks it for ranks."""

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
_STARTUP_SECONDS = 600
_EXIT_SECONDS = 10


def rank_environment() -> dict[str, str]:
    return _RANK_DEFAULTS | dict(os.environ)


def channel_pair() -> tuple[Connection, socket.socket]:
    """Return our end of a new channel, and the end to hand over."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    theirs.setblocking(True)
    return Connection(ours.detach()), theirs


class Launcher:
    """Owns one server process, which warms up in the background."""

    def __init__(
        self,
        config: pytest.Config,
        files: Iterable[Path],
        backends: Iterable[str],
        terminal: int,
        runner: str,
        variables: Mapping[str, str],
    ) -> None:
        default_method = "fork" if sys.platform == "linux" else "spawn"
        spawn = (config.getoption("rpc_start_method") or default_method) == "spawn"
        preloaded = [] if spawn else list(backends)
        plan = messages.ServerPlan(
            spawn,
            _pytest_command(config),
            list(map(str, files)),
            preloaded,
            _seed_options(config),
            _session_attributes(config),
            terminal,
            runner,
        )
        self.directory = Path(tempfile.mkdtemp(prefix="rpctest-"))
        plan_file = self.directory / "plan.pickle"
        plan_file.write_bytes(pickle.dumps(plan))
        self._log = self.directory / "server.log"
        self.was_ready = False
        self.stray_threads: list[str] = []
        self.startup_error: str | None = None
        self.channel, theirs = channel_pair()
        import_path = config.stash.get(STARTUP_PATH, sys.path)
        environment = rank_environment() | {
            **variables,
            messages.PLAN_VARIABLE: str(plan_file),
            messages.CHANNEL_VARIABLE: str(theirs.fileno()),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, import_path)),
        }
        if not spawn:  # a thread pool survives no fork; each rank applies the user's
            environment["OMP_NUM_THREADS"] = "1"
            # Or a module that asks `torch.cuda.is_available()` spoils CUDA for forks.
            environment.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        spawner = [sys.executable, "-P", "-m", "rpctest.server"]
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                spawner if spawn else plan.pytest_command,
                cwd=config.invocation_params.dir,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno(), terminal],
                # It must outlive a signal to pytest's group, to end the ranks.
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return not self.channel.closed and self._process.poll() is None

    def start_rank(
        self, request: messages.StartRank, descriptors: Sequence[int]
    ) -> None:
        self.await_ready()
        self.channel.send(request)
        send_descriptors(self.channel, descriptors)

    def failure(self) -> BaseException:
        """End a server that stopped answering, and return the error to raise."""
        output = self._log.read_text(errors="replace")
        self.close()
        message = (
            f"the process that starts ranks failed (exit code "
            f"{self._process.returncode}). Its output:\n{output}"
        )
        if not self.was_ready:
            self.startup_error = message
        return pytest.fail.Exception(message, pytrace=False)

    def close(self, show_stacks: bool = False) -> None:
        """End the server, which first ends any rank."""
        if not show_stacks:
            with contextlib.suppress(OSError):  # it may be gone
                self.channel.send(messages.Dismiss())
        self.channel.close()
        try:
            self._process.wait(_EXIT_SECONDS if self.was_ready else 0)
        except subprocess.TimeoutExpired:
            kill_group(self._process.pid)
            self._process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def await_ready(self) -> None:
        if self.was_ready:
            return
        try:
            ready = self.channel.poll(_STARTUP_SECONDS) and self.channel.recv()
        except (EOFError, ConnectionError):
            ready = None
        if not ready:
            raise self.failure()
        self.was_ready = True
        self.stray_threads = ready.threads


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
