"""What the checks add to a training step of a 10-million-parameter model, on 2 ranks.

Runs with and without `rpcbackends check` take turns. A run gives the median of its
steps, and a side the median of its runs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

WIDTH, LAYERS, WARM_UP = 1000, 10, 3


def train(rank: int, folder: str, steps: int, rows: int) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh, medians = init_device_mesh("cpu", (2,)), {}
    for kind in ("DDP", "FSDP2"):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
        model: torch.nn.Module = torch.nn.Sequential(*layers)
        if kind == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*layers, model):
                fully_shard(module, mesh=mesh)
        optimizer, seconds = torch.optim.SGD(model.parameters(), lr=0.01), []
        for _ in range(WARM_UP + steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(torch.randn(rows, WIDTH)).square().mean().backward()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        medians[kind] = statistics.median(seconds[WARM_UP:])
    if rank == 0:
        print(json.dumps(medians), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="on each side")
    parser.add_argument("--steps", type=int, default=20, help="in each run")
    parser.add_argument("--rows", type=int, default=32, help="in a rank's batch")
    parser.add_argument("--one-run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one_run:
        import torch._dynamo  # noqa: F401  once, and not in each rank
        from torch.multiprocessing import start_processes

        with tempfile.TemporaryDirectory() as folder:
            arguments = folder, options.steps, options.rows
            start_processes(train, arguments, 2, start_method="fork")
        return
    plain = [sys.executable, __file__, "--one-run", *sys.argv[1:]]
    checked = [sys.executable, "-m", "rpcbackends", "check", "--", *plain]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    runs = [
        [
            json.loads(subprocess.check_output(c, env=environment))
            for c in (plain, checked)
        ]
        for _ in range(options.runs)
    ]
    for kind in runs[0][0]:
        sides = [[1000 * run[side][kind] for run in runs] for side in (0, 1)]
        before, after = map(statistics.median, sides)
        spreads = [f"({min(side):.0f} to {max(side):.0f})" for side in sides]
        print(
            f"{kind}: {before:.1f} ms {spreads[0]}, and {after:.1f} ms {spreads[1]} "
            f"with the checks: {after / before - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
