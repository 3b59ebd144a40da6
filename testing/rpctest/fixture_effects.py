"""Brings to the ranks what a fixture of wider scope does to the pytest process.

Such a fixture runs once, in pytest, which is right for one that starts a server or
writes a file. But one that turns on anomaly detection, or patches a class, would leave
the ranks untouched, and their test green. So each is watched as it is set up. One that
gives no value and does nothing outside the process is set up again in each rank. Of
any other, the ranks get the settings of torch that it changed.
"""

import operator
import os
import sys
from collections.abc import Callable, Generator, Mapping
from typing import Any

import psutil
import pytest

from rpctest import sharing
from rpctest.usercode import frames
from rpctest.watching.files import audit_native_files

_OUTSIDE_EVENTS = (
    *("os.exec", "os.fork", "os.kill", "os.posix_spawn", "os.system", "subprocess."),
    *("os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"),
    *("fcntl.", "shutil.", "socket.", "sqlite3.", "_thread.start_"),
)
# For each setting of torch: the function that gets it, and the one that sets it.
_SETTINGS = {
    "is_anomaly_enabled": "set_anomaly_enabled",
    "is_grad_enabled": "set_grad_enabled",
    "are_deterministic_algorithms_enabled": "use_deterministic_algorithms",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "get_default_dtype": "set_default_dtype",
    "get_num_threads": "set_num_threads",
    "is_warn_always_enabled": "set_warn_always",
    "_C._get_cudnn_enabled": "_C._set_cudnn_enabled",
    "_C._get_cudnn_benchmark": "_C._set_cudnn_benchmark",
    "_C._get_cudnn_deterministic": "_C._set_cudnn_deterministic",
    "_C._get_mkldnn_enabled": "_C._set_mkldnn_enabled",
}


def apply_settings(settings: Mapping[str, object]) -> None:
    for getter, value in settings.items():
        import torch

        operator.attrgetter(_SETTINGS[getter])(torch)(value)


class FixtureEffects:
    """The pytest plugin that watches the fixtures, on pytest's main thread."""

    def __init__(self) -> None:
        self._on_outside_effect: Callable[[], None] | None = None
        audit_native_files()
        sys.addaudithook(self._audit)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function" or not sharing.is_shared(fixturedef):
            return (yield)
        outside: list[bool] = []
        outer, before = self._on_outside_effect, _settings()
        descriptors = psutil.Process().num_fds()
        self._on_outside_effect = lambda: outside.append(True)
        try:
            value = yield
        finally:
            self._on_outside_effect = outer
            if outside and outer:
                outer()
        # Native code raises no audit event, as when a `TCPStore` begins to listen.
        outside += [True] * (psutil.Process().num_fds() > descriptors)
        settings = {k: v for k, v in _settings().items() if before.get(k, v) != v}
        effects = request.config.stash.setdefault(sharing.EFFECTS, {})
        effects[fixturedef] = sharing.Effects(value is None and not outside, settings)
        return value

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not (note := self._on_outside_effect):
            return
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event.startswith(_OUTSIDE_EVENTS)) and not _is_importing():
            note()


def _settings() -> dict[str, object]:
    torch = sys.modules.get("torch")
    return {name: operator.attrgetter(name)(torch)() for name in _SETTINGS if torch}


def _is_importing() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame in frames(sys._getframe()))
    return any(name.startswith("importlib.") for name in modules)
