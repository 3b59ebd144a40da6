"""One module that FSDP2, tensor parallelism or DDP spreads over several workers."""

import functools
import queue
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.modes import Modes
from rpcbackends._scheduling.waiting import take
from rpcbackends._torch import never_compiled
from rpcbackends.autograd.scope import Within
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.nn import batches, hosting, sharding
from rpcbackends.nn.arguments import Arguments
from rpcbackends.nn.collective_order import collective_order
from rpcbackends.nn.handle import Handle, refuse_tracing
from rpcbackends.nn.remote_module import RemoteModule, parse_remote_device
from rpcbackends.rpc.workers import find_peer

# After one member's error, how long the others get to show that they are not stuck.
_GRACE_SECONDS = 5.0


class RemoteStage(Handle):
    """A module that FSDP2, tensor parallelism or DDP spreads over several workers.

    It is called like one module, and its outputs, gradients, gradient norm and state
    dict are those of the whole module in one process. It has the methods of a
    `RemoteModule`, but cannot be moved, copied or sent, and may not change its
    arguments in place.

    With FSDP2 or DDP, each member gets a part of every input tensor along `batch_dim`,
    and the outputs are joined along it. So compute a loss outside the stage. Batch
    statistics are each member's own. Tensor-parallel members each get the same inputs,
    and their outputs must be DTensors, or equal on all. The two kinds combine on a mesh
    of two dimensions.

    Collectives must come in one order on all members, which leads to the rules below.
    They also hold for plain `RemoteModule` objects that hold DTensors, if you call each
    of those in the same order.

    - Only one worker may call a given set of members, which run its calls one at a time
      and in order.
    - Once an autograd context has called such a module, no other may call one until
      that context ends. Other threads wait, for at most `rpc_timeout`.
    - A forward cannot overlap the backward pass of its context, so a checkpoint goes
      inside the stage, not around it.
    - If one member fails and another has not answered 5 s later, or a call times out,
      the stage refuses further use, since a member may be stuck in a collective.

    Args:
        remote_devices: The members, each written as for a `RemoteModule`. They must
            already share a process group, which the caller need not be in.
        module_cls: A class or function that builds and shards the module. It runs on
            every member.
        args: The positional arguments of `module_cls`.
        kwargs: Its keyword arguments.
        batch_dim: The dimension of the batch in every input and output tensor.

    Raises:
        ValueError: A member of the mesh is missing, a parameter that is not sharded
            differs between members, or FSDP2 leaves a parameter out.
    """

    def __init__(
        self,
        remote_devices: Sequence[str],
        module_cls: Callable[..., torch.nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
        *,
        batch_dim: int = 0,
    ) -> None:
        super().__init__()
        if isinstance(remote_devices, str) or not remote_devices:
            raise TypeError(
                "remote_devices must be a list, such as ['w1/cpu', 'w2/cpu'], not "
                f"{remote_devices!r}"
            )
        if batch_dim < 0:
            raise ValueError(f"batch_dim must not be negative, but is {batch_dim}")
        self.batch_dim = batch_dim
        self._problem: str | None = None
        self._workers = _incarnations(remote_devices)

        def build() -> list[Any]:
            self._members = tuple(
                RemoteModule(where, module_cls, args, kwargs)
                for where in remote_devices
            )
            return self._call_members(sharding.describe_member, lambda _: ())

        layouts = [sharding.MemberLayout(*layout) for layout in self._in_order(build)]
        _check_layouts(layouts)
        self._parts = [layout.part for layout in layouts]
        self._first_rank = layouts[0].rank
        self._on_all_workers(sharding.mark_copies, self._first_rank)

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call every member with its share of the arguments, and join the results."""
        refuse_tracing()
        work = functools.partial(self._forward, Arguments(args, kwargs))
        return collective_order.run(self._workers, True, work)

    @never_compiled
    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        """Queue `forward`. Leave the arguments unchanged until its future ends."""
        refuse_tracing()
        work = functools.partial(self._forward, Arguments(args, kwargs))
        return collective_order.start(self._workers, True, work)

    def extra_repr(self) -> str:
        """Return the members' names, for the module's `repr`."""
        return f"on={[member.on for member in self._members]}"

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A RemoteStage cannot be copied or sent: only the worker that made it can "
            "keep its collectives in one order. Make another, and load its state dict"
        )

    def _forward(self, arguments: Arguments) -> Any:
        arguments.check_unchanged()
        inputs = arguments.args, arguments.kwargs
        shares, sizes = batches.split(inputs, self._parts, self.batch_dim)
        sent, captured = (
            [Arguments(*share) for share in shares],
            tuple(Modes.of_this_thread()),
        )

        def request(index: int) -> tuple[Any, ...]:
            share = sent[index].args, sent[index].kwargs, sent[index].parts
            return self._members[index].device, captured, share, True, True

        replies = self._call_members(hosting.forward, request)
        for share, (_, changes, _) in zip(sent, replies, strict=True):
            if changes:
                raise RuntimeError(
                    "The stage changed its arguments in place "
                    f"({share.describe(changes)}), and its members' changes cannot be "
                    "merged. Have it return the new values"
                )
        results = [result for result, _, _ in replies]
        return batches.join(results, self._parts, sizes, self.batch_dim)

    def _on_all_workers(
        self, function: Callable[..., Any], *arguments: Any
    ) -> list[Any]:
        return self._in_order(lambda: self._call_members(function, lambda _: arguments))

    def _fetch_state(self) -> dict[str, Any]:
        fetch = functools.partial(
            self._call_members, hosting.state_dict, lambda index: (True, index == 0)
        )
        return self._in_order(fetch)[0]

    def _load_state(self, state: dict[str, Any], assign: bool) -> Any:
        load = functools.partial(
            self._call_members,
            hosting.load_state_dict,
            lambda index: (state, assign, self._members[index].device),
        )
        found = self._in_order(load)[0]
        if assign:  # the parameters are new ones
            self._on_all_workers(sharding.mark_copies, self._first_rank)
        return found

    def _move(self, device: torch.device) -> NoReturn:
        raise ValueError("A RemoteStage stays on the devices of its mesh")

    def _in_order(self, work: Callable[[], Any]) -> Any:
        def unrecorded() -> Any:
            with Within(None):
                return work()

        return collective_order.run(self._workers, False, unrecorded)

    def _call_members(
        self, function: Callable[..., Any], arguments: Callable[[int], tuple[Any, ...]]
    ) -> list[Any]:
        """Call every member. If one may be stuck in a collective, end the stage."""
        if self._problem is not None:
            raise RuntimeError(
                "This RemoteStage cannot be used any more: some of its members may "
                f"still be waiting in a collective, after {self._problem}"
            )
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        futures, failure, finished = [], None, 0
        try:
            for index, member in enumerate(self._members):
                futures.append(member._start(function, *arguments(index)))
                futures[-1].add_done_callback(ended.put)
            while finished < len(futures):
                patience = None if failure is None else _GRACE_SECONDS
                try:
                    take(ended, patience).value()
                except queue.Empty:
                    break
                except RpcTimeoutError:
                    raise
                except Exception as error:
                    failure = error if failure is None else failure
                finished += 1
            if failure is not None:
                raise failure
        except BaseException as error:
            if futures and finished < len(self._members):
                self._problem = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise
        finally:
            del failure  # its traceback holds this frame
        return [future.value() for future in futures]


def _incarnations(remote_devices: Sequence[str]) -> frozenset[int]:
    agent = current_agent()
    workers = [parse_remote_device(where)[0] for where in remote_devices]
    found = frozenset(find_peer(agent, worker).member.incarnation for worker in workers)
    if len(found) < len(workers):
        raise ValueError(f"A worker can be in a stage only once, but got {workers}")
    return found


def _check_layouts(layouts: list[sharding.MemberLayout]) -> None:
    ranks = [layout.rank for layout in layouts]
    if absent := {rank for layout in layouts for rank in layout.ranks} - set(ranks):
        raise ValueError(
            f"The module is also spread over ranks {sorted(absent)} of its process "
            "group. List their workers in remote_devices too"
        )
    if len(layouts) > 1 and not all(len(layout.ranks) > 1 for layout in layouts):
        raise ValueError(
            "The module of a RemoteStage must be spread with fully_shard, "
            "parallelize_module or DistributedDataParallel, but is a plain one"
        )
    first = layouts[0].whole_parameters
    for layout in layouts[1:]:
        if differing := first.items() ^ layout.whole_parameters.items():
            raise ValueError(
                f"{min(differing)[0]} is not sharded, yet differs between the members. "
                "Set the same seed on each before building the module"
            )
