"""Every change that the package makes to Python and torch, and how it is undone.

Some features need a hook that Python or torch does not offer, and so must replace a
function that the whole process shares. The program did not ask for that, so:

- A patch lasts only while some owner needs it. An owner, such as a running agent or a
  training run, collects its patches in a `Patches`, and undoes them when it ends.
- A replacement wraps whatever it finds, and the undo puts that back only if the
  replacement is still in place. Otherwise somebody has patched on top, and is left
  alone.
- An undone replacement just calls the original. So it is harmless under a later patch,
  and in a name that was imported from the patched module.

This module knows what to replace and how to put it back. What a replacement does is
passed in by the feature that needs it, as `rpc/lifecycle.py` does for an agent. Only
the fork hooks stay, since Python cannot remove them. docs/process.md lists the effects
for users. torch is imported only by the patches that change it.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any, Concatenate, NamedTuple, ParamSpec

P = ParamSpec("P")
Hook = Callable[[], object]
# Called in place of a function, with that function and then its arguments.
Wrapper = Callable[..., Any]
SignalHandler = Callable[[int, FrameType | None], object]
# Called in place of a signal's handler, with that handler and then its arguments.
HandlerWrapper = Callable[[SignalHandler, int, FrameType | None], None]

_DEFAULT_SWITCH_INTERVAL = 0.005
_SIGACTION_BYTES = 512  # more than the struct takes on any system


class Patches:
    """The patches that one owner needs, from `add` until `undo`.

    Any thread may use it. Owners share a patch that has equal arguments, and the last
    of them undoes it. A forked child starts with every patch undone.
    """

    def __init__(self) -> None:
        self._is_undone = False

    def add(
        self,
        patch: Callable[Concatenate[ExitStack, P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Make one of the patches below, unless it is in force or `undo` has run.

        A patch pushes each step's undo before it takes the step, so that `undo` also
        takes back a patch that failed halfway.
        """
        key = patch, args, *kwargs.items()
        with _lock:
            if self._is_undone:
                return
            if key in _in_force:
                _in_force[key].owners.add(self)
            else:
                _in_force[key] = _InForce({self}, ExitStack())
                patch(_in_force[key].undo, *args, **kwargs)

    def undo(self) -> None:
        """Undo the patches that no other owner needs, the latest first."""
        with _lock, ExitStack() as unneeded:
            self._is_undone = True
            for key, (owners, undo) in list(_in_force.items()):
                owners.discard(self)
                # A signal handler that shuts down may have taken it meanwhile.
                if not owners and _in_force.pop(key, None) is not None:
                    unneeded.push(undo)


class _InForce(NamedTuple):
    owners: set[Patches]
    undo: ExitStack


_lock = threading.RLock()  # reentrant, as a signal handler may shut down
_in_force: dict[Hashable, _InForce] = {}


def _wrap(undo: ExitStack, owner: Any, name: str, wrapper: Wrapper) -> None:
    """Wrap a function of a module, or a method or static method of a class."""
    store = functools.partial(setattr, owner, name)
    _wrap_entry(undo, vars(owner), name, store, getattr(owner, name), wrapper)


def _wrap_entry(
    undo: ExitStack,
    table: Mapping[Any, Any],
    key: Hashable,
    store: Callable[[Any], None],
    original: Callable[..., Any],
    wrapper: Wrapper,
) -> None:
    """Wrap `original`, which is found at `table[key]` and replaced through `store`."""
    found, is_undone = table[key], False

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if is_undone:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    replacement = staticmethod(wrapped) if isinstance(found, staticmethod) else wrapped

    @undo.callback
    def put_back() -> None:
        nonlocal is_undone
        is_undone = True
        if table.get(key) is replacement:
            store(found)

    store(replacement)


# The interpreter and the environment


def shorten_switch_interval(undo: ExitStack, seconds: float) -> None:
    """Set how long a thread may keep the GIL, unless the program has set that.

    A message needs the GIL several times, and beside a thread that computes it waits
    a whole interval for each.
    """
    if not math.isclose(sys.getswitchinterval(), _DEFAULT_SWITCH_INTERVAL):
        return

    @undo.callback
    def put_back() -> None:
        if abs(sys.getswitchinterval() - seconds) < 1.5e-6:  # it keeps microseconds
            sys.setswitchinterval(_DEFAULT_SWITCH_INTERVAL)

    sys.setswitchinterval(seconds)


