"""Keeps a second pytest process from repeating what the session does once."""

import pickle
import sys
from collections.abc import Generator
from typing import Any

import pytest

from rpctest import messages
from rpctest.usercode import is_library

# Options under which pytest and well-known plugins write a file as they start.
_REPORT_OPTIONS = (
    "allure_report_dir",
    "debug",
    "htmlpath",
    "json_report",
    "pastebin",
    "report_log",
    "xmlpath",
)
# The driver reports each test once, for all of its ranks.
_REPORTING_HOOKS = (
    "pytest_collectreport",
    "pytest_deselected",
    "pytest_exception_interact",
    "pytest_report_collectionfinish",
    "pytest_runtest_logfinish",
    "pytest_runtest_logreport",
    "pytest_runtest_logstart",
    "pytest_warning_recorded",
)
# Installed plugins keep these: they set themselves up there, in xdist's workers too.
_SESSION_HOOKS = ("pytest_sessionstart", "pytest_collection_finish")


class Isolation:
    """A pytest plugin."""

    def __init__(self, config: pytest.Config, plan: messages.ServerPlan) -> None:
        self._plugins = config.pluginmanager
        self._plan = plan

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        options = vars(config.option)
        options.update({name: None for name in _REPORT_OPTIONS if name in options})
        options.update(self._plan.seed_options)
        return (yield)

    def pytest_plugin_registered(self, plugin: object) -> None:
        package = _package_of(plugin)
        if package == "rpctest":
            return
        installed = {_package_of(p) for p, _ in self._plugins.list_plugin_distinfo()}
        is_local = package != "_pytest" and package not in installed
        is_local &= not _is_installed(package)
        for name in _REPORTING_HOOKS + _SESSION_HOOKS * is_local:
            hook = getattr(self._plugins.hook, name)
            if any(found.plugin is plugin for found in hook.get_hookimpls()):
                hook._remove_plugin(plugin)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        holders = {"session": session, "config": session.config}
        for (kind, name), packed in self._plan.session_attributes.items():
            if not hasattr(holders[kind], name):
                setattr(holders[kind], name, pickle.loads(packed))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Leave pytest-timeout's clock to the driver, which can show every rank."""
        return True


def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return bool(file) and is_library(file)


def _package_of(plugin: object) -> str:
    module = getattr(plugin, "__module__", None) or getattr(plugin, "__name__", "")
    return str(module).partition(".")[0]
