import os
import subprocess
import sys
import textwrap

import pytest

RUN = [sys.executable, "-m", "rpcbackends", "run"]
SECONDS = 300


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Write a script into a fresh working folder, and return its path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in [name for name in os.environ if name.startswith("RPCBACKENDS_")]:
        monkeypatch.delenv(name)

    def write(source, name="script.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return str(tmp_path / name)

    return write


def execute(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == status, done.stdout + done.stderr
    return done
