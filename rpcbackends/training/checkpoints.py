"""One checkpoint: a folder with a shard for each rank, and a manifest.

The folder is named `NUMBER-step-STEP`, where the number has six digits and counts the
job's checkpoints from 1. Rank N's shard is the two files `rank-N.json` and
`rank-N.safetensors`. `shards` says what a shard holds, and `encoding` how it is spelt.
A shard is streamed to its files and hashed on the way, and is not read back.

`manifest.json` is one object, with these keys:

- `version`: 1 or 2.
- `id`: a UUID.
- `progress`: the fields of `Progress`.
- `ranks`: the list of ranks that have a shard.
- `files`: for each file's name, its `size` in bytes and its `sha256` in hex.
- `framework`: `torch-` and torch's version.
- `format`: `safetensors+json`.
- `non_finite`: how many tensors hold NaN or infinity. Version 1 lacks it.
- `sha256`: the hex SHA-256 of all the other keys, as Python's
  `json.dumps(manifest, sort_keys=True)` writes them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rpcbackends.training import encoding, tensor_file
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.folders import Folder, Location, Options, folder_at
from rpcbackends.training.hashing import Hasher
from rpcbackends.training.workloads import Progress

VERSION = 2  # 1 lacks `non_finite`, and saves only what `stateful()` names
FORMAT = "safetensors+json"
MANIFEST = "manifest.json"
FOLDER_NAME = re.compile(r"(\d+)-step-\d+")
_PAUSES = 0.2, 1.0  # seconds before each further attempt to read

Files = dict[str, dict[str, Any]]  # name -> its "size" and "sha256"
T = TypeVar("T")


class Damaged(CheckpointError):
    """It is passed over, unlike one that is unreadable for now or too new."""


@dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint. It can be read without a group, and never unpickles.

    Get one from `Checkpoint.open`, a `CheckpointStore` or a `Result`. Its folder holds
    `manifest.json`, and for each rank N the files `rank-N.safetensors` and
    `rank-N.json`.

    Attributes:
        path: Its folder as a `Path`, or its URL as a string.
        id: A UUID of its own.
        progress: Where the job stood.
        ranks: The ranks that saved a shard.
        files: The `"size"` and `"sha256"` of each file, by name.
        framework: The torch that wrote it, such as `"torch-2.13.0"`.
        format: How its shards are stored, which is `"safetensors+json"`.
        non_finite: How many of its tensors hold NaN or infinity. It is None in a
            checkpoint of format 1.
    """

    path: Path | str
    id: str
    progress: Progress
    ranks: list[int]
    files: Files
    framework: str
    format: str
    # Not a field: it may hold credentials, which no log or repr should.
    storage_options: InitVar[Options] = None
    non_finite: int | None = None

    def __post_init__(self, storage_options: Options) -> None:
        vars(self)["storage_options"] = storage_options

    @classmethod
    def open(cls, path: Location, *, storage_options: Options = None) -> Checkpoint:
        """Read a checkpoint's manifest, and verify every file.

        Args:
            path: The checkpoint's own folder or URL, such as `job/000007-step-12`.
            storage_options: Options for the URL's file system.

        Raises:
            CheckpointError: It is missing, damaged, unreadable or of a newer format.
        """
        folder = folder_at(path, storage_options)
        if not (names := patiently(folder, folder.entries)):
            raise Damaged(f"There is no checkpoint in {folder}")
        if MANIFEST not in names and any(map(FOLDER_NAME.fullmatch, names)):
            raise Damaged(
                f"{folder} is not a checkpoint, but holds some. Open one of its "
                "folders, or use CheckpointStore(...).latest()"
            )
        checkpoint = _verified(folder, lambda: cls._from_manifest(folder))
        for name in checkpoint.files:
            checkpoint._verify(folder, name)
        return checkpoint

    def load(self, rank: int) -> dict[str, Any]:
        """Return what one rank saved.

        The key `"trial"` holds the trial's state by name, so
        `load(0)["trial"]["model"]` is the state dict of rank 0's `self.model`.
        """
        if rank not in self.ranks:
            raise CheckpointError(f"The checkpoint {self.path} has no rank {rank}")
        folder = folder_at(self.path, vars(self)["storage_options"])
        tree_name, tensors_name = _shard_names(rank)
        tree = _verified(folder, lambda: self._read(folder, tree_name))
        tensors = _verified(folder, lambda: self._read_tensors(folder, tensors_name))
        try:
            return encoding.decode(json.loads(tree), tensor_file.interpret(tensors))
        except (KeyError, AttributeError) as error:
            raise CheckpointError(
                f"The checkpoint {self.path}, of {self.framework}, is intact, but it "
                f"needs a newer torch or rpcbackends ({type(error).__name__}: {error})"
            ) from error

    @classmethod
    def _from_manifest(cls, folder: Folder) -> Checkpoint:
        manifest = json.loads(folder.read(MANIFEST))
        if manifest.pop("sha256") != _manifest_hash(manifest):
            raise ValueError(f"{MANIFEST} does not match its hash")
        if (version := manifest.pop("version")) > VERSION:
            raise CheckpointError(
                f"The checkpoint {folder} has format version {version}, and this "
                f"release reads up to {VERSION}. Upgrade rpcbackends"
            )
        return cls(
            path=folder.location,
            progress=Progress(**manifest.pop("progress")),
            storage_options=folder.storage_options,
            **manifest,
        )

    def _verify(self, folder: Folder, name: str) -> None:
        _verified(folder, lambda: self._check(name, folder.sha256(name)))

    def _read(self, folder: Folder, name: str) -> bytes:
        data = folder.read(name)
        self._check(name, hashlib.sha256(data).hexdigest())
        return data

    def _read_tensors(self, folder: Folder, name: str) -> tensor_file.Stored:
        with Hasher() as hasher, folder.open(name) as file:
            stored = tensor_file.read(file, self.files[name]["size"], hasher.add)
        self._check(name, hasher.hexdigest)
        return stored

    def _check(self, name: str, digest: str) -> None:
        if digest != self.files[name]["sha256"]:
            raise ValueError(f"{name} does not match its hash")


