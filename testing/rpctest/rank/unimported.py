"""The server whose ranks import the tests themselves, each with its own variables.

It is the program of that server. Under `--rpc-start-method spawn` a rank is a new
interpreter. Otherwise the server has loaded torch, and a forked rank starts pytest.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest

from rpctest import messages, server
from rpctest.rank.preload import make_forks_cheap, preload

_OWN_VARIABLES = (messages.PLAN_VARIABLE, "PYTHONPATH", "PYTHONHASHSEED")


def _start_pytest(request: messages.StartRank, channel: int) -> None:
    plan = server.load_plan()
    files = messages.RunFiles(Path(request.directory))
    job: messages.Job = pickle.loads(files.job.read_bytes())
    own = {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ}
    own[messages.CHANNEL_VARIABLE] = str(channel)
    own[messages.RANK_VARIABLE] = json.dumps(request)
    os.environ.clear()
    os.environ.update(job.environment_of(request) | own)
    command = plan.pytest_command
    if plan.spawn:
        os.set_inheritable(channel, True)
        os.execv(command[0], command)
    # The kit was imported before pytest could rewrite it, and needs no rewriting.
    quiet = "-Wignore::pytest.PytestAssertRewriteWarning"
    arguments = command[command.index("pytest") + 1 :]
    sys.argv[1:] = arguments
    end = arguments.index("--") if "--" in arguments else len(arguments)
    pytest.main([*arguments[:end], quiet, *arguments[end:]])


if __name__ == "__main__":
    if backends := server.load_plan().preloaded_backends:
        preload(backends)
        make_forks_cheap()
    server.serve(_start_pytest)
