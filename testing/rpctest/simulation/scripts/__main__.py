"""Runs the search under pytest, apart from any project's configuration and plugins."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
os.environ.pop("PYTEST_ADDOPTS", None)
os.execv(
    sys.executable,
    [
        *(sys.executable, "-P", "-m", "pytest", str(HERE / "case.py")),
        *("-c", os.devnull, f"--rootdir={HERE}", f"--confcutdir={HERE}"),
        *("-p", "rpctest.plugin", "-p", "no:cacheprovider", "--rpc-backend=simulated"),
        *("--quiet", "--disable-warnings", "--tb=short", "-rN", *sys.argv[1:]),
    ],
)
