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
    """Start workers on this host, join them as "driver", and return their `Pool`.

    Each worker imports the script, which must therefore call this under
    `if __name__ == "__main__":`. A notebook or a prompt needs no such guard.

    - On Linux, torch is imported once and the workers are forked from that, each with
      random seeds of its own. Workers whose variables differ, other than in
      `CUDA_VISIBLE_DEVICES`, each import it anew.
    - The cores are divided among the workers for torch's threads, unless
      `OMP_NUM_THREADS` is set.
    - Each line that a worker prints appears on the driver, after the worker's name.
    - The workers are killed when the driver dies. They ignore Ctrl-C, which is for the
      driver. The processes that a worker started end with it: by SIGTERM, and after 1 s
      by SIGKILL.
    - An actor or a function may set signal handlers, as inference engines do, except
      for SIGALRM. They run on the worker's main thread, so one that raises ends the
      worker.
    - The group listens on loopback, under a random secret unless one is configured. To
      use `rpcbackends status` on it, set `RPCBACKENDS_USE_LOCAL_SECRET=1` for both.

    Args:
        count: How many workers to start.
        restarts: How many times each worker is replaced, under the same name, if it
            dies.
        initializer: A function to run on the main thread of each new process. It runs
            before the worker joins, and so can make no calls. If it raises, the worker
            does not start.
        initargs: The arguments of `initializer`.
        env: More environment variables for the workers. It is a dict, or a function
            from a worker's number to one, such as
            `lambda n: {"CUDA_VISIBLE_DEVICES": str(n)}`.
        backend: As for `init_rpc`, but not `process_group`, whose size is fixed.
        options: The `RpcBackendOptions` of the driver and the workers.
        start_timeout: Seconds to wait for a worker.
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
    """Join as "driver", and return a `Pool` of `rpcbackends worker --pool` processes.

    Any launcher may start those, on any hosts, before or after the driver. All need the
    same secret, and meet at `options.init_method`, which by default is the driver's
    address in `MASTER_ADDR` and `MASTER_PORT`. torchrun sets those two for itself, so
    give its workers `--init-method tcp://HOST:PORT`.

    - The functions and classes of the driver's script travel by value. Other modules
      must be installed on the workers too.
    - What a worker writes to `sys.stdout` and `sys.stderr` also appears on the driver.
      The output of native code, and the stack after a crash, stay in the launcher's
      log.
    - When the launcher restarts a worker, that takes its old place, and its actors are
      rebuilt.
    - A worker exits with 0 when the pool is done with it. If the driver dies or fails,
      or after `Pool.kill`, it says why and exits with 1. One that is frozen or holds
      its GIL is out of the pool at once, but exits only when it can run again.

    Args:
        count: How many workers to wait for. Any more wait for `Pool.grow`.
        backend: As for `init_rpc`, but not `process_group`, whose size is fixed.
        options: The driver's `RpcBackendOptions`.
        start_timeout: Seconds to wait for the workers. A lost worker that is not
            replaced within this time counts as gone.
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
