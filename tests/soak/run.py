"""Soak a dynamic group in mixed calls, while one of its workers is killed and rejoins.

    python -m tests.soak.run [--calls N] [--rounds N] [--backend NAME] [--seed N]

In each round two steady workers call each other and a victim, which calls them too and
is killed part-way. Between rounds the steady workers come to rest, and are measured.
"""

import argparse
import collections
import concurrent.futures
import ctypes
import gc
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from rpcbackends import rpc
from rpcbackends.transports import DEFAULT_BACKEND
from tests.soak import workload
from tests.soak.workload import LOST, PATIENCE, RAISED, RETURNED, TIMED_OUT

NAMES = ("steady0", "steady1", "victim")
THREADS = 2  # that make calls, in each worker
POOL_THREADS = 4
# How far the last quarter of the rounds may stand above the second, by their medians.
# Resident memory includes what the allocator has freed but kept, so it gets more room.
MOST_GROWTH = {
    "memory_mib": 24,
    "heap_mib": 4,
    "threads": 5,
    "descriptors": 2,
    "objects": 3000,
}


def wait_until(predicate, what):
    deadline = time.monotonic() + PATIENCE
    while not predicate():
        if time.monotonic() > deadline:
            raise AssertionError(f"waited in vain for {what}")
        time.sleep(0.002)


def make_calls(name, tickets, outcomes, seed):
    peers = set(NAMES) - {name}
    callers = [
        workload.Caller(tickets[n::THREADS], outcomes, peers, f"{seed} {tickets} {n}")
        for n in range(THREADS)
    ]
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(workload.Caller.run, callers))
    return sum((caller.kinds for caller in callers), collections.Counter())


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_in_use():
    """Return the MiB that malloc has handed out, or 0 without glibc."""
    if (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    mallinfo.restype = MallocInfo
    counts = mallinfo().counts
    return round((counts[4] + counts[7]) / 2**20, 1)  # hblkhd and uordblks


def measure():
    def is_at_rest():
        gc.collect()
        return not any(rpc.debug_counters().values()) and not rpc.calls_in_flight()

    wait_until(is_at_rest, "every call, RRef and context to end")
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "memory_mib": round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, 1),
        "heap_mib": heap_in_use(),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "objects": len(gc.get_objects()),
    }


def serve(rank, folder, arguments, orders):
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk all of torch
    workload.runs = workload.map_table(folder / "runs")
    outcomes = workload.map_table(folder / "outcomes")
    options = rpc.RpcBackendOptions(
        init_method=f"file://{folder}/rendezvous",
        init_timeout=PATIENCE,
        rpc_timeout=PATIENCE,
        num_worker_threads=POOL_THREADS,
    )
    with rpc.session(NAMES[rank], arguments.backend, rank, None, options):
        orders.send("joined")
        while (order := orders.recv()) != "stop":
            if order == "measure":
                orders.send(measure())
            else:
                orders.send(make_calls(NAMES[rank], order, outcomes, arguments.seed))


class Worker:
    def __init__(self, rank, folder, arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rpcbackends.autograd", "tests.soak.workload"])
        self.orders, theirs = context.Pipe()
        self.process = context.Process(
            target=serve, args=(rank, folder, arguments, theirs), daemon=True
        )
        self.process.start()
        theirs.close()
        self.answer()

    def answer(self):
        if not self.orders.poll(4 * PATIENCE):
            raise AssertionError("a worker hangs")
        return self.orders.recv()

    def ask(self, order):
        self.orders.send(order)
        return self.answer()

    def kill(self):
        if not self.process.is_alive():
            raise AssertionError("the victim died by itself")
        self.process.kill()
        self.process.join()
        self.orders.close()


def soak(arguments, folder):
    # The steady workers alone make the calls asked for; the victim's come on top.
    share = -(-arguments.calls // (2 * arguments.rounds))
    for table in "runs", "outcomes":
        (folder / table).write_bytes(bytes(3 * share * arguments.rounds))
    outcomes = workload.map_table(folder / "outcomes")
    chance = random.Random(arguments.seed)
    steady = [Worker(rank, folder, arguments) for rank in (0, 1)]
    victim = Worker(2, folder, arguments)
    kinds, samples, unfinished = collections.Counter(), [], 0
    started = time.monotonic()
    for first in range(0, len(outcomes), 3 * share):
        tickets = [range(first + n * share, first + (n + 1) * share) for n in range(3)]
        for worker, its_tickets in zip([*steady, victim], tickets, strict=True):
            worker.orders.send(its_tickets)
        moment = tickets[0][int(share * chance.uniform(0.1, 0.7))]
        while not (outcomes[moment] or steady[0].orders.poll(0.002)):
            continue
        victim.kill()
        victim = Worker(2, folder, arguments)
        for worker, its_tickets in zip(steady, tickets, strict=False):
            kinds += worker.answer()
            unfinished += outcomes[its_tickets.start : its_tickets.stop].count(0)
        samples.append([worker.ask("measure") for worker in steady])
        print(f"round {len(samples)}: {samples[-1]}", file=sys.stderr)
    seconds = time.monotonic() - started
    for worker in (victim, *steady):
        worker.orders.send("stop")
        worker.process.join(PATIENCE)

    ends = collections.Counter(outcomes[:])
    pairs = collections.Counter(
        zip(outcomes[:], (folder / "runs").read_bytes(), strict=True)
    )
    return {
        "backend": arguments.backend,
        "seconds": round(seconds, 1),
        "kills": arguments.rounds,
        "steady_calls": dict(kinds),
        "returned": ends[RETURNED],
        "raised": ends[RAISED],
        "timed_out": ends[TIMED_OUT],
        "lost": ends[LOST],
        "unfinished": unfinished,
        "ran_twice": sum(n for (_, runs), n in pairs.items() if runs > 1),
        "answered_without_running": pairs[RETURNED, 0] + pairs[RAISED, 0],
        "unclean_exits": sum(w.process.exitcode != 0 for w in (victim, *steady)),
        "early": levels(samples[len(samples) // 4 : len(samples) // 2]),
        "late": levels(samples[len(samples) * 3 // 4 :]),
    }


def levels(samples):
    return [
        {
            key: statistics.median(row[rank][key] for row in samples)
            for key in MOST_GROWTH
        }
        for rank in (0, 1)
    ]


def problems(report):
    zeros = "unfinished", "ran_twice", "answered_without_running", "unclean_exits"
    found = [f"{key}: {report[key]}" for key in zeros if report[key]]
    for name, early, late in zip(NAMES, report["early"], report["late"], strict=False):
        found += [
            f"{name}: {key} grew from {early[key]} to {late[key]}"
            for key, most in MOST_GROWTH.items()
            if late[key] - early[key] > most
        ]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=100, help="each has one kill")
    parser.add_argument("--backend", default=DEFAULT_BACKEND)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not 4 <= arguments.rounds <= arguments.calls:
        parser.error("there must be at least 4 rounds, and a call for each")
    with tempfile.TemporaryDirectory() as folder:
        report = soak(arguments, Path(folder))
    print(json.dumps(report, indent=2))
    sys.exit("\n".join(problems(report)) or 0)


if __name__ == "__main__":
    main()
