"""Time and extra memory to save 384 MiB: a Runner's checkpoint, and torch.save.

    python benchmarks/checkpoint_cost.py [FOLDER]

The two take turns. Memory is the rise of the process's peak, as Linux counts it.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from rpcbackends import rpc, training

ROUNDS = 21


class Idle(training.Trial):
    def __init__(self) -> None:
        layers = [torch.nn.Linear(2048, 2048, bias=False) for _ in range(24)]
        Idle.model = self.model = torch.nn.Sequential(*layers)

    def train(self, batches: range) -> list[dict[str, float]]:
        return [{} for _ in batches]

    def validate(self) -> dict[str, float]:
        return {}


def peak_mib() -> float:
    return (
        int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        / 1024
    )


class Meter(training.Callback):
    def __init__(self, folder: str) -> None:
        self.file = Path(folder, "model.pt")
        self.found: dict[str, list[tuple[float, float]]] = {}

    def start(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.before = time.perf_counter(), peak_mib()

    def stop(self, name: str) -> None:
        cost = time.perf_counter() - self.before[0], peak_mib() - self.before[1]
        self.found.setdefault(name, []).append(cost)

    def on_checkpoint_begin(self, workload: training.Workload) -> None:
        self.start()
        with open(self.file.with_suffix(".new"), "wb") as file:
            torch.save(Idle.model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.file)  # each of the two drops an old copy
        self.stop("torch.save and fsync")
        self.start()

    def on_checkpoint_end(self, result: training.Result) -> None:
        self.stop("checkpoint")


def main() -> None:
    with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or [None])[0]) as folder:
        options = rpc.RpcBackendOptions(init_method=f"file://{folder}/meeting")
        meter, store = Meter(folder), training.CheckpointStore(f"{folder}/job", 1)
        with rpc.session("chief", None, 0, 1, options):
            runner = training.Runner(Idle, checkpoints=store, callbacks=[meter])
            runner.run(training.schedule(ROUNDS, 1))
    for name, costs in meter.found.items():
        seconds, memory = zip(*costs, strict=True)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        median = statistics.median(seconds)
        print(f"{name}: {median:.2f} s ({spread}), {max(memory):.0f} MiB")


if __name__ == "__main__":
    main()
