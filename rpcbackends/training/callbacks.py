"""Observers of a run, and the three that come with it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from rpcbackends.observe import Guard
from rpcbackends.training.folders import Location, Options, folder_at
from rpcbackends.training.metrics import WEIGHT
from rpcbackends.training.mirror import Mirror
from rpcbackends.training.results import Result
from rpcbackends.training.workloads import Progress, Workload, WorkloadKind


class Callback:
    """An observer of a run. Subclass it, and override the events of interest.

    Attributes:
        every_rank: By default a callback runs only on the chief. If this is True, the
            other ranks, which have no results, get the `begin` events and
            `on_trial_end(None)`.
    """

    every_rank = False

    def on_trial_begin(self, progress: Progress) -> None:
        """The trial is built and, if `progress.step` says so, restored."""

    def on_step_begin(self, workload: Workload) -> None:
        """A step of training is about to start."""

    def on_step_end(self, result: Result) -> None:
        """A step has ended, and its metrics have been checked."""

    def on_validation_begin(self, workload: Workload) -> None:
        """A validation is about to start."""

    def on_validation_end(self, result: Result) -> None:
        """A validation has ended, and its metrics have been checked."""

    def on_checkpoint_begin(self, workload: Workload) -> None:
        """A checkpoint is about to be saved."""

    def on_checkpoint_end(self, result: Result) -> None:
        """A checkpoint has been committed. It is `result.checkpoint`."""

    def on_trial_end(self, result: Result | None) -> None:
        """The run is over, in whatever way. `result` is its last."""


_EVENTS = {
    WorkloadKind.TRAIN: "step",
    WorkloadKind.VALIDATE: "validation",
    WorkloadKind.CHECKPOINT: "checkpoint",
}


class Observers:
    """The callbacks of a run. Those asked for raise; a default one is switched off."""

    def __init__(self, asked: Iterable[Callback], default: Iterable[Callback]) -> None:
        self._guarded = [
            (callback, Guard(f"training.{type(callback).__name__}", strict=strict))
            for callbacks, strict in ((default, False), (asked, True))
            for callback in callbacks
        ]
        self._have_begun = False

    def trial_begins(self, progress: Progress) -> None:
        self._have_begun = True
        self._notify("on_trial_begin", progress)

    def begins(self, workload: Workload) -> None:
        if event := _EVENTS.get(workload.kind):
            self._notify(f"on_{event}_begin", workload)

    def ends(self, workload: Workload, result: Result) -> None:
        if event := _EVENTS.get(workload.kind):
            self._notify(f"on_{event}_end", result)

    def trial_ends(self, result: Result | None) -> None:
        if not self._have_begun:
            return
        with contextlib.ExitStack() as each:  # all may clean up, though one raises
            for callback, guard in reversed(self._guarded):
                each.callback(guard(cleanup=True)(callback.on_trial_end), result)

    def _notify(self, event: str, argument: Any) -> None:
        for callback, guard in self._guarded:
            guard.call(getattr(callback, event), argument)


class _Bar(tqdm):
    monitor_interval = 0  # or tqdm leaves a thread running after the run


class ProgressBar(Callback):
    """Shows the batches done and the latest metrics, by default only on a terminal.

    Args:
        total_batches: The length of the bar, if it is known.
        **tqdm_options: Passed on to tqdm.
    """

    def __init__(self, total_batches: int | None = None, **tqdm_options: Any) -> None:
        self._options = {"total": total_batches, "unit": "batch", "disable": None}
        self._options.update({"miniters": 1, **tqdm_options})
        self._bar: Any = None
        self._shown: dict[str, float] = {}

    def on_trial_begin(self, progress: Progress) -> None:
        self._bar = _Bar(initial=progress.batches_done, **self._options)  # type: ignore[call-overload]

    def on_step_end(self, result: Result) -> None:
        self._show(_scalars(result.metrics))
        assert result.workload is not None
        done = result.workload.batches_done + result.workload.batches
        self._bar.update(done - self._bar.n)  # a step may be repeated

    def on_validation_end(self, result: Result) -> None:
        self._show(_scalars(result.metrics, "val_"))

    def on_trial_end(self, result: Result | None) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, scalars: Iterable[tuple[str, float]]) -> None:
        self._shown.update((n, v) for n, v in scalars if not n.endswith(WEIGHT))
        self._bar.set_postfix(self._shown, refresh=False)


class JsonLinesLog(Callback):
    """Appends each result to a file, as a line of JSON.

    A resumed run logs the steps that it repeats a second time. A log at a URL is
    written to a temporary folder, and uploaded whole: before each checkpoint, at the
    end, and otherwise at most every 30 seconds. An upload that fails is a warning,
    unless it is the last.

    Args:
        path: The file's path, or its fsspec URL as a string.
        storage_options: Options for the URL's file system.
    """

    def __init__(self, path: Location, *, storage_options: Options = None) -> None:
        file = folder_at(path, storage_options)
        self._folder, self._name = file.parent, file.name
        self._mirror: Mirror | None = None
        self._last: Result | None = None

    def on_trial_begin(self, progress: Progress) -> None:
        self._mirror = None
        mirror = Mirror(self._folder)
        mirror.pull(self._name)
        with open(mirror.path / self._name, "a+b") as file:
            # A crash can leave half a line, which must not swallow the next.
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")
        self._mirror = mirror

    def on_step_end(self, result: Result) -> None:
        self._append(result).push_if_due()

    on_validation_end = on_checkpoint_end = on_step_end

    def on_checkpoint_begin(self, workload: Workload) -> None:
        self._append(None).push()  # no resumed run repeats what is logged by now

    def on_trial_end(self, result: Result | None) -> None:
        if self._mirror is not None:
            self._append(result).close()

    def _append(self, result: Result | None) -> Mirror:
        assert self._mirror is not None, "on_trial_begin comes first"
        if result is not None and result is not self._last:
            self._last = result
            with open(self._mirror.path / self._name, "ab") as file:
                file.write(result.to_json().encode() + b"\n")
        return self._mirror


class TensorBoard(Callback):
    """Writes scalar metrics for TensorBoard. It needs the `tensorboard` extra.

    Training metrics are written for each batch, and validation metrics get the prefix
    `val_`. Events at a URL are uploaded as a `JsonLinesLog` is.

    Args:
        folder: The folder for the events, or its fsspec URL as a string.
        storage_options: Options for the URL's file system.
    """

    def __init__(self, folder: Location, *, storage_options: Options = None) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError(
                "This callback needs the tensorboard extra: pip install tensorboard"
            ) from error
        self._open = SummaryWriter
        self._folder = folder_at(folder, storage_options)
        self._writer: Any = None

    def on_trial_begin(self, progress: Progress) -> None:
        self._mirror = Mirror(self._folder)
        # Hides what an earlier run wrote after the checkpoint that this one is from.
        first = progress.batches_done + 1
        self._writer = self._open(os.fspath(self._mirror.path), purge_step=first)

    def on_step_end(self, result: Result) -> None:
        assert result.workload is not None
        first = result.workload.batches_done + 1
        for batch, metrics in enumerate(result.batch_metrics, first):
            self._write(_scalars(metrics), batch)
        self._flush()

    def on_validation_end(self, result: Result) -> None:
        assert result.workload is not None
        self._write(_scalars(result.metrics, "val_"), result.workload.batches_done)
        self._flush()

    def on_checkpoint_begin(self, workload: Workload) -> None:
        self._mirror.push()  # no resumed run repeats what is logged by now

    def on_trial_end(self, result: Result | None) -> None:
        if self._writer is not None:
            self._writer.close()
            self._mirror.close()

    def _flush(self) -> None:
        self._writer.flush()
        self._mirror.push_if_due()

    def _write(self, scalars: Iterable[tuple[str, float]], batch: int) -> None:
        for name, value in scalars:
            self._writer.add_scalar(name, value, batch)


def _scalars(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, int | float):
            yield name if name.startswith(prefix) else prefix + name, value
