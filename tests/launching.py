"""Runs the examples, and the code in the manual, as their users would."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_python(*arguments, timeout=240, **environment):
    """Return what the program printed. It must succeed."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun then ends its ranks
            raise
    assert process.returncode == 0, output
    return output


def torchrun(folder, *arguments, ranks=3, restarts=0, **options):
    # A rendezvous in a file, since torchrun's own store listens on every interface.
    return run_python(
        *("-m", "torch.distributed.run", "--local-addr=127.0.0.1"),
        *(f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file"),
        f"--rdzv-endpoint={folder / 'rendezvous'}",
        *arguments,
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        **options,
    )


def python_in(page):
    """Return the Python examples of a page of the manual, as one program."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    return compile("\n".join(blocks), page, "exec")
