"""Mixes maps, actors, streams and broadcasts with kills, freezes and resizing.

    python -m tests.pools.stress [--hosts] [--seed N] [--rounds N]

It runs without privileges and with 1024 descriptors. With --hosts, each worker has a
network namespace, and this program is their launcher. The seed decides what is done,
and what fault comes after how many results.
"""

import argparse
import collections
import contextlib
import ctypes
import gc
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import threading

import psutil
import torch

from rpcbackends import rpc
from rpcbackends.errors import WorkerLostError
from tests.pools.support import Counter, is_running, start_daemon, wait_until

WORKERS, MOST_WORKERS = 3, 4


class Ledger(Counter):
    def weigh(self, item):
        return weigh(item)

    def items(self, count):
        for number in range(count):
            yield torch.full((5000,), number)


def weigh(item):
    return int(item.sum()) if torch.is_tensor(item) else item


class Stress:
    def __init__(self, pool, seed, launch, starts_daemons):
        self.starts_daemons = starts_daemons  # on other hosts, a launcher ends those
        self.pool, self.random, self.launch = pool, random.Random(seed), launch
        self.counts, self.pids = collections.Counter(), set()
        self.version = 1
        self.actors = self.new_actors(pool.workers)

    def new_actors(self, workers):
        actors = self.pool.actors(
            Ledger, workers=workers, on_restart=lambda actor: actor.add(self.version)
        )
        torch.futures.wait_all(actors.all.add(self.version))
        return dict(zip(workers, actors, strict=True))

    # Faults

    def kill(self, worker):
        self.pool.kill(worker)

    def crash(self, worker):
        os.kill(self.pool.pids[worker], signal.SIGKILL)

    def freeze(self, worker):
        process = psutil.Process(self.pool.pids[worker])
        process.suspend()
        self.thawing = threading.Timer(self.random.uniform(0.05, 0.5), process.resume)
        self.thawing.start()

    def resize(self, worker):
        if len(self.pool.workers) < MOST_WORKERS:
            self.launch()
            self.actors |= self.new_actors(self.pool.grow())
        else:
            self.pool.shrink([worker])
            del self.actors[worker]

    # Work. Each yields its outcomes, as (expected, found or an error).

    def items(self):
        size = self.random.choice([0, 100, 100_000])
        count = 60 if size else 600
        items = (torch.full((size,), n) if size else n for n in range(count))
        return [n * (size or 1) for n in range(count)], items

    def pool_map(self):
        expected, items = self.items()
        yield from zip(expected, self.pool.map(weigh, items, retries=1), strict=True)

    def actors_map(self):
        (expected, items), actors = self.items(), rpc.ActorList(self.actors.values())
        yield from zip(expected, actors.map("weigh", items, retries=1), strict=True)

    def streams(self):
        for stream in [actor.items.stream(40) for actor in self.actors.values()]:
            try:
                found = (int(item[-1]) for item in stream)
                yield from zip(range(40), found, strict=True)
            except WorkerLostError as error:
                yield None, error

    def broadcasts(self):
        sent = [
            (n * 20_000, future)
            for n in range(60)
            for future in rpc.broadcast(
                self.pool.workers, weigh, (torch.full((20_000,), n),)
            )
        ]
        for expected, future in sent:
            yield expected, future.exception() or future.value()

    def states(self):
        for _ in range(10):
            for future in rpc.ActorList(self.actors.values()).all.add(0):
                yield self.version, future.exception() or future.value()

    def play_round(self):
        choose = self.random.choice
        work = choose(
            [self.pool_map, self.actors_map, self.streams, self.broadcasts, self.states]
        )
        fault = choose([self.kill, self.crash, self.freeze, self.resize])
        if fault == self.resize and work == self.streams:
            fault = self.freeze  # or `shrink` would wait for this very thread to read
        victim, due = choose(self.pool.workers), self.random.randrange(25)
        self.pids.update(self.pool.pids.values())
        if self.starts_daemons and self.random.random() < 0.2:
            self.pids.add(rpc.rpc_sync(victim, start_daemon))
        self.thawing = None
        for number, (expected, found) in enumerate(work()):
            if number == due:
                fault(victim)
                self.counts[fault.__name__] += 1
            if isinstance(found, WorkerLostError):
                assert fault != self.freeze and found.worker == victim, found
                self.counts["failed"] += 1
            else:
                assert found == expected, (work.__name__, expected, found)
                self.counts["answered"] += 1
        if self.thawing is not None:
            self.thawing.join()
        self.pool.wait()
        torch.futures.wait_all(rpc.ActorList(self.actors.values()).all.add(1))
        self.version += 1


