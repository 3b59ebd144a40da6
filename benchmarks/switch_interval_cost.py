"""What the runtime's short switch interval costs threads that compute in Python."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from rpcbackends.rpc import RpcBackendOptions

ROUNDS = 15


def compute(_: int) -> int:
    return sum(n * n for n in range(2_000_000))


def seconds(threads: int, interval: float) -> float:
    sys.setswitchinterval(interval)
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(compute, range(threads)))
    return time.perf_counter() - start


if __name__ == "__main__":
    usual, ours = sys.getswitchinterval(), RpcBackendOptions().switch_interval
    for threads in 1, 2, 4:
        ratios = (
            seconds(threads, ours) / seconds(threads, usual) for _ in range(ROUNDS)
        )
        print(f"{threads} computing: {statistics.median(ratios):.2f} times as long")
