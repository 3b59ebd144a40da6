"""Runs the suite under pytest, apart from any project's configuration and plugins.

Arguments go to pytest. `rpcbackends conformance` is the front end.
"""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
os.environ.pop("PYTEST_ADDOPTS", None)
os.execv(
    sys.executable,
    [
        *(sys.executable, "-P", "-m", "pytest"),
        *("-c", str(HERE / "pytest.ini"), f"--confcutdir={HERE}"),
        *("-p", "xdist.plugin", "-p", "rpctest.plugin"),
        *("-p", "rpctest.conformance.plugin"),
        str(HERE / "cases"),
        *sys.argv[1:],
    ],
)
