import collections
import contextlib
import ctypes
import logging
import queue
import socket
import threading

from rpcbackends import rpc
from rpcbackends.transports import Endpoint, backend_names, load_transport
from rpcbackends.transports.sockets import open_sockets
from rpctest import current_cluster, dist_init

SECRET = "correct horse battery staple"
BACKENDS = backend_names()

runs = collections.Counter()
released = threading.Event()


def starts_itself(world_size=2, **options):
    """`dist_init` for a test that calls `join`, and shuts down before it returns."""
    return dist_init(world_size=world_size, setup_rpc=False, timeout=120, **options)


def join(backend, name=None, rank=None, dynamic=False, **options):
    cluster = current_cluster()
    rank = cluster.rank if rank is None else rank
    options = {"init_method": cluster.init_method, "interface": None, **options}
    rpc.init_rpc(
        name or cluster.name(rank),
        backend,
        rank,
        None if dynamic else cluster.world_size,
        rpc.RpcBackendOptions(**options),
    )


def join_from(host, first, backend, **options):
    """Join from inside `host`, by a rendezvous on the host `first`."""
    host.enter()
    defaults = {"init_method": f"tcp://{first.address}:29500", "secret": SECRET}
    join(backend, **{**defaults, **options})


def leave():
    current_cluster().barrier()
    rpc.shutdown()


def shared_port():
    """Return a loopback port that was free, the same in every rank."""
    cluster = current_cluster()
    if cluster.rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster.post("port", probe.getsockname()[1])
    return cluster.wait("port")


def count_run(key, value=None):
    runs[key] += 1
    return value


def get_runs():
    return dict(runs)


def block():
    assert released.wait(100)


def release():
    released.set()


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def peer_metrics(name):
    (found,) = [peer for peer in rpc.metrics().peers if peer.peer == name]
    return found


def worker_names():
    return [worker.name for worker in rpc.get_worker_infos()]


def listening():
    """Return the `(host, port)` of each TCP socket that this process listens on."""
    places = []
    for found in open_sockets():
        with contextlib.suppress(OSError):
            is_tcp = found.family in (socket.AF_INET, socket.AF_INET6)
            if is_tcp and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                host, port = found.getsockname()[:2]
                places.append((host.removeprefix("::ffff:"), port))
    return places


def watch():
    events = queue.SimpleQueue()
    rpc.watch_membership(events.put)
    return events


class Log(logging.Handler):
    """Collects all that the runtime logs from now on."""

    def __init__(self):
        super().__init__()
        self.records = []
        logger = logging.getLogger("rpcbackends")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)

    def emit(self, record):
        self.records.append(record)

    def lines(self, text="", level=logging.DEBUG):
        lines = [r.getMessage() for r in list(self.records) if r.levelno >= level]
        return [line for line in lines if text in line]

    def wait_for(self, text, count=1, level=logging.DEBUG):
        current_cluster().wait_until(
            lambda: len(self.lines(text, level)) >= count, f"{text!r} in the log", 60
        )


@contextlib.contextmanager
def dialler(address):
    """Yield a function that opens a bare connection to a worker, as a stranger."""
    backend, _, place = address.partition("://")
    transport, opened = load_transport(backend)(), []
    transport.listen(Endpoint("127.0.0.1", "127.0.0.1"), lambda other: other.close())

    def dial():
        opened.append(transport.connect(place, 60))
        return opened[-1]

    try:
        yield dial
    finally:
        for connection in opened:
            connection.close()
        transport.close()
