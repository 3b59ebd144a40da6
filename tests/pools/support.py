"""What the workers of these tests run. It imports little, so they start quickly."""

import ctypes
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import torch

from rpcbackends import autograd, rpc


class Counter:
    def __init__(self, count=0):
        self.count, self.weights = count, torch.zeros(20_000)

    def add(self, amount=1):
        self.count += amount
        self.weights += amount
        return self.count

    def peek(self, _):
        return self.count

    def state(self):
        return {"weights": self.weights}

    def total_of(self, state):
        return int(state.to_here()["weights"][0])

    def bump(self, tensor):
        return int(tensor.add_(1).sum())

    def countdown(self):
        yield from range(self.count, 0, -1)

    def hold(self, handle):
        self.held = handle

    def add_to_held(self):
        return self.held.add().wait()

    def apply(self, task):
        return task()

    def die(self):
        die()


class Stage:
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(x).sum()

    def gradient(self, context):
        return autograd.get_gradients(context)[self.layer.weight]


class Engine:
    def __init__(self):
        self.signalled = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: self.signalled.set())

    def was_signalled(self):
        return self.signalled.wait(60)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def call(task):
    return task()


def add_through(handle):
    return handle.add().wait()


def decode_frame():
    psutil.Process().rlimit(psutil.RLIMIT_CORE, (0, 0))
    return ctypes.string_at(0)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


def start_daemon():
    """Return the pid of an orphan in a session of its own, which ignores SIGTERM."""
    script = "trap '' TERM; sleep 600 >/dev/null & echo $!"
    return int(subprocess.check_output(["sh", "-c", script], start_new_session=True))


def wait_for_file(path):
    wait_until(Path(path).exists)
    return rpc.get_worker_info().name


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
