"""examples/digits.py, in which each start under torchrun ends in a planned SIGKILL.

The plan is a JSON list with one (rank, function, call) for each start but the last:
that rank dies on entering that function for that time.
"""

import importlib
import itertools
import json
import os
import runpy
import signal
import sys


def die_in(function: str, fatal_call: int, start: int) -> None:
    module_name, _, name = function.rpartition(".")
    module = importlib.import_module(module_name)
    original, calls = getattr(module, name), itertools.count(1)

    def counted(*args, **kwargs):
        if next(calls) == fatal_call:
            os.write(1, f"killed in start {start}\n".encode())
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(module, name, counted)


if __name__ == "__main__":
    plan = json.loads(sys.argv.pop(1))
    start = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if start < len(plan) and plan[start][0] == int(os.environ["RANK"]):
        die_in(*plan[start][1:], start)
    runpy.run_path("examples/digits.py", run_name="__main__")
