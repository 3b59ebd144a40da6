"""Runs a script in the simulator's ranks, as torchrun or `mp.spawn` would."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.multiprocessing

from rpctest import Cluster
from rpctest.usercode import is_library

_SPAWNERS = "spawn", "start_processes"
_TORCHRUNS = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"


def import_libraries(script: Path) -> None:
    """Import once, before ranks are forked, what each of them would for each seed."""
    for node in _parse(script).body:
        names = [alias.name for alias in node.names] if type(node) is ast.Import else []
        if isinstance(node, ast.ImportFrom) and node.module:
            names = [node.module]
        for name in names:
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and spec.origin and is_library(spec.origin):
                importlib.import_module(name)


def run_rank(cluster: Cluster, script: Path, arguments: Sequence[str]) -> None:
    """Under `mp.spawn`, rank 0 is the parent as well as the first child."""
    __tracebackhide__ = True
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.parent))
    if not _calls_spawn(script):
        _execute(script, "__main__")
        return
    for name in _TORCHRUNS:
        del os.environ[name]
    flags = map("spawn {}".format, itertools.count())
    if cluster.rank == 0:
        for name in _SPAWNERS:
            setattr(
                torch.multiprocessing, name, functools.partial(_spawn, cluster, flags)
            )
        _execute(script, "__main__")
        cluster.post(next(flags))
        return
    load = functools.cache(lambda: _execute(script, "__mp_main__"))
    while (job := cluster.wait(next(flags))) is not None:
        variables, count, pickled = job
        os.environ.clear()
        os.environ.update(variables)
        load()
        _run_child(cluster, count, *pickle.loads(pickled))


def _spawn(
    cluster: Cluster,
    flags: Iterator[str],
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    *_: object,
    **__: object,
) -> None:
    __tracebackhide__ = True
    if nprocs > cluster.world_size:
        raise ValueError(f"the script spawns {nprocs} processes: pass --nproc {nprocs}")
    if not join:
        raise NotImplementedError("the simulator can spawn only with join=True")
    pickled = pickle.dumps((fn, args))
    cluster.post(next(flags), (dict(os.environ), nprocs, pickled))
    _run_child(cluster, nprocs, *pickle.loads(pickled))


def _run_child(cluster: Cluster, count: int, function: Any, args: Any) -> None:
    __tracebackhide__ = True
    if cluster.rank < count:
        with _ending_at_clean_exit():
            function(cluster.rank, *args)
    cluster.barrier()
    if torch.distributed.is_initialized():  # as the end of its process would
        torch.distributed.destroy_process_group()


def _execute(script: Path, name: str) -> None:
    __tracebackhide__ = True
    module = sys.modules["__main__"] = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(script)
    with _ending_at_clean_exit():
        exec(compile(_parse(script), str(script), "exec"), vars(module))


@contextlib.contextmanager
def _ending_at_clean_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as request:
        if request.code not in (0, None):
            raise


def _calls_spawn(script: Path) -> bool:
    called = (node.func for node in ast.walk(_parse(script)) if type(node) is ast.Call)
    return any(getattr(f, "attr", getattr(f, "id", "")) in _SPAWNERS for f in called)


def _parse(script: Path) -> ast.Module:
    return ast.parse(script.read_bytes(), str(script))
