"""Turns a pytest process into the fork server or else into one rank.

Either way it has collected the tests with the user's own options and conftest
files, so that a rank runs its test through pytest itself.
"""

import json
import os
import pickle
import pkgutil
import sys
import threading
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import pytest

from rpctest import messages, server
from rpctest.rank.isolation import Isolation
from rpctest.rank.preload import make_forks_cheap, preload
from rpctest.rank.runner import RankRunner
from rpctest.rank.seeds import Generators
from rpctest.rank.variables import VariableReads
from rpctest.settings import RANK_PLUGIN
from rpctest.spec import key_of


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config,
) -> Generator[None, None, None]:
    # Registered here, once, since that takes milliseconds.
    plan = server.load_plan()
    runner = pkgutil.resolve_name(plan.runner)(early_config, Generators())
    early_config.pluginmanager.register(runner, RANK_PLUGIN)
    early_config.pluginmanager.register(Isolation(early_config, plan))
    early_config.pluginmanager.register(_Collector(plan, runner))
    return (yield)


class _Collector:
    def __init__(self, plan: messages.ServerPlan, runner: RankRunner) -> None:
        self._runner = runner
        self._plan = plan
        if plan.preloaded_backends:
            preload(plan.preloaded_backends)
        # Known already if this process is a rank, and not the server.
        request = os.environ.get(messages.RANK_VARIABLE)
        self._request = messages.StartRank(*json.loads(request)) if request else None
        self._reads = VariableReads()
        self._items: dict[str, pytest.Item] = {}
        self._errors: list[str] = []
        self._threads_of_plugins: set[threading.Thread] = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        self._threads_of_conftests = set(threading.enumerate())
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.args = self._plan.files
        if self._request:
            files = messages.RunFiles(Path(self._request.directory))
            job: messages.Job = pickle.loads(files.job.read_bytes())
            session.config.args = [job.key.partition("::")[0]]
        session.config.option.pyargs = False
        # They serve the session, as pytest-rerunfailures' does, and no rank needs them.
        running = set(threading.enumerate())
        self._threads_of_plugins = running - self._threads_of_conftests

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[key_of(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        variables_read = self._reads.stop()
        if self._request:
            self._become_rank(self._request, int(os.environ[messages.CHANNEL_VARIABLE]))
        make_forks_cheap()
        server.serve(
            self._become_rank,
            self._threads_of_plugins,
            self._runner.before_fork,
            variables_read,
        )

    def _become_rank(self, request: messages.StartRank, channel: int) -> NoReturn:
        os.set_inheritable(channel, False)
        self._runner.join(request, Connection(channel))
        self._runner.run(self._items, self._errors)