def manifest_of(checkpoint: Checkpoint) -> bytes:
    manifest = {"version": VERSION, **dataclasses.asdict(checkpoint)}
    del manifest["path"]
    manifest["sha256"] = _manifest_hash(manifest)
    return json.dumps(manifest, indent=1).encode() + b"\n"


class WrittenShard(NamedTuple):
    """What a rank tells the chief of the files that it has written."""

    files: Files
    non_finite: int


def write_shard(folder: Folder, rank: int, state: dict[str, Any]) -> WrittenShard:
    tree, tensors = encoding.encode(state, "")
    text = json.dumps(tree, allow_nan=False).encode()
    tree_name, tensors_name = _shard_names(rank)
    with ThreadPoolExecutor(1, "rpcbackends-checkpoint") as pool:
        non_finite = pool.submit(count_non_finite, tensors)
        files = {
            tree_name: _write(folder, tree_name, [text], len(text)),
            tensors_name: _write(folder, tensors_name, *tensor_file.serialize(tensors)),
        }
    return WrittenShard(files, non_finite.result())


def _write(folder: Folder, name: str, pieces: Iterable[Any], size: int) -> Any:
    with Hasher() as hasher, writing(folder / name):
        folder.stream(name, map(hasher.add, pieces), size)
    return {"size": size, "sha256": hasher.hexdigest}


def count_non_finite(tensors: tensor_file.Tensors) -> int:
    """Count the tensors of a shard's "trial" that hold NaN or infinity.

    Gradients are elsewhere, as they overflow in the normal course of mixed precision.
    """
    own = (t for name, t in tensors.items() if name.startswith("/trial/"))
    floats = (t for t in own if t.is_floating_point() and t.numel())
    wide = (t if t.element_size() > 1 else t.half() for t in floats)
    # A sum is the quickest, but may overflow.
    doubtful = (t for t in wide if not math.isfinite(t.sum()))
    return sum(not all(map(math.isfinite, t.aminmax())) for t in doubtful)


def _shard_names(rank: int) -> tuple[str, str]:
    return f"rank-{rank}.json", f"rank-{rank}.safetensors"


def _manifest_hash(manifest: dict[str, Any]) -> str:
    """Of every other key. Later formats keep this rule, to be told from damage."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def writing(target: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        unshared = isinstance(error, FileNotFoundError)
        hint = " Does every rank share this folder?" if unshared else ""
        raise CheckpointError(
            f"Could not write {target}: {error.strerror or error}.{hint} "
            "Earlier checkpoints are intact"
        ) from error


_ABSENT = FileNotFoundError, IsADirectoryError, NotADirectoryError
_SIGNS_OF_DAMAGE = *_ABSENT, ValueError, KeyError, TypeError, AttributeError


def patiently(folder: Folder, read: Callable[[], T]) -> T:
    """Try again after an error that says nothing of the files, such as a timeout."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return read()
        except _ABSENT:
            raise
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                raise CheckpointError(
                    f"Could not read {folder}: {error}. Nothing was changed or passed "
                    "over; try again once it can be read"
                ) from error
        time.sleep(pause)


def _verified(folder: Folder, read: Callable[[], T]) -> T:
    # It is damage only if it shows twice: a transfer can be cut short.
    with contextlib.suppress(*_SIGNS_OF_DAMAGE):
        return patiently(folder, read)
    try:
        return patiently(folder, read)
    except _SIGNS_OF_DAMAGE as error:
        reason = f"{type(error).__name__}: {error}"
        raise Damaged(f"The checkpoint {folder} is damaged ({reason})") from error
