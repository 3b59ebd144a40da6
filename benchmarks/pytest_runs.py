"""Runs pytest on files that a benchmark supplies, in a folder of their own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@contextlib.contextmanager
def run_pytest(
    files: Mapping[str, str],
    *options: str,
    variables: Mapping[str, str] | None = None,
    statuses: Collection[int] = (0,),
) -> Iterator[Path]:
    """Yield the folder, with `report.xml` in it. Exit on a status not in `statuses`."""
    interfaces = dict.fromkeys(["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"], _LOOPBACK)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        process = subprocess.run(
            [sys.executable, "-m", "pytest", "--junitxml=report.xml", *options],
            cwd=folder,
            env={**os.environ, **interfaces, **(variables or {})},
            capture_output=True,
            text=True,
        )
        if process.returncode not in statuses:
            sys.exit(f"pytest failed:\n{process.stdout}{process.stderr}")
        yield Path(folder)
