"""A module that lives on another worker."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch

from rpcbackends import rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.modes import Modes
from rpcbackends._torch import never_compiled
from rpcbackends.autograd.scope import Within
from rpcbackends.nn import hosting
from rpcbackends.nn.arguments import Arguments, Reply
from rpcbackends.nn.collective_order import collective_order
from rpcbackends.nn.handle import Handle, refuse_tracing
from rpcbackends.nn.hosting import builds
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT
from rpcbackends.rpc.workers import find_peer


class RemoteModule(Handle):
    """A handle to a module that is built on a worker, and whose code runs there.

    The constructor returns at once, and the first use waits for the build. The modules
    that one thread asks a worker for are built in that order, so a seed that is set
    before them, or in `module_cls`, works. Other calls do not wait for builds, so use a
    module before you seed its worker again.

    Gradients flow through a call that is made in an autograd context. Sending the
    handle in a call, or `copy.copy`, gives another handle to the same module, and
    `copy.deepcopy` makes an independent module on the same worker. After its worker
    restarts, the handle raises `WorkerLostError`.

    `state_dict` and `load_state_dict` keep ties, and take `assign=True`. They reach the
    module from a parent too, as do `train`, `apply` and casts. When a parent moves
    between devices, the module stays. A parent's `parameters`, `buffers`,
    `requires_grad_` and `zero_grad` raise, since they would leave the module out, and
    so does whatever looks for its submodules, such as transformers'
    `output_hidden_states`.

    Args:
        remote_device: Where to build it, such as `"worker1"`, `"worker1/cuda:0"` or
            `"rank:1/cpu"`. The device defaults to the CPU.
        module_cls: A class or function that returns the module. It may also be a
            module, which is then copied there.
        args: The positional arguments of `module_cls`.
        kwargs: Its keyword arguments.

    Attributes:
        on: The worker's name or rank.
        device: The module's device on that worker.
        module_rref: An RRef to the module.
    """

    on: str | int
    device: str
    module_rref: rpc.RRef[torch.nn.Module]
    _is_sharded: bool | None = None  # until the first forward asks

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = parse_remote_device(remote_device)
        if hosting.is_instance(module_cls, args, kwargs):
            self.training = module_cls.training  # type: ignore[attr-defined]
        after = builds.last_on(find_peer(current_agent(), self.on).member.name)
        recipe = module_cls, args or (), kwargs or {}, self.device, after
        # In a context, parameters among the arguments would not arrive as leaves.
        with Within(None):
            self.module_rref = rpc.remote(self.on, hosting.build, args=recipe)
            builds.add(self.module_rref)

    @classmethod
    def init_from_module_rref(
        cls, remote_device: str, module_rref: rpc.RRef[torch.nn.Module]
    ) -> Self:
        """Wrap a module that already exists on `remote_device`."""
        module = cls.__new__(cls)
        torch.nn.Module.__init__(module)
        module.on, module.device = parse_remote_device(remote_device)
        owner = module_rref.owner()
        if module.on not in (owner.name, owner.id):
            raise ValueError(f"The module is on {owner.name}, not on {remote_device}")
        module.module_rref = module_rref
        return module

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module on its worker, in this thread's grad and autocast modes.

        Inference mode is passed on too. Autocast's cache of cast weights is off on the
        worker, since all threads share it and it could outlast a step. On a device
        other than the CPU, inputs are moved there and results come back on the CPU.

        What the module changes in its arguments, such as a KV cache, changes for the
        caller too, with its gradients, unless the module raises. An argument that it
        returns comes back as the caller's own object. This covers tensors, arrays,
        lists, dicts, sets, deques, byte arrays, random generators and objects that
        pickle their attributes. Arguments travel whole with each call, so every remote
        block receives all of a cache.

        To see writes through `.data` or NumPy, the worker keeps a copy of each tensor
        argument during the call. In a tensor subclass, such a write is not seen.

        Raises:
            RuntimeError: The module changed any other kind of object, or a tensor's
                shape other than by `squeeze_` or `unsqueeze_`. A change that no local
                module could make, as to a leaf that requires grad, raises the local
                error.
        """
        refuse_tracing()
        arguments = Arguments(args, kwargs)
        if not self._needs_order():
            return self._forward(arguments)
        work = functools.partial(self._forward_in_order, arguments)
        return collective_order.run(frozenset({self._owner}), True, work)

    @never_compiled
    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        """Start `forward`, and return a future of its result.

        The first call of either method waits until the module has been built. If both
        the module and the caller change an argument meanwhile, the future raises
        `RuntimeError`.
        """
        refuse_tracing()
        arguments = Arguments(args, kwargs)
        future = current_agent().new_future()
        try:
            needs_order = self._needs_order()
        except Exception as error:  # of the build, or of its worker
            future.set_exception(error)
            return future
        if needs_order:
            work = functools.partial(self._forward_in_order, arguments)
            return collective_order.start(frozenset({self._owner}), True, work)
        reply = self._start(hosting.forward, *self._request(arguments))

        def finish(done: Any) -> None:
            try:
                result = self._finish(arguments, done.value())
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        reply.add_own_callback(finish)  # compat's `then` would change an error's type
        return future

    def get_module_rref(self) -> rpc.RRef[torch.nn.Module]:
        """Return an RRef to the module, as `init_from_module_rref` takes it."""
        return self.module_rref

    def extra_repr(self) -> str:
        """Return the worker and the device, for the module's `repr`."""
        return f"on={self.on!r}, device={self.device!r}"

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        """Copy the module on its worker. `copy.copy` gives another handle to it."""
        key = RemoteModule, self._owner
        ((rref, memo[key]),) = self._on_all_workers(hosting.deep_copy, memo.get(key))
        copied = memo[id(self)] = type(self).__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        copied.module_rref = rref
        return copied

    @property
    def _owner(self) -> int:
        return self.module_rref._handle.owner.incarnation

    def _needs_order(self) -> bool:
        if self._is_sharded is None:
            (self._is_sharded,) = self._on_all_workers(hosting.is_sharded)
        return self._is_sharded

    def _request(self, arguments: Arguments) -> tuple[Any, ...]:
        request = arguments.args, arguments.kwargs, arguments.parts
        return self.device, tuple(Modes.of_this_thread()), request

    def _forward(self, arguments: Arguments) -> Any:
        reply = self._ask(hosting.forward, *self._request(arguments))
        return self._finish(arguments, reply)

    def _forward_in_order(self, arguments: Arguments) -> Any:
        arguments.check_unchanged()
        return self._forward(arguments)

    def _finish(self, arguments: Arguments, reply: Reply) -> Any:
        return arguments.write_back(reply)

    def _on_all_workers(
        self, function: Callable[..., Any], *arguments: Any
    ) -> list[Any]:
        with Within(None):
            return [self._ask(function, *arguments)]

    def _fetch_state(self) -> dict[str, Any]:
        return self._on_all_workers(hosting.state_dict)[0]

    def _load_state(self, state: dict[str, Any], assign: bool) -> Any:
        return self._on_all_workers(
            hosting.load_state_dict, state, assign, self.device
        )[0]

    def _move(self, device: torch.device) -> None:
        self._on_all_workers(hosting.move, str(device))
        self.device = str(device)

    # These call the RRef's owner, as a later worker of the same name lacks the module.

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        rref = self.module_rref
        return rref._call_and_wait(function, (rref, *arguments), UNSET_RPC_TIMEOUT)

    def _start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        rref = self.module_rref
        return rref._call(function, (rref, *arguments), UNSET_RPC_TIMEOUT)


def parse_remote_device(text: str) -> tuple[str | int, str]:
    problem = (
        f"Could not parse remote_device {text!r}: expected <worker>/<device>, "
        "such as 'trainer0/cuda:0', 'rank:1/cpu' or 'ps'"
    )
    if not isinstance(text, str):
        raise TypeError(problem)
    worker, slash, device = text.partition("/")
    rank = worker.removeprefix("rank:")
    if not worker or "/" in device or (rank != worker and not rank.isdecimal()):
        raise ValueError(problem)
    where = str(torch.device(device if slash else "cpu"))
    return worker if rank == worker else int(rank), where
