"""A folder of files, on a disk or at an fsspec URL. Whatever fails raises OSError."""

from __future__ import annotations

import abc
import contextlib
import errno
import glob
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None

HIDDEN = ".partial-"  # starts the name of what is still being written or removed
_PART_BYTES = 16 << 20  # of an upload, which is built in memory
_WRITE_BACK_BYTES = 512 << 10
_MOST_PARTS = 9000  # S3 takes 10,000
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://")
_SQUASHED_URL = re.compile(r"(\w+):/[^/]")


def folder_at(location: Location, storage_options: Options = None) -> Folder:
    text = os.fspath(location)
    if _URL.match(text):
        if glob.has_magic(text):
            raise ValueError(f"fsspec would read *, ? or [ in {text!r} as a pattern")
        system, path = fsspec.url_to_fs(text, **(storage_options or {}))
        if isinstance(system, LocalFileSystem):
            return LocalFolder(Path(path))
        return RemoteFolder(text, storage_options)
    if "://" in text:
        raise ValueError(f"{text!r} is neither a path nor a URL")
    squashed = _SQUASHED_URL.match(text)
    if squashed and squashed[1] in fsspec.available_protocols():
        raise ValueError(
            f"{text!r} looks like a URL that lost a slash, as it does in a "
            "pathlib.Path. Give a URL as a string"
        )
    if storage_options:
        raise ValueError(f"storage_options are for a URL, and {text!r} is a path")
    return LocalFolder(Path(text).expanduser().absolute())


def _is_object_store(path: str) -> bool:
    return not path.startswith("/")  # its paths start with a bucket


def hidden_name() -> str:
    return f"{HIDDEN}{uuid.uuid4()}"


class Folder(abc.ABC):
    """It can be sent to another rank. Its `str` is its location."""

    location: Path | str
    storage_options: Options = None

    def __str__(self) -> str:
        return str(self.location)

    @property
    def name(self) -> str:
        return str(self.location).rpartition("/")[2]

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def sha256(self, name: str) -> str:
        with self.open(name) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def publish(self, name: str, data: bytes) -> None:
        """Write or replace a small file. A reader finds it whole or not at all."""
        self.write(draft := hidden_name(), data)
        self.rename(draft, name)

    def abort_uploads(self) -> None:  # noqa: B027
        """Drop the unfinished uploads below this folder, which no listing shows."""

    @property
    @abc.abstractmethod
    def parent(self) -> Folder: ...

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Folder: ...

    @abc.abstractmethod
    def create(self) -> None:
        """Make the folder and its parents, if they are not there."""

    @abc.abstractmethod
    def entries(self) -> dict[str, Any]:
        """Map each name to a value that changes with it. An absent folder is empty."""

    @abc.abstractmethod
    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    @abc.abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Write a small file, which a loss of power may undo."""

    @abc.abstractmethod
    def stream(self, name: str, pieces: Iterable[Any], size: int) -> None:
        """Write a new file of `size` bytes for good, one buffer at a time."""

    @abc.abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """The new name appears at once, whole. The old one may outlast a crash."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, or a folder with all that it holds."""


class LocalFolder(Folder):
    location: Path

    def __init__(self, path: Path) -> None:
        self.location = path

    @property
    def parent(self) -> LocalFolder:
        return LocalFolder(self.location.parent)

    def __truediv__(self, name: str) -> LocalFolder:
        return LocalFolder(self.location / name)

    def create(self) -> None:
        self.location.mkdir(parents=True, exist_ok=True)

    def entries(self) -> dict[str, Any]:
        try:
            names = os.listdir(self.location)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        found = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # removed since the listing
                status = (self.location / name).lstat()
                found[name] = status.st_size, status.st_ctime_ns
        return found

    def open(self, name: str) -> IO[bytes]:
        return open(self.location / name, "rb")

    def write(self, name: str, data: bytes) -> None:
        (self.location / name).write_bytes(data)

    def stream(self, name: str, pieces: Iterable[Any], size: int) -> None:
        start = end = 0
        with open(self.location / name, "xb") as file:
            for piece in pieces:
                end += file.write(piece)
                if end - start >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                    advice = os.POSIX_FADV_DONTNEED  # the disk starts now, not at fsync
                    os.posix_fadvise(file.fileno(), start, end - start, advice)
                    start = end
            file.flush()
            os.fsync(file.fileno())

    def rename(self, name: str, new_name: str) -> None:
        os.replace(self.location / name, self.location / new_name)

    def remove(self, name: str) -> None:
        path = self.location / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()

    def sync(self) -> None:
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EBADF):  # some mounts cannot
                raise
        finally:
            os.close(descriptor)


