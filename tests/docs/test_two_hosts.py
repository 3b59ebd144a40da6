"""The training tutorial's last step, on hosts made of network namespaces."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import blocks_of, blocks_run_by, commands_of
from tests.docs.runner import missing_line
from tests.group.network import INTERFACE, need, network
from tests.launching import ROOT

PAGE = "docs/tutorial-training.md"


@contextlib.contextmanager
def typed(block, host, home):
    """Run a block's commands in one terminal. It must have ended well on leaving."""
    commands = commands_of(block)
    script = [command.text for command in commands]
    script += ["wait $!"] * any(line.endswith("&") for line in script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        host.command("bash", "-ec", "\n".join(script)),
        cwd=home,
        env={**os.environ, "PATH": path, "XDG_CONFIG_HOME": str(home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as terminal:
        try:
            yield
            output = terminal.communicate(timeout=240)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(terminal.pid, signal.SIGKILL)
    assert terminal.returncode == 0, output
    expected = [line for command in commands for line in command.output]
    assert missing_line(expected, output) is None, output


def test_the_tutorial(request, tmp_path, monkeypatch):
    need("openssl")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    make_secret, start_worker, start_driver = blocks_run_by(PAGE, request)
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    for block in blocks_of(ROOT / PAGE):
        if block.file_name:
            (first / block.file_name).write_text(block.text)
    with network(2) as hosts:
        for number, host in enumerate(hosts, 1):
            host.ip(f"address add 10.0.0.{number}/24 dev {INTERFACE}")
        with typed(make_secret, hosts[0], first):
            pass
        shutil.copy(first / "job.secret", second)
        with (
            typed(start_worker, hosts[1], second),
            typed(start_driver, hosts[0], first),
        ):
            pass
    assert (first / "model.pt").exists()
