"""Makes a rank's process look as the pytest process did when the test began."""

import faulthandler
import io
import logging
import os
import signal
import sys

import pytest

from rpctest import messages
from rpctest.server import DUMP_SIGNAL


def prepare_process(
    config: pytest.Config,
    job: messages.Job,
    files: messages.RunFiles,
    request: messages.StartRank,
) -> None:
    rank = request.rank
    for name in os.environ.keys() - job.environment.keys():
        del os.environ[name]
    os.environ.update(job.environment_of(request))
    os.chdir(job.working_directory)
    sys.path[:] = job.import_path
    threads = os.environ["OMP_NUM_THREADS"]
    if "torch" in sys.modules and threads.isdecimal() and int(threads) > 1:
        sys.modules["torch"].set_num_threads(int(threads))

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    dump = os.open(files.of_rank(rank, "stacks"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.enable(dump, all_threads=False)
    faulthandler.register(DUMP_SIGNAL, dump)

    if pytest_logging := config.pluginmanager.get_plugin("logging-plugin"):
        handler = logging.FileHandler(
            files.of_rank(rank, "log"), encoding="utf-8", delay=True
        )
        handler.setFormatter(pytest_logging.formatter)
        handler.setLevel(pytest_logging.log_level or logging.NOTSET)
        logging.getLogger().addHandler(handler)