def disable_grpc_fork_support(undo: ExitStack) -> None:
    """gRPC's fork handlers can crash a child that would never have touched gRPC.

    gRPC reads the variable when the first server or channel is made.
    """
    name = "GRPC_ENABLE_FORK_SUPPORT"
    if name not in os.environ:
        undo.callback(lambda: os.environ.get(name) == "0" and os.environ.pop(name))
        os.environ[name] = "0"


def hide_piped_script(undo: ExitStack) -> None:
    """Make a program that was piped to Python look as if it were typed at a prompt.

    A spawned worker would otherwise try to import the file "<stdin>".
    """
    main = vars(sys.modules["__main__"])
    if main.get("__file__") == "<stdin>":
        undo.callback(main.setdefault, "__file__", "<stdin>")
        del main["__file__"]


# torch


def wrap_checkpoints(
    undo: ExitStack,
    non_reentrant: Wrapper,
    reentrant: Wrapper,
    compiled_draw: Wrapper,
    compiled_redraw: Wrapper,
) -> None:
    """Wrap the places where activation checkpoints save and rewind the generator."""
    from torch.utils.checkpoint import CheckpointFunction

    from rpcbackends import _torch

    for module, name in _torch.checkpoint_generators():
        _wrap(undo, module, name, non_reentrant)
    # Not `apply`, which is what finds the `forward` and `backward` of a subclass.
    _wrap(undo, CheckpointFunction, "forward", reentrant)
    wrappers = compiled_draw, compiled_redraw
    for kernel, wrapper in zip(_torch.rng_state_kernels(), wrappers, strict=True):
        table, key, store = kernel
        _wrap_entry(undo, table, key, store, table[key], wrapper)


def wrap_collect_all(undo: ExitStack, wrapper: Wrapper) -> None:
    """Wrap the C++ function behind `torch.futures.collect_all` and `wait_all`."""
    from rpcbackends import _torch

    _wrap(undo, *_torch.COLLECT_ALL, wrapper)


def wrap_backward(undo: ExitStack, wrapper: Wrapper) -> None:
    """Wrap the function through which `torch.autograd.backward` reaches the engine."""
    from rpcbackends import _torch

    _wrap(undo, *_torch.ENGINE_ENTRY, wrapper)


def wrap_ddp_forward(undo: ExitStack, wrapper: Wrapper) -> None:
    from torch.nn.parallel import DistributedDataParallel

    _wrap(undo, DistributedDataParallel, "forward", wrapper)


def wrap_set_num_threads(undo: ExitStack, wrapper: Wrapper) -> None:
    import torch

    _wrap(undo, torch, "set_num_threads", wrapper)


def hook_optimizers(undo: ExitStack, before: Wrapper, after: Wrapper) -> None:
    """Surround the `step` of every optimizer."""
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    undo.callback(register_optimizer_step_pre_hook(before).remove)
    undo.callback(register_optimizer_step_post_hook(after).remove)


def wrap_data_check(undo: ExitStack, wrapper: Wrapper) -> None:
    """Wrap the check before `tensor.data = new`, where either dispatches to Python."""
    from rpcbackends import _torch

    undo.callback(_torch.override_data_check(wrapper))


# Signals


@contextlib.contextmanager
def handling_signal(number: int, handler: SignalHandler) -> Iterator[None]:
    """Set a handler for a block on the main thread. Forked children inherit it."""
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        if signal.getsignal(number) is handler:  # or the program has set another
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def wrap_signal_handlers(undo: ExitStack, wrapper: HandlerWrapper) -> None:
    """Call every Python handler through `wrapper`, including those set later.

    `signal.signal` and `signal.getsignal` go on giving the program's own handlers.
    Only the main thread may set a handler. So when another thread makes or undoes this
    patch, the change waits for the main thread's next step of Python code.
    """
    undo.callback(_handlers.request, None)
    _handlers.request(wrapper)


