"""Checkpoints on disk: a folder each, with one shard per rank and a manifest.

A checkpoint is written under a hidden name and renamed once all of it is durable.
It is given such a name again before it is removed. So whenever a process dies,
every folder with a proper name is whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from rpcbackends.training import encoding
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.workloads import Progress, check_count

logger = logging.getLogger(__name__)

VERSION = 1
FORMAT = "safetensors+json"
MANIFEST = "manifest.json"
_HIDDEN = ".partial-"
_PROPER_NAME = re.compile(r"(\d+)-step-\d+")

Files = dict[str, dict[str, Any]]  # name -> its "size" and "sha256"


class _Damaged(CheckpointError):
    """Unlike a checkpoint of a later release, a damaged one is passed over."""


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint, as its manifest describes it."""

    path: Path
    id: str
    progress: Progress
    ranks: list[int]
    files: Files
    framework: str
    format: str

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Read a checkpoint's manifest and verify every file, or raise."""
        path = Path(path)
        with _reading(path):
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest.pop("sha256") != _manifest_hash(manifest):
                raise ValueError(f"{MANIFEST} does not match its hash")
            if (version := manifest.pop("version")) > VERSION:
                raise CheckpointError(
                    f"The checkpoint {path} has format version {version}, and this "
                    f"release reads up to {VERSION}. Upgrade rpcbackends"
                )
            progress = Progress(**manifest.pop("progress"))
            checkpoint = cls(path=path, progress=progress, **manifest)
            for name in checkpoint.files:
                with open(path / name, "rb") as file:
                    checkpoint._check(name, hashlib.file_digest(file, "sha256"))
        return checkpoint

    def load(self, rank: int) -> dict[str, Any]:
        """Return a rank's shard: "trial" holds what it named, "random" the rest."""
        if rank not in self.ranks:
            raise CheckpointError(f"The checkpoint {self.path} has no rank {rank}")
        with _reading(self.path):
            tree, tensors = map(self._read, _shard_names(rank))
            return encoding.decode(json.loads(tree), safetensors.torch.load(tensors))

    def _read(self, name: str) -> bytes:
        data = (self.path / name).read_bytes()
        self._check(name, hashlib.sha256(data))
        return data

    def _check(self, name: str, digest: Any) -> None:
        if digest.hexdigest() != self.files[name]["sha256"]:
            raise ValueError(f"{name} does not match its hash")


