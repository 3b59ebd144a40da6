"""What the cases of several topics share. Rank N is the worker named "workerN"."""

import contextlib
import functools
import sys
import threading
import weakref

import torch

from rpctest import current_cluster

NO_TIMEOUT = 0
# Only for calls that cannot finish, so that a slow machine changes no outcome.
SHORT_TIMEOUT = 0.1

KEPT = []


def on_rank_zero(case):
    """Run a case's body on rank 0 alone, while the other ranks serve its calls."""

    @functools.wraps(case)
    def run(*args, **kwargs):
        if current_cluster().rank == 0:
            case(*args, **kwargs)

    return run


def before_shutdown(case):
    """Like `on_rank_zero`, for a case that shuts down. The others do so at once."""

    @functools.wraps(case)
    def run(*args, **kwargs):
        if current_cluster().rank == 0:
            case(*args, **kwargs)
        else:
            current_cluster().rpc.shutdown()

    return run


def make_asynchronous(func):
    """On every rank, put `async_execution` on a module-level function.

    The decorator belongs to the backend under test, which is unknown at import.
    """
    cluster = current_cluster()
    func.__globals__[func.__name__] = cluster.rpc.functions.async_execution(func)
    cluster.barrier()


def echo(value):
    return value


def own_name():
    return current_cluster().rpc.get_worker_info().name


def fail(message):
    raise ValueError(message)


def make_lock():
    """Return something that cannot be pickled."""
    return threading.Lock()


def chunked():
    """Return a value that goes in several chunks, even where memory is shared."""
    # Only three of each dtype, or they would be bundled into that memory too.
    dtypes = 3 * [torch.float64, torch.int64]
    return [bytes(5 << 20), *(torch.ones(2000, dtype=dtype) for dtype in dtypes)]


def keep(value):
    KEPT.append(value)


def call(worker, func, *args):
    """Call `func(*args)` on a worker and wait, from a case or from a callee."""
    return current_cluster().rpc.rpc_sync(worker, func, args=args)


def fetch(rref):
    return rref.to_here()


def hold(value=None):
    """Post "started", and return `value` once someone has posted "release"."""
    cluster = current_cluster()
    cluster.post("started")
    cluster.wait("release")
    return value


@contextlib.contextmanager
def posting_once_waiting(flag, on_ranks=None):
    """Post `flag` once the block has come to rest in a wait, and fail if it never does.

    It stages a race with a call that blocks, and so cannot post for itself.
    """
    cluster = current_cluster()
    if on_ranks is not None and cluster.rank not in on_ranks:
        yield
        return
    waiter, ended, posted = threading.get_ident(), threading.Event(), threading.Event()

    def watch():
        positions = []
        while not ended.wait(0.005):
            if entered:
                frame = sys._current_frames()[waiter]
                positions.append((frame.f_code, frame.f_lasti))
                del frame  # it would keep the block's values alive
            if len(positions) >= 5 and len(set(positions[-5:])) == 1:
                posted.set()
                cluster.post(flag)
                return

    entered, watcher = False, threading.Thread(target=watch)
    watcher.start()
    entered = True
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    assert posted.is_set(), f"it returned without waiting, so {flag!r} was not posted"


class HoldInBackward(torch.autograd.Function):
    """The identity, with a backward that stops in `hold`."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return hold(gradient)


def hold_in_backward(tensor):
    return HoldInBackward.apply(tensor)


class Tracked:
    """A value whose living instances each process can list by label."""

    instances = weakref.WeakValueDictionary()

    def __init__(self, label):
        self.label = label
        self.instances[label] = self


def is_alive(label):
    return label in Tracked.instances


def wait_until_freed(worker, label):
    current_cluster().wait_until(
        lambda: not call(worker, is_alive, label), f"{worker} to free {label!r}"
    )


def read_counter(name):
    return current_cluster().counters()[name]


def wait_for_counter(worker, name, value):
    current_cluster().wait_until(
        lambda: call(worker, read_counter, name) == value,
        f"{name} on {worker} to be {value}",
    )


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.layout == expected.layout
    assert torch.equal(actual.to_dense(), expected.to_dense())


def assert_close(actual, expected):
    """As `assert_same`, but sums may have been taken in another order."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.layout == expected.layout
    assert torch.allclose(actual.to_dense(), expected.to_dense())
