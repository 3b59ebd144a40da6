"""Calls, and what they ran on the callee, as events of torch's legacy profiler.

That profiler is per thread. The callee runs one of its own around the function and
returns the events with the result. The caller leaves a marker in its profile, which
becomes the call's event, and adds the callee's events from that moment on.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import importlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.autograd.profiler_util import EventList, FunctionEvent

from rpcbackends._protocol.frames import Kind
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import find_agent
from rpcbackends._runtime.extensions import CallHook, CallSite, Extension
from rpcbackends.compat.torchscript import builtin_name

KEY = "profiler"
LEGACY_MODULE = "torch.autograd.profiler_legacy"

_SETTINGS = ("use_cuda", "record_shapes", "with_flops", "profile_memory", "with_stack")
_PLAIN_FIELDS = (
    "id",
    "node_id",
    "thread",
    "fwd_thread",
    "input_shapes",
    "stack",
    "scope",
    "use_device",
    "cpu_memory_usage",
    "device_memory_usage",
    "is_async",
    "sequence_nr",
    "flops",
)


class RPCExecMode(enum.Enum):
    SYNC = "sync"
    ASYNC = "async"
    ASYNC_JIT = "async_jit"
    REMOTE = "remote"


def profiling_key(
    exec_type: RPCExecMode,
    func_name: str,
    current_worker_name: str,
    dst_worker_name: str,
) -> str:
    route = f"{current_worker_name} -> {dst_worker_name}"
    return f"rpc_{exec_type.value}#{func_name}({route})"


class _Recording:
    """One thread's profile, and the calls that were made during it."""

    def __init__(self, profile: Any) -> None:
        self.settings = {name: getattr(profile, name) for name in _SETTINGS}
        self.calls: dict[str, _OutgoingCall] = {}  # by marker
        self.local_events: list[Any] = []

    def events(self) -> list[Any]:
        """Return what is known by now: a call can end after the profile has."""
        events = []
        for event in self.local_events:
            call = self.calls.get(event.name)
            events += [event] if call is None else call.events_from(event)
        return sorted(events, key=lambda e: (e.time_range.start, -e.time_range.end))


class _ThisThread(threading.local):
    recording: _Recording | None = None


_thread = _ThisThread()


class _OutgoingCall(CallHook):
    def __init__(self, name: str, recording: _Recording) -> None:
        self._name = name
        self._settings = recording.settings
        self._remote_events: Any = ()
        self._ended: float | None = None
        marker = f"rpcbackends.call#{len(recording.calls)}"
        recording.calls[marker] = self
        with record_function(marker):
            self._started = time.perf_counter()

    def pack(self, tensors: list[torch.Tensor]) -> Any:
        return self._settings

    def unpack(self, note: Any, tensors: list[torch.Tensor]) -> None:
        self._remote_events = note

    def finish(self) -> None:
        self._ended = time.perf_counter()

    def events_from(self, marker: Any) -> list[Any]:
        if self._ended is None:
            return []
        start = marker.time_range.start
        own = copy.copy(marker)
        own.name = own.trace_name = self._name
        own.is_async = True
        own.time_range = copy.copy(marker.time_range)
        own.time_range.end = start + 1e6 * (self._ended - self._started)
        prefix = f"{self._name}#remote_op: "
        return [own, *(_rebuild(data, prefix, start) for data in self._remote_events)]


class _IncomingCall(CallHook):
    def __init__(self, settings: dict[str, bool]) -> None:
        self._settings = settings
        self._recording: _Recording | None = None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with recording(self._settings) as self._recording:
            yield

    def pack(self, tensors: list[torch.Tensor]) -> Any:
        events = self._recording.events() if self._recording else []
        return [_describe(event) for event in events]


class Profiler(Extension):
    key = KEY

    def __init__(self, agent: Agent) -> None:
        self._name = agent.me.name

    def start_call(self, site: CallSite) -> CallHook | None:
        if _thread.recording is None:
            return None
        return _OutgoingCall(_event_name(site, self._name), _thread.recording)

    def serve_call(self, site: CallSite, note: Any) -> CallHook:
        return _IncomingCall(note)


