"""The two ways to get a pool: `rpc.spawn` and `rpc.connect`."""

import dataclasses
import multiprocessing
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from rpcbackends import _process
from rpcbackends._arguments import check_count, check_seconds
from rpcbackends._group.joining.addresses import LOOPBACK
from rpcbackends._group.joining.secret import configured_secret
from rpcbackends._options import RpcBackendOptions
from rpcbackends._scheduling.signals import call_when_safe
from rpcbackends._wire import names, pickling
from rpcbackends.errors import RpcError
from rpcbackends.rpc.lifecycle import join
from rpcbackends.rpc.pools.launched import LaunchedSupervisor
from rpcbackends.rpc.pools.local import LocalSupervisor, Variables
from rpcbackends.rpc.pools.messages import DRIVER
from rpcbackends.rpc.pools.pool import Pool
from rpcbackends.rpc.pools.spawned import Settings
from rpcbackends.rpc.pools.supervisor import Supervisor
from rpcbackends.transports import DEFAULT_BACKEND, Feature, load_transport


def spawn(
    count: int,
    *,
    restarts: int = 0,
    initializer: Callable[..., object] | None = None,
    initargs: Sequence[Any] = (),
    env: Variables | None = None,
    backend: str | None = None,
    options: RpcBackendOptions | None = None,
    start_timeout: float = 300.0,
) -> Pool:
    """Start `count` workers on this host, and join them as the worker "driver".

    Use it in a `with`, or call `close`. Each worker that dies is replaced, up to
    `restarts` times. Each process gets the variables `env`, or `env(its number)`, and
    runs `initializer(*initargs)` before it joins. A script must call this under
    `if __name__ == "__main__":`.
    """
    backend, options = _checked(count, backend, options, start_timeout)
    check_count("restarts", restarts)
    if not (initializer is None or callable(initializer)):
        raise TypeError(f"initializer must be callable, not {initializer!r}")
    if not isinstance(initargs, tuple | list):
        raise TypeError(f"initargs must be a tuple or list, not {initargs!r}")
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RpcError(
            "each worker imports the script, which must therefore call rpc.spawn "
            'under `if __name__ == "__main__":`'
        )
    patches, folder = _process.Patches(), tempfile.mkdtemp(prefix="rpcbackends-")
    try:
        patches.add(_process.hide_piped_script)
        options = _loopback_options(options, folder)
        settings = Settings(backend, options, initializer, tuple(initargs))
        supervisor = LocalSupervisor(
            start_timeout, restarts, pickling.dumps_whole(settings), env or {}, folder
        )
        return _start(count, supervisor, backend, options, patches)
    except BaseException:
        patches.undo()
        shutil.rmtree(folder, ignore_errors=True)
        raise


def connect(
    count: int,
    *,
    backend: str | None = None,
    options: RpcBackendOptions | None = None,
    start_timeout: float = 300.0,
) -> Pool:
    """Join as "driver", and wait for `count` processes of `rpcbackends worker --pool`.

    They meet at `options.init_method`, by default MASTER_ADDR and MASTER_PORT. What the
    script defines travels by value, so the workers do not need the script.
    """
    backend, options = _checked(count, backend, options, start_timeout)
    patches = _process.Patches()
    try:
        patches.add(names.send_script_by_value)
        return _start(
            count, LaunchedSupervisor(start_timeout), backend, options, patches
        )
    except BaseException:
        patches.undo()
        raise


def _checked(
    count: int, backend: str | None, options: Any, start_timeout: float
) -> tuple[str, RpcBackendOptions]:
    check_count("count", count)
    check_seconds("start_timeout", start_timeout, allow_zero=False)
    if not isinstance(options, RpcBackendOptions | None):
        raise TypeError(f"options must be an RpcBackendOptions, not {options!r}")
    backend = str(backend or DEFAULT_BACKEND)
    if Feature.DYNAMIC_MEMBERSHIP not in load_transport(backend).features:
        raise ValueError(
            f"a pool needs a backend that workers can join and leave, not {backend}"
        )
    return backend, options or RpcBackendOptions()


def _start(
    count: int,
    supervisor: Supervisor,
    backend: str,
    options: RpcBackendOptions,
    patches: _process.Patches,
) -> Pool:
    # `close` goes on after the group has been left, and still needs its shield.
    patches.add(_process.wrap_signal_handlers, call_when_safe)
    join(DRIVER, backend, 0, None, options, for_pool=supervisor.attach)
    pool = Pool(supervisor, patches)
    try:
        pool.grow(count)
    except BaseException:
        pool.close(graceful=False)
        raise
    return pool


def _loopback_options(options: RpcBackendOptions, folder: str) -> RpcBackendOptions:
    """Return the options of a group that only the driver's children can join."""
    secret = configured_secret(options)
    if secret is None and not options.use_local_secret:
        secret = secrets.token_hex(32).encode()
    return dataclasses.replace(
        options,
        init_method=f"file://{folder}/rendezvous",
        bind_host=LOOPBACK,
        advertised_host=None,
        secret=secret,
    )
