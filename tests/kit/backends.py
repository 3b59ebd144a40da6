"""Ways for a test to make a third-party backend, and to run the suite."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "tcp_transport"


def register_backend(folder, name, target, group="rpcbackends.transports"):
    """Make `folder`, once it is on the path, provide the backend `name`."""
    metadata = folder / f"{name}-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")


class Conformance:
    """One finished run of `rpcbackends conformance` in `folder`."""

    def __init__(self, folder, *arguments, path=()):
        report = folder / "report.json"
        report.unlink(missing_ok=True)
        process = subprocess.run(
            [sys.executable, "-m", "rpcbackends", "conformance", "--json", report]
            + list(arguments),
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1500,
        )
        print(process.stdout)
        self.status, self.output = process.returncode, process.stdout
        self.report = json.loads(report.read_text()) if report.exists() else None

    @property
    def outcomes(self):
        return Counter(result["outcome"] for result in self.report["results"])

    def cases(self, outcome):
        return {
            (result["topic"], result["case"])
            for result in self.report["results"]
            if result["outcome"] == outcome
        }