server_profiles: list[ServerProfile] = []  # those that are running, innermost last


class ServerProfile:
    """Profiles every call that this worker serves, whichever thread runs it."""

    def __init__(self, enabled: bool = True, **settings: bool) -> None:
        self.enabled = enabled
        self.settings = settings
        self.function_events: Any = None
        self.process_global_function_events: list[list[Any]] = []  # for each call

    def __enter__(self) -> ServerProfile:
        if self.enabled:
            server_profiles.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.enabled:
            return
        server_profiles.remove(self)
        # Copies, since another profile may build its own tree from the same events.
        calls = copy.deepcopy(self.process_global_function_events)
        self.function_events = EventList(
            [event for events in calls for event in events],
            use_device="cuda" if self.settings.get("use_cuda") else None,
            profile_memory=self.settings.get("profile_memory", False),
        )
        self.function_events._build_tree()

    def __getattr__(self, name: str) -> Any:
        """Offer `table`, `key_averages` and the other reports of the events."""
        if (events := vars(self).get("function_events")) is None:
            raise AttributeError(f"{name} is not there until the profile has ended")
        return getattr(events, name)


@contextlib.contextmanager
def recording(settings: dict[str, bool]) -> Iterator[_Recording]:
    """Profile this thread, for the caller and for the server profiles that are on."""
    legacy = importlib.import_module(LEGACY_MODULE)
    listeners = list(server_profiles)
    legacy.profile(**settings)._start_trace()
    own = _thread.recording
    assert own is not None, "follow_legacy_profiler makes every start record"
    try:
        yield own
    finally:
        legacy._parse_legacy_records(legacy._disable_profiler_legacy())  # fills `own`
        for listener in listeners:
            listener.process_global_function_events.append(own.events())


def follow_legacy_profiler() -> None:
    """Learn when a thread starts profiling, and add to what it finds at the end."""
    legacy: Any = importlib.import_module(LEGACY_MODULE)
    start, parse = legacy.profile._start_trace, legacy._parse_legacy_records

    @functools.wraps(start)
    def start_recording(profile: Any) -> None:
        start(profile)
        _thread.recording = _Recording(profile)

    @functools.wraps(parse)
    def parse_with_calls(records: Any) -> list[Any]:
        ended, _thread.recording = _thread.recording, None
        events = parse(records)
        if ended is None:
            return events
        if (agent := find_agent()) is not None:
            for event in events:
                event.node_id = agent.me.rank
        ended.local_events = events
        return ended.events()

    legacy.profile._start_trace = start_recording
    legacy._parse_legacy_records = parse_with_calls


def _event_name(site: CallSite, caller: str) -> str:
    if site.kind is Kind.FETCH:
        return f"to_here#({caller})->({site.peer.name})"
    if site.kind is Kind.REMOTE:
        mode = RPCExecMode.REMOTE
    else:
        mode = RPCExecMode.SYNC if site.blocking else RPCExecMode.ASYNC
    name: str | None
    if isinstance(site.target, torch.jit.ScriptFunction):
        name = site.target.qualified_name
    else:
        name = builtin_name(site.target) or getattr(site.target, "__qualname__", None)
    return profiling_key(mode, name or site.function, caller, site.peer.name)


def _describe(event: Any) -> tuple[Any, ...]:
    fields = {name: getattr(event, name) for name in _PLAIN_FIELDS}
    span = event.time_range
    return event.name, span.start, span.end, fields, [tuple(k) for k in event.kernels]


def _rebuild(data: Any, prefix: str, offset: float) -> Any:
    name, start, end, fields, kernels = data
    event: Any = FunctionEvent(
        name=prefix + name,
        trace_name=prefix + name,
        start_us=offset + start,
        end_us=offset + end,
        is_remote=True,
        is_legacy=True,
        **fields,
    )
    event.input_shapes = [list(shape) for shape in event.input_shapes or ()]
    event.stack = list(event.stack or ())
    for kernel in kernels:
        event.append_kernel(*kernel)
    return event
