"""Starts an unchanged script with the compatibility layer, alone or as many ranks."""

import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_STARTUP = Path(__file__).with_name("startup")
_LOOPBACK = "127.0.0.1"
_RENDEZVOUS = "rpcbackends"
_SIGNALLED = 128  # shells report a death by signal N as this plus N


def install_in_children(backend: str | None) -> None:
    """Set the environment so that every Python started from here installs the layer."""
    paths = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ["RPCBACKENDS_RUN_BACKEND"] = backend or ""


def exec_script(command: Sequence[str], is_module: bool = False) -> NoReturn:
    """Replace this process, so that signals and the exit status are the script's."""
    os.execv(sys.executable, [sys.executable, "-m" if is_module else "--", *command])


def run_ranks(count: int, command: Sequence[str], is_module: bool = False) -> int:
    """Run the script as `count` ranks. Return the status of the first one to fail."""
    import torch.distributed as dist
    from torch.distributed import run as torchrun
    from torch.distributed.elastic import rendezvous
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as static

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # in torch 2.7, that server takes no socket
    )

    class OnOurStore(static.StaticTCPRendezvous):
        """torchrun's own store would listen on every interface, and need libuv."""

        def get_backend(self) -> str:
            return _RENDEZVOUS

        def next_rendezvous(self) -> rendezvous.RendezvousInfo:
            address = rendezvous.RendezvousStoreInfo(_LOOPBACK, port)
            prefixed = dist.PrefixStore(self.run_id, store)
            return rendezvous.RendezvousInfo(prefixed, 0, 1, address)

    rendezvous.rendezvous_handler_registry.register(
        _RENDEZVOUS, lambda given: OnOurStore(_LOOPBACK, port, 0, 1, given.run_id, 0)
    )
    settings = {
        "nnodes": 1,
        "nproc-per-node": count,
        "rdzv-backend": _RENDEZVOUS,
        "local-addr": _LOOPBACK,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += ["--module"] * is_module
    try:
        torchrun.run(torchrun.parse_args([*flags, "--", *command]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        status = code if code > 0 else _SIGNALLED - code
        print(f"rpcbackends: rank {rank} ended with status {status}", file=sys.stderr)
        return status
    except SignalException as error:
        return _SIGNALLED + error.sigval
    return 0
