"""A rank's view of the test that it runs."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Collection
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from rpctest import messages
from rpctest.rules import RequiredFaults, Rules
from rpctest.runtimes import SIMULATED, Errors, Feature, runtime_for

if TYPE_CHECKING:
    import torch

    from rpctest.collectives.faults import CollectiveFaults
    from rpctest.control import Control
    from rpctest.spec import Spec

T = TypeVar("T")

UNSUPPORTED = "unsupported"
_LONGEST_POLL = 0.05

_current: Cluster | None = None


class NotInRankError(RuntimeError):
    """The cluster was asked for outside a rank."""


def current_cluster() -> Cluster:
    """Return this rank's `Cluster`, from any thread, as in a function called by RPC.

    Raises:
        RuntimeError: This process is not a rank of a `dist_init` test.
    """
    if _current is None:
        raise NotInRankError(
            "there is no cluster here: it exists only in the ranks of a test that "
            "is decorated with rpctest.dist_init and run by pytest"
        )
    return _current


def set_current_cluster(cluster: Cluster) -> None:
    global _current
    _current = cluster


def device_type_of(process_group_backend: str) -> str:
    """Return the kind of device that a backend needs: "cuda" for "nccl", say."""
    from torch.distributed import Backend

    kinds = []
    for part in process_group_backend.lower().split(","):
        kind, _, name = part.strip().rpartition(":")
        if name not in Backend.backend_capability:
            raise ValueError(
                f"unknown process-group backend {name!r}; choose from "
                f"{', '.join(Backend.backend_capability)}"
            )
        kinds.append(kind or Backend.backend_capability[name][0])
    return next((kind for kind in kinds if kind != "cpu"), "cpu")


def _answer() -> None:
    """Do nothing, on a peer."""


class Cluster:
    """A rank's view of its test, which the `cluster` fixture gives.

    Its barriers and flags do not use RPC or a process group, so they work when those
    are broken.

    Attributes:
        rank: This process's rank, from 0.
        world_size: The number of ranks in this stage of the test.
        backend: The name of the backend under test.
        stage: Which of `dist_init`'s `stages` is running, from 0.
        restarts: How often this rank has been restarted.
        seed: The run's seed. In the simulator it is the seed being tried, so a test
            can generate its work from it.
        collective_faults: Makes this rank late to its collectives, or kills it in one.
            `delay(*operations, seconds, count=None, skip=0)` makes the calling thread
            late to `count` matching calls (all, by default) after letting `skip` pass.
            `kill(*operations, skip=0)` sends SIGKILL inside the call, before the rank
            has sent its part. Operations have the names of `torch.distributed`, such
            as "all_reduce", and a rule that names none matches all. A name also
            matches its `_coalesced` form, and "send" and "isend" are the same. A rule
            counts its `hits`, and lasts until its `with` block ends or its `end()` is
            called. One that never strikes fails the test, unless `optional=True`.
    """

    def __init__(
        self,
        rank: int,
        job: messages.Job,
        spec: Spec,
        files: messages.RunFiles,
        control: Control,
        restarts: int,
        rules: Rules,
        collective_faults: CollectiveFaults,
    ) -> None:
        self.rank = rank
        self.restarts = restarts
        self.collective_faults: Any = RequiredFaults(collective_faults, rules)
        self._rules = rules
        self.stage = job.stage
        self.seed = job.seed
        self.world_size = job.world_size
        self.backend = job.backend
        self._spec = spec
        self._files = files
        self._control = control
        self._runtime = runtime_for(job.backend)
        self._starts = 0
        takes_faults = Feature.FAULTS in self._runtime.features
        self._faults = self._runtime.new_faults() if takes_faults else None
        if self._faults and job.chaos_seed is not None:
            # Not the whole key: its path differs from one machine to the next.
            test = job.key.partition("::")[2]
            self._faults.chaos(f"{job.chaos_seed} {test} {rank}")

    def __repr__(self) -> str:
        return f"<Cluster: rank {self.rank} of {self.world_size} on {self.backend}>"

    def name(self, rank: int) -> str:
        """Return the worker name of `rank`, such as "worker0"."""
        return f"worker{rank}"

    @property
    def rpc(self) -> ModuleType:
        """The `rpc` module of the backend under test."""
        return self._runtime.module("rpc")

    @property
    def autograd(self) -> ModuleType:
        """The distributed `autograd` module of the backend under test."""
        return self._runtime.module("autograd")

    @property
    def optim(self) -> ModuleType:
        """The distributed `optim` module of the backend under test."""
        return self._runtime.module("optim")

    @property
    def features(self) -> Collection[Feature]:
        """What the backend under test can do beyond calls and futures."""
        return self._runtime.features

    @property
    def errors(self) -> Errors:
        """The error types of the backend under test.

        They are `timeout`, `worker_lost`, `shutdown`, `serialization` and `cancelled`.
        """
        return self._runtime.errors

    @property
    def device(self) -> torch.device:
        """This rank's own device, of the kind that its process group works on."""
        import torch

        kind = device_type_of(self._spec.process_group_backend)
        if self.backend == SIMULATED:  # where NCCL's groups work on the CPU
            kind = "cpu"
        return torch.device(kind) if kind == "cpu" else torch.device(kind, self.rank)

    @property
    def faults(self) -> Any:
        """Drops, delays, repeats, reorders or holds the RPC messages of this rank.

        It has the methods of `rpcbackends.transports.Faults`. A rule fails the test if
        it never strikes, on any rank that set it at that line. To allow that, give the
        rule `optional=True`. A partition or chaos need not strike. On a backend that
        takes no faults, such as `tensorpipe`, reading this property skips the test.
        """
        if self._faults is None:
            pytest.skip(f"{UNSUPPORTED}: the backend takes no injected faults")
        return RequiredFaults(self._faults, self._rules)

    @property
    def init_method(self) -> str:
        """An unused rendezvous URL for `rpc.init_rpc`. Each `init_rpc` renews it."""
        return self._files.rendezvous(f"rpc-{self._starts}")

    @property
    def rpc_backend(self) -> Any:
        """The `backend` argument of `rpc.init_rpc` for the backend under test."""
        return self._runtime.backend_argument()

    def rpc_backend_options(self, **fields: Any) -> Any:
        """Return options for `rpc.init_rpc`: the test's, changed by `fields`."""
        fields = {"init_method": self.init_method, **self._spec.rpc_options, **fields}
        return self._with_faults(self._runtime.options(**fields))

    def _with_faults(self, options: Any) -> Any:
        if self._faults is None:
            return options
        return self._runtime.with_faults(options, self._faults)

    def init_rpc(self, name: str | None = None, **options: Any) -> None:
        """Start RPC in a test that has `setup_rpc=False`, or in a restarted rank.

        Args:
            name: The worker's name, by default that of this rank.
            **options: `rank`, `world_size` and fields of the backend's options.
                `world_size=None` makes a dynamic group.
        """
        rank = options.pop("rank", self.rank)
        world_size = options.pop("world_size", self.world_size)
        name = self.name(self.rank) if name is None else name
        self._start_rpc(name, rank, world_size, self.rpc_backend_options(**options))

    def _start_rpc(
        self, name: str, rank: int, world_size: int | None, options: Any
    ) -> None:
        if options.init_method == self.init_method:
            self._starts += 1
        self.rpc.init_rpc(
            name,
            backend=self.rpc_backend,
            rank=rank,
            world_size=world_size,
            rpc_backend_options=self._with_faults(options),
        )

    def counters(self) -> dict[str, int]:
        """Count this rank's calls in flight, RRefs and autograd contexts.

        The keys are those of `Runtime.counters`.
        """
        return self._runtime.counters()

    def barrier(self) -> None:
        """Wait until every live rank has got here, or has finished the test."""
        self._control.ask(messages.Barrier())

    def post(self, flag: str, value: Any = None) -> None:
        """Raise `flag` for all ranks, for good. `wait` returns a copy of `value`."""
        self._control.ask(messages.Post(flag, pickle.dumps(value)))

    def wait(self, flag: str) -> Any:
        """Wait until some rank has posted `flag`, and return its value."""
        return pickle.loads(self._control.ask(messages.Wait(flag)))

    def wait_until(
        self, predicate: Callable[[], T], what: str, timeout: float = 20
    ) -> T:
        """Poll `predicate`, and return its first true value.

        After `timeout` seconds the test fails, with a message that names `what`.
        """
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        pause = 0.001
        while not (value := predicate()):
            if time.monotonic() > deadline:
                pytest.fail(f"waited {timeout:g} s in vain for: {what}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL)
        return value

    def kill(self, rank: int) -> None:
        """Send SIGKILL to `rank`, and return once it is dead.

        The test goes on. A rank that dies unasked fails the test.
        """
        self._control.ask(messages.Kill(self._checked(rank)))

    def restart(self, rank: int) -> None:
        """Start a new process for a killed rank, and return once it runs the test.

        The process runs the test from the top, with `restarts` one higher, and with
        neither RPC nor a process group started. Only a dynamic RPC group, made by
        `init_rpc(world_size=None)`, takes it back. A new process group needs a new
        store, such as `init_method=f"file://{tmp_path}/second"`, because the old store
        has the dead rank's address.

        Raises:
            ValueError: The rank is alive.
        """
        if not self._control.ask(messages.Restart(self._checked(rank))):
            raise ValueError(f"rank {rank} is alive: kill it before restarting it")

    def freeze(self, rank: int) -> contextlib.AbstractContextManager[Any]:
        """Stop `rank` with SIGSTOP, until `resume` or the end of the `with` block."""
        self._control.ask(messages.Freeze(self._checked(rank)))
        scope = contextlib.ExitStack()
        scope.callback(self.resume, rank)
        return scope

    def resume(self, rank: int) -> None:
        """Let a frozen rank run again."""
        self._control.ask(messages.Resume(self._checked(rank)))

    def wait_until_node_failure(self, rank: int) -> None:
        """Wait until calls to `rank` fail or, without RPC, until it is dead."""
        if self._checked(rank) == self.rank:
            raise ValueError(f"rank {rank} cannot wait for its own failure")
        if not self._runtime.is_initialized():
            self._control.ask(messages.AwaitDeath(rank))
            return
        self.wait_until(
            lambda: self._is_unreachable(rank),
            f"the failure of rank {rank}",
            timeout=float("inf"),
        )

    def _expect_departures(self) -> None:
        if not self._spec.clean_shutdown:
            self._control.ask(messages.ExpectDepartures())

    def _is_unreachable(self, rank: int) -> bool:
        try:
            self.rpc.rpc_sync(rank, _answer, timeout=1)
        except (RuntimeError, self.errors.worker_lost, self.errors.timeout) as error:
            return self._runtime.means_peer_is_gone(error)
        return False

    def _checked(self, rank: int) -> int:
        if rank not in range(self.world_size):
            raise ValueError(f"no rank {rank!r}: ranks are 0 to {self.world_size - 1}")
        return rank