def wrap_signal_setters(undo: ExitStack, wrapper: Wrapper) -> None:
    """Wrap the functions of `signal` that only the main thread may call."""
    for name in "signal", "set_wakeup_fd":
        _wrap(undo, signal, name, wrapper)


def is_handler_wrapped(number: int) -> bool:
    return _handlers.is_patched and callable(signal.getsignal(number))


class _WrappedHandler(functools.partial[None]):
    """A `HandlerWrapper`, bound to one of the program's handlers."""


def _unwrapped(handler: Any) -> Any:
    return handler.args[0] if type(handler) is _WrappedHandler else handler


class _SignalHandlers:
    """Brings the process's handlers in line with the latest request of any thread."""

    def __init__(self) -> None:
        self.is_patched = False
        self._wrapper: HandlerWrapper | None = None
        self._undo = ExitStack()
        self._is_update_queued = False
        # A queued update holds only an address, and may run as Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def request(self, wrapper: HandlerWrapper | None) -> None:
        self._wrapper = wrapper
        if threading.get_ident() == threading.main_thread().ident:
            self._update()
        elif not self._is_update_queued:
            # Python has the main thread call a C function of one pointer, which must
            # return 0, or -1 with an exception. A ctypes callback would swallow the
            # exception of a Ctrl-C. `PyObject_IsTrue` fits, and calls `__bool__`.
            self._is_update_queued, api = True, ctypes.pythonapi
            if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(self)):
                self._is_update_queued = False

    def __bool__(self) -> bool:
        self._is_update_queued = False
        self._update()
        return False

    def _update(self) -> None:
        try:
            self._apply_request()
        except BaseException:  # from a handler that is not wrapped, such as Ctrl-C's
            self._apply_request()
            raise

    def _apply_request(self) -> None:
        self.is_patched = False
        self._undo.close()
        if self._wrapper is not None:
            _wrap(self._undo, _signal, "signal", self._set_handler)
            _wrap(self._undo, _signal, "getsignal", self._get_handler)
            self.is_patched = True
        sigaction = ctypes.CDLL(None).sigaction
        for number in _signal.valid_signals():
            found = _signal.getsignal(number)
            if callable(found) if self.is_patched else type(found) is _WrappedHandler:
                # Setting a handler resets its flags, and any that C code put in front.
                action = ctypes.create_string_buffer(_SIGACTION_BYTES)
                sigaction(number, None, action)
                try:
                    _signal.signal(number, _unwrapped(found))
                finally:
                    sigaction(number, action, None)

    def _set_handler(self, original: Wrapper, number: int, handler: Any, /) -> Any:
        if (wrapper := self._wrapper) is not None and callable(handler):
            handler = _WrappedHandler(wrapper, _unwrapped(handler))
        return _unwrapped(original(number, handler))

    def _get_handler(self, original: Wrapper, number: int, /) -> Any:
        return _unwrapped(original(number))


_handlers = _SignalHandlers()


# Forks. Python cannot unregister a hook, so the package registers just one set.

_before_fork: list[Hook] = []
_after_fork_in_parent: list[Hook] = []
_after_fork_in_child: list[Hook] = []


def on_fork(
    *,
    before: Hook | None = None,
    in_parent: Hook | None = None,
    in_child: Hook | None = None,
) -> None:
    """Like `os.register_at_fork`: `before` hooks run last first, others in order."""
    if before is not None:
        _before_fork.insert(0, before)
    if in_parent is not None:
        _after_fork_in_parent.append(in_parent)
    if in_child is not None:
        _after_fork_in_child.append(in_child)


def run_all(hooks: list[Hook]) -> None:
    """Run every hook in order, even after one has raised, and then raise that."""
    with ExitStack() as stack:
        for hook in reversed(hooks):
            stack.callback(hook)


def _undo_parents_patches() -> None:
    for owner in {owner for patch in _in_force.values() for owner in patch.owners}:
        owner.undo()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # another of the parent's threads may have held it
    run_all([*_after_fork_in_child, _undo_parents_patches])


os.register_at_fork(
    before=functools.partial(run_all, _before_fork),
    after_in_parent=functools.partial(run_all, _after_fork_in_parent),
    after_in_child=_after_fork,
)
