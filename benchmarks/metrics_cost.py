"""What the default metrics add to an empty call.

Two pairs of workers differ by more than that, so one pair switches them on and off.
"""

import statistics
import time

from rpcbackends._bench import workers
from rpcbackends._bench.workloads import PEER, Runtime, nothing
from rpcbackends._runtime.current import current_agent

PAIRS, BLOCKS, CALLS = 5, 60, 128


def switch_metrics(on: bool) -> None:
    current_agent().observers.has_metrics = on


def measure(runtime: Runtime) -> list[float]:
    rpc = runtime.rpc

    def mean_of_a_block(on: bool) -> float:
        switch_metrics(on)
        rpc.rpc_sync(PEER, switch_metrics, (on,))
        samples = []
        for _ in range(CALLS):
            start = time.perf_counter()
            rpc.rpc_sync(PEER, nothing)
            samples.append(time.perf_counter() - start)
        return statistics.mean(samples)  # so that the counting of a batch is included

    return [mean_of_a_block(True) / mean_of_a_block(False) for _ in range(BLOCKS)]


if __name__ == "__main__":
    found = [r for _ in range(PAIRS) for r in workers.run_caller("hybrid", 2, measure)]
    print(f"metrics add {statistics.median(found) - 1:.1%}, over {len(found)} blocks")