class RemoteFolder(Folder):
    location: str

    def __init__(self, url: str, storage_options: Options) -> None:
        self.location = url if url.endswith("://") else url.rstrip("/")
        self.storage_options = dict(storage_options or {})

    @property
    def parent(self) -> RemoteFolder:
        return RemoteFolder(self.location.removesuffix(self.name), self.storage_options)

    def __truediv__(self, name: str) -> RemoteFolder:
        return RemoteFolder(f"{self.location}/{name}", self.storage_options)

    def create(self) -> None:
        with self._system() as (system, path):
            if not _is_object_store(path):
                system.makedirs(path, exist_ok=True)
                return
            # An object store has no folders, and makedirs would make a mistyped bucket.
            bucket = path.partition("/")[0]
            try:
                system.info(bucket)
            except FileNotFoundError:
                raise OSError(f"There is no bucket {bucket!r}") from None
            except PermissionError:
                pass  # the credentials may be for one prefix

    def entries(self) -> dict[str, Any]:
        with self._system() as (system, path):
            try:
                listed = system.ls(path, detail=True)
            except FileNotFoundError:
                return {}
        named = {entry["name"].rstrip("/"): entry for entry in listed}
        named.pop(path, None)  # the object by which some tools mark a folder
        return {name.rpartition("/")[2]: entry for name, entry in named.items()}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._system() as (system, path), system.open(f"{path}/{name}") as file:
            yield file

    def write(self, name: str, data: bytes) -> None:
        with self._system() as (system, path):
            system.pipe_file(f"{path}/{name}", data)

    def stream(self, name: str, pieces: Iterable[Any], size: int) -> None:
        part = max(_PART_BYTES, size // _MOST_PARTS)
        with (
            self._system() as (system, path),
            system.open(f"{path}/{name}", "wb", block_size=part) as file,
        ):
            for piece in pieces:
                file.write(piece)

    def publish(self, name: str, data: bytes) -> None:
        with self._system() as (_, path):
            is_atomic = _is_object_store(path)
        (self.write if is_atomic else super().publish)(name, data)

    def abort_uploads(self) -> None:
        with self._system() as (system, path):
            if "s3" in system.protocol:
                bucket, _, key = path.partition("/")
                where = {"Bucket": bucket, "Prefix": f"{key}/"}
                found = system.call_s3("list_multipart_uploads", **where)
                for upload in found.get("Uploads", []):
                    system.abort_mpu(bucket, upload["Key"], upload["UploadId"])

    def rename(self, name: str, new_name: str) -> None:
        with self._system() as (system, path):
            system.mv(f"{path}/{name}", f"{path}/{new_name}")

    def remove(self, name: str) -> None:
        with self._system() as (system, path):
            if system.isfile(f"{path}/{name}"):
                system.rm_file(f"{path}/{name}")
            elif system.exists(f"{path}/{name}"):
                # One by one: s3fs drops the refusals in the answer to a bulk delete.
                for file in system.find(f"{path}/{name}"):
                    system.rm_file(file)
                system.invalidate_cache()
                if system.exists(f"{path}/{name}"):  # this store keeps empty folders
                    system.rm(f"{path}/{name}", recursive=True)

    @contextlib.contextmanager
    def _system(self) -> Iterator[tuple[Any, str]]:
        try:
            system, path = fsspec.url_to_fs(
                self.location, **(self.storage_options or {})
            )
            system.invalidate_cache()  # other ranks write here too
            yield system, path.rstrip("/")
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each store's client has classes of its own
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error
