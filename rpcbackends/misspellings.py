"""Warnings of settings that nothing reads, as a protection may be off because of one.

They are logged, not raised, since a program may use such a name for itself.
"""

import difflib
import logging
import os
import re
from collections.abc import Collection
from dataclasses import fields

from rpcbackends._options import VARIABLES, RpcBackendOptions

logger = logging.getLogger(__name__)

_PREFIX = re.compile("RPCBACKENDS?_", re.IGNORECASE)
_OPTIONS = frozenset(option.name for option in fields(RpcBackendOptions))
_OF_COMMANDS = "KEY", "RUN_BACKEND"  # of `rpcbackends serve` and `rpcbackends run`
_READ = {f"RPCBACKENDS_{name}": name for name in (*VARIABLES, *_OF_COMMANDS)}


def warn_of_variables() -> None:
    for variable in sorted(filter(_PREFIX.match, os.environ.keys() - _READ.keys())):
        name = _PREFIX.sub("", variable, count=1).strip().upper()
        if name.lower() in _OPTIONS and name not in VARIABLES and name != "TLS":
            hint = f" Set the option {name.lower()} in code."
        else:
            hint = _suggestion(name, _READ.values(), "RPCBACKENDS_")
        logger.warning("The variable %r has no effect.%s", variable, hint)


def warn_of_options(options: RpcBackendOptions) -> None:
    if type(options) is RpcBackendOptions:  # a subclass has attributes of its own
        warn_of_attributes(options, _OPTIONS)


def warn_of_attributes(options: object, known: Collection[str]) -> None:
    for name in sorted(vars(options).keys() - known):
        if name in _OPTIONS:
            hint = " It belongs to rpcbackends.rpc.RpcBackendOptions."
        else:
            hint = _suggestion(name, known)
        logger.warning("%s.%s has no effect.%s", type(options).__name__, name, hint)


def _suggestion(name: str, known: Collection[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
