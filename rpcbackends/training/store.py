"""A job's checkpoints: which to resume from, how one is added, and which are kept."""

from __future__ import annotations

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from rpcbackends._arguments import check_count
from rpcbackends.training import commits, encoding
from rpcbackends.training.checkpoints import (
    FOLDER_NAME,
    FORMAT,
    Checkpoint,
    Damaged,
    WrittenShard,
    count_non_finite,
    manifest_of,
    patiently,
    writing,
)
from rpcbackends.training.claims import Claim
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.folders import (
    HIDDEN,
    Folder,
    LocalFolder,
    Location,
    Options,
    folder_at,
    hidden_name,
)
from rpcbackends.training.workloads import Progress

logger = logging.getLogger(__name__)

_GIVEN_NAME = re.compile(r"0\d{5}-step-\d+")
_SHARD_NAME = re.compile(r"rank-\d+\.safetensors")


class CheckpointStore:
    """The folder or URL of one job's checkpoints, and which of them to keep.

    Each checkpoint is a folder such as `000007-step-12`, which counts only once all its
    files are stored. A failed write, as on a full disk, raises `CheckpointError` and
    leaves earlier checkpoints as they were. An old checkpoint that cannot be deleted is
    named in a warning. Once NaN or infinity enters the state, the last checkpoint from
    before is kept too.

    A checkpoint with a missing or altered file is damaged. It is named in a warning,
    passed over, and never deleted. Any other error while reading is tried three times
    and then raised, and passes nothing over.

    A folder serves one job at a time, and a second job gets `CheckpointError`. The job
    renews the file `.claim` every 5 seconds. A killed job's claim is void at once on
    its own host, and after 30 seconds elsewhere, which a restart waits out. A job that
    was stalled for longer, and lost its folder, stops before it commits anything.

    At a URL, each rank uploads its own shard, and the manifest comes last and commits
    the checkpoint. Until then the checkpoint's folder has a `.partial` mark. Such a
    folder is never resumed from, and is removed after the next checkpoint, with its
    unfinished uploads. S3 needs the `s3` extra, a bucket that exists, and credentials
    that reach the job's prefix. It is tested against SeaweedFS alone.

    Args:
        path: A folder, or an fsspec URL as a string. Every rank must see it at the same
            path, which is checked before the first batch. `~` is expanded. If the job's
            checkpoints lie only in a folder that is literally named `~/job` or
            `s3:/bucket/job`, below the working directory, the job stays there, with a
            warning, until you move them. One checkpoint's own folder is refused: to go
            back to it, copy it into a new folder and give that.
        keep_last: How many of the latest checkpoints to keep.
        keep_best: How many of those with the best objective to keep as well. A
            checkpoint competes if its step was validated before it was taken.
        storage_options: Options for the URL's file system, such as
            `{"endpoint_url": "http://storage:8333"}`. The chief's are sent to the other
            ranks, and are never written down. Credentials can also come from each
            rank's environment.

    Attributes:
        path: The folder as a `Path`, or the URL as a string.
    """

    def __init__(
        self,
        path: Location,
        keep_last: int = 2,
        keep_best: int = 1,
        *,
        storage_options: Options = None,
    ) -> None:
        check_count("keep_last", keep_last, 1)
        check_count("keep_best", keep_best, 0)
        self._root = _as_released(path, folder_at(path, storage_options))
        self.path = self._root.location
        self._commits = commits.commits_in(self._root)
        self._keep_last = keep_last
        self._keep_best = keep_best
        self._claim: Claim | None = None
        self._undeletable: set[str] = set()
        self._non_finite: dict[str, int] = {}  # by id, for checkpoints of format 1
        self._verdicts: dict[str, tuple[Any, Checkpoint | None]] = {}

    def checkpoints(self) -> list[Checkpoint]:
        """Return the good checkpoints, oldest first, and warn of damaged ones."""
        return [found for name in self._committed() if (found := self._verify(name))]

    def latest(self) -> Checkpoint | None:
        """Return the last good checkpoint, or None if the job has saved none.

        Raises:
            CheckpointError: There are checkpoints, and all are damaged.
        """
        names = self._committed()
        for name in reversed(names):
            if checkpoint := self._verify(name):
                return checkpoint
        if names:
            raise CheckpointError(
                f"Every checkpoint in {self.path} is damaged: {', '.join(names)}. "
                "Move them away to train from the start"
            )
        return None

    def best(self, *, maximize: bool) -> Checkpoint | None:
        """Return the good checkpoint with the best objective, or None if none has one.

        Args:
            maximize: Whether higher is better, as in the job's `Objective`.
        """
        return next(iter(_best_first(self.checkpoints(), maximize)), None)

    def _committed(self) -> list[str]:
        numbered = _numbered(self._root)
        if not numbered:
            self._check_meant_to_be_empty()
        return [name for _, name in numbered if not self._is_uncommitted(name)]

    def _is_uncommitted(self, name: str) -> bool:
        return self._commits.is_uncommitted(_entries(self._root / name))

    def _check_meant_to_be_empty(self) -> None:
        has_shards = any(map(_SHARD_NAME.fullmatch, _entries(self._root)))
        if has_shards or _GIVEN_NAME.fullmatch(self._root.name):
            raise CheckpointError(
                f"{self.path} is the folder of one checkpoint. Give the job's folder, "
                "which holds it. To go on from this very one, copy it into a new "
                "folder, under a name such as 000001-step-1, and give that folder"
            )

    def _verify(self, name: str) -> Checkpoint | None:
        """Hashing is slow, so a verdict stands while the files look untouched."""
        folder = self._root / name
        look = _look_at(folder)
        known = self._verdicts.get(name)
        if known is None or known[0] != look:
            options = folder.storage_options
            try:
                known = look, Checkpoint.open(folder.location, storage_options=options)
            except Damaged as damage:
                if name not in self._committed():  # its job has just removed it
                    return None
                logger.warning("%s. It is passed over, and left in place.", damage)
                known = look, None
            self._verdicts[name] = known
        return known[1]

    # The rest is for the chief of a run.

    @contextlib.contextmanager
    def _owned(self) -> Iterator[None]:
        """Keep other jobs out of the folder, and clear away what a crash left."""
        self._committed()  # refuses the wrong folder before anything is written to it
        with writing(self._root):
            self._root.create()
        self._claim = claim = Claim(self._root)
        try:
            self._undeletable.clear()
            self._remove_hidden()
            yield
        finally:
            claim.release()

    def _check_shared(self, touch: Callable[[Folder, str], dict[int, str]]) -> None:
        """`touch` has every rank write a file whose name has that start."""
        self._check_claim()
        try:
            names = touch(self._root, hidden_name())
            self._check_visible(self._root, set(names.values()))
        finally:
            self._remove_hidden()

    def _check_claim(self) -> None:
        assert self._claim is not None, "only the job that owns the folder changes it"
        self._claim.check()

    def _remove_hidden(self) -> None:
        hidden = [name for name in _entries(self._root) if name.startswith(HIDDEN)]
        self._remove(hidden, self._root.remove)

    def _remove(self, names: list[str], remove: Callable[[str], None]) -> None:
        """A failure loses nothing, so it is reported and does not end the run."""
        for name in names:
            try:
                if name not in self._undeletable:
                    remove(name)
                    self._verdicts.pop(name, None)
            except FileNotFoundError:
                pass
            except OSError as error:
                logger.warning("Could not remove %s: %s", self._root / name, error)
                if isinstance(error, PermissionError):
                    self._undeletable.add(name)

    def _add(
        self, progress: Progress, write: Callable[[Folder], dict[int, WrittenShard]]
    ) -> Checkpoint:
        """Commit the shards that `write` has the ranks put in a folder."""
        self._check_claim()
        number = max((number for number, _ in _numbered(self._root)), default=0) + 1
        name = f"{number:06d}-step-{progress.step}"
        target = self._root / name
        with writing(target):
            staged = self._commits.stage(name)
        try:
            shards = write(staged)
            checkpoint = Checkpoint(
                path=target.location,
                id=str(uuid.uuid4()),
                progress=progress,
                ranks=sorted(shards),
                files={n: f for s in shards.values() for n, f in s.files.items()},
                framework=f"torch-{torch.__version__}",
                format=FORMAT,
                storage_options=target.storage_options,
                non_finite=sum(shard.non_finite for shard in shards.values()),
            )
            self._check_visible(staged, set(checkpoint.files))
            self._check_claim()
            with writing(target):
                self._commits.commit(staged, name, manifest_of(checkpoint))
        except BaseException:
            with contextlib.suppress(OSError):  # then the next run removes it
                self._commits.abandon(staged)
            raise
        self._verdicts[name] = _look_at(target), checkpoint  # hashed as it was written
        return checkpoint

    def _check_visible(self, folder: Folder, names: set[str]) -> None:
        if missing := sorted(names - _entries(folder).keys()):
            raise CheckpointError(
                f"The chief cannot see {missing}: every rank must share {self.path}"
            )

    def _prune(self, directions: list[bool]) -> None:
        """A failure here loses nothing, so it does not end the run."""
        try:
            unwanted = self._unwanted(directions)
        except CheckpointError as error:
            logger.warning("Old checkpoints are kept for now. %s", error)
            return
        self._remove(unwanted, self._commits.remove)

    def _unwanted(self, directions: list[bool]) -> list[str]:
        committed = self._committed()
        good = {name: found for name in committed if (found := self._verify(name))}
        rankings = [_best_first([*good.values()], maximize) for maximize in directions]
        best = [found for ranking in rankings for found in ranking[: self._keep_best]]
        old = [name for name in [*good][: -self._keep_last] if good[name] not in best]
        if old and self._count_non_finite([*good.values()][-1]):
            # The fewest, not none: a mask may hold infinities all along.
            finite = min(reversed(good), key=lambda n: self._count_non_finite(good[n]))
            old = [name for name in old if name != finite]
        return old + [n for _, n in _numbered(self._root) if n not in committed]

    def _count_non_finite(self, checkpoint: Checkpoint) -> int:
        if checkpoint.non_finite is not None:
            return checkpoint.non_finite
        if checkpoint.id not in self._non_finite:
            shards = (encoding.encode(checkpoint.load(r), "") for r in checkpoint.ranks)
            counts = (count_non_finite(tensors) for _, tensors in shards)
            self._non_finite[checkpoint.id] = sum(counts)
        return self._non_finite[checkpoint.id]