def be_an_ordinary_user():
    """Give up root's exemptions, such as from the limit on descriptors in flight."""
    libc, word = ctypes.CDLL(None), ctypes.c_uint32
    libc.prctl(38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS, so children stay without them
    assert libc.capset((word * 2)(0x20080522, 0), (word * 6)()) == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


@contextlib.contextmanager
def on_this_host():
    be_an_ordinary_user()
    with rpc.spawn(WORKERS, restarts=10**6) as pool:
        yield pool, lambda: None


@contextlib.contextmanager
def on_many_hosts():
    from tests.group.network import network

    threads = []

    def keep_running(number):
        host = hosts[1 + number % MOST_WORKERS]
        command = host.command(
            *("prlimit", "--nofile=1024", "setpriv", "--bounding-set=-all"),
            *(sys.executable, "-m", "rpcbackends", "worker", "--pool"),
            *(f"--rank={number}", f"--init-method={place}"),
        )
        while True:
            with subprocess.Popen(command, start_new_session=True) as worker:
                running.add(worker)
            if worker.returncode == 0 or is_over:
                return

    def launch():
        threads.append(threading.Thread(target=keep_running, args=(len(threads),)))
        threads[-1].start()

    def launch_when_asked():  # on a thread that may still enter namespaces
        while asked.acquire() and not is_over:
            launch()

    with network(1 + MOST_WORKERS) as hosts:
        hosts[0].enter()
        place, is_over, running = f"tcp://{hosts[0].address}:29500", False, set()
        asked = threading.Semaphore(WORKERS)
        (launcher := threading.Thread(target=launch_when_asked)).start()
        be_an_ordinary_user()
        try:
            # libuv would keep a pipe for the rest of the process's life.
            options = rpc.RpcBackendOptions(init_method=f"{place}?use_libuv=0")
            with rpc.connect(WORKERS, options=options) as pool:
                yield pool, asked.release
        except BaseException:
            is_over = True
            for worker in list(running):
                worker.kill()
            raise
        finally:
            is_over = True
            asked.release()
            for thread in launcher, *threads:
                thread.join()


def held_by_this_process():
    gc.collect()
    with open("/proc/self/maps") as lines:
        shared = [line for line in lines if "rpcbackends" in line and "memfd" in line]
    process = psutil.Process()
    return process.num_fds(), shared, process.children(recursive=True)


def run(seed, rounds, has_hosts):
    with on_many_hosts() if has_hosts else on_this_host() as (pool, launch):
        stress = Stress(pool, seed, launch, starts_daemons=not has_hosts)
        for _ in range(rounds):
            stress.play_round()
    return stress.counts, stress.pids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    logging.getLogger("rpcbackends").setLevel(logging.ERROR)
    before = held_by_this_process()
    counts, pids = run(options.seed, options.rounds, options.hosts)
    assert not list(filter(is_running, pids))
    with contextlib.suppress(AssertionError):
        wait_until(lambda: held_by_this_process() == before, 10)
    assert held_by_this_process() == before, (before, held_by_this_process())
    print("nothing is left after", dict(counts))


if __name__ == "__main__":
    main()