class CheckpointStore:
    """The folder of one job's checkpoints. Every rank must see it, at the same path.

    The latest `keep_last` are kept, and the `keep_best` with the best objective.
    """

    def __init__(
        self, path: str | os.PathLike[str], keep_last: int = 2, keep_best: int = 1
    ) -> None:
        check_count("keep_last", keep_last, 1)
        check_count("keep_best", keep_best, 0)
        self.path = Path(path).absolute()
        self._keep_last = keep_last
        self._keep_best = keep_best
        self._verdicts: dict[Path, tuple[Any, Checkpoint | None]] = {}

    def checkpoints(self) -> list[Checkpoint]:
        """Return the good ones, oldest first. A damaged one is named in a warning."""
        return [found for f in self._folders().values() if (found := self._verify(f))]

    def latest(self) -> Checkpoint | None:
        """Return the last good one, or None if there is none, good or damaged."""
        folders = list(self._folders().values())
        for folder in reversed(folders):
            if checkpoint := self._verify(folder):
                return checkpoint
        if folders:
            raise CheckpointError(
                f"Every checkpoint in {self.path} is damaged: "
                f"{', '.join(folder.name for folder in folders)}. "
                "Move them away to train from the start"
            )
        return None

    def _folders(self) -> dict[int, Path]:
        entries = self.path.iterdir() if self.path.is_dir() else ()
        named = ((_PROPER_NAME.fullmatch(entry.name), entry) for entry in entries)
        return dict(sorted((int(match[1]), entry) for match, entry in named if match))

    def _verify(self, folder: Path) -> Checkpoint | None:
        """Hashing is slow, so a verdict stands while the files look untouched."""
        look = [(f.name, s.st_size, s.st_ctime_ns) for f, s in _stat_files(folder)]
        known = self._verdicts.get(folder)
        if known is None or known[0] != look:
            try:
                known = look, Checkpoint.open(folder)
            except _Damaged as damage:
                logger.warning("%s. It is passed over, and left in place.", damage)
                known = look, None
            self._verdicts[folder] = known
        return known[1]

    # The rest is for the chief of a run.

    def _prepare(self) -> None:
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        for leftover in self.path.glob(f"{_HIDDEN}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        """Give the folder that ranks write to, and remove it unless it is committed."""
        folder = self.path / f"{_HIDDEN}{uuid.uuid4()}"
        with _writing(folder):
            folder.mkdir()
        try:
            yield folder
        finally:
            # What cannot be removed now is at the next start.
            with contextlib.suppress(OSError):
                self._remove(folder)

    def _remove(self, folder: Path) -> None:
        """The new name also stops any rank that is still writing there."""
        shutil.rmtree(folder.rename(self.path / f"{_HIDDEN}{uuid.uuid4()}"))

    def _commit(
        self, staged: Path, progress: Progress, shards: dict[int, Files]
    ) -> Checkpoint:
        files = {
            name: facts for shard in shards.values() for name, facts in shard.items()
        }
        if missing := sorted(files.keys() - set(os.listdir(staged))):
            raise CheckpointError(
                f"The chief cannot see {missing}: every rank must share {self.path}"
            )
        number = max(self._folders(), default=0) + 1
        checkpoint = Checkpoint(
            path=self.path / f"{number:06d}-step-{progress.step}",
            id=staged.name.removeprefix(_HIDDEN),
            progress=progress,
            ranks=sorted(shards),
            files=files,
            framework=f"torch-{torch.__version__}",
            format=FORMAT,
        )
        manifest = {"version": VERSION, **dataclasses.asdict(checkpoint)}
        del manifest["path"]
        manifest["sha256"] = _manifest_hash(manifest)
        _write(staged / MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")
        with _writing(checkpoint.path):
            _sync_folder(staged)
            staged.rename(checkpoint.path)
            _sync_folder(self.path)
        return checkpoint

    def _prune(self, maximize: bool) -> None:
        good = self.checkpoints()
        sign = -1 if maximize else 1
        scores = {c.path: c.progress.objective for c in good}
        ranked = sorted((sign * s, path) for path, s in scores.items() if s is not None)
        best = {path for _, path in ranked[: self._keep_best]}
        for checkpoint in good[: -self._keep_last]:
            if checkpoint.path in best:
                continue
            try:
                self._remove(checkpoint.path)
            except OSError as error:
                logger.warning("Could not remove %s: %s", checkpoint.path, error)
            del self._verdicts[checkpoint.path]


def write_shard(folder: Path, rank: int, state: dict[str, Any]) -> Files:
    tensors: encoding.Tensors = {}
    tree = json.dumps(encoding.encode(state, tensors, ""), allow_nan=False).encode()
    contents = zip(
        _shard_names(rank), (tree, safetensors.torch.save(tensors)), strict=True
    )
    return {name: _write(folder / name, data) for name, data in contents}


def _shard_names(rank: int) -> tuple[str, str]:
    return f"rank-{rank}.json", f"rank-{rank}.safetensors"


def _manifest_hash(manifest: dict[str, Any]) -> str:
    """Of every other key. Later formats keep this rule, to be told from damage."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _stat_files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    return [(file, file.lstat()) for file in sorted(folder.glob("*"))]


def _write(path: Path, data: bytes) -> dict[str, Any]:
    with _writing(path), open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        unshared = isinstance(error, FileNotFoundError)
        hint = " Does every rank share this folder?" if unshared else ""
        raise CheckpointError(
            f"Could not write {path}: {error.strerror}.{hint} "
            "Earlier checkpoints are intact"
        ) from error


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise _Damaged(f"The checkpoint {path} is damaged ({reason})") from error