def _best_first(checkpoints: list[Checkpoint], maximize: bool) -> list[Checkpoint]:
    """Rank those that have an objective. Equal ones keep their order."""
    scored = [(c.progress.objective, c) for c in checkpoints]
    ranked = [(score, c) for score, c in scored if score is not None]
    return [c for _, c in sorted(ranked, key=lambda pair: pair[0], reverse=maximize)]


def _as_released(path: Location, meant: Folder) -> Folder:
    """Release 7c07df6 took `~` and URLs for folders below the working directory."""
    typed = LocalFolder(Path(path).absolute())
    if typed.location == meant.location or not _numbered(typed) or _numbered(meant):
        return meant
    logger.warning(
        "%s has no checkpoints, so the job stays in %s, where an old release put them. "
        "To leave that folder, move them over.",
        meant,
        typed,
    )
    return typed


def _entries(folder: Folder) -> dict[str, Any]:
    return patiently(folder, folder.entries)


def _look_at(folder: Folder) -> dict[str, Any]:
    """Return something that changes when a file of a checkpoint does."""
    return {name: e for name, e in _entries(folder).items() if name != commits.MARK}


def _numbered(root: Folder) -> list[tuple[int, str]]:
    matches = map(FOLDER_NAME.fullmatch, _entries(root))
    return sorted((int(match[1]), match[0]) for match in matches if match)
