"""Gives each attempt `tmp_path` as the first one found it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import pytest

from rpctest import sharing

TMP_PATH = "tmp_path", "tmp_path"  # the key of pytest's own fixture of that name


class FolderSnapshot:
    """`path` is None if the test has no `tmp_path`."""

    def __init__(self, path: Path | None, copy: str) -> None:
        self.path = path
        self._copy = copy
        self._is_used = False

    @classmethod
    def of(cls, item: pytest.Function) -> "FolderSnapshot":
        copy = tempfile.TemporaryDirectory(prefix="rpctest-")
        item.addfinalizer(copy.cleanup)
        for fixture in item._fixtureinfo.name2fixturedefs.get("tmp_path", ()):
            if sharing.fixture_key(fixture) == TMP_PATH and fixture.cached_result:
                path = cast(Path, fixture.cached_result[0])
                _copy_into(path, copy.name)
                return cls(path, copy.name)
        return cls(None, copy.name)

    def restore(self) -> None:
        if self.path and self._is_used:
            shutil.rmtree(self.path)
            _copy_into(self._copy, self.path)
        self._is_used = True

    @contextlib.contextmanager
    def beside(self) -> Iterator["FolderSnapshot"]:
        """Make another such folder, for this process alone."""
        if self.path is None:
            yield self
            return
        path = self.path.with_name(f"{self.path.name}-{os.getpid()}")
        _copy_into(self._copy, path)
        try:
            yield FolderSnapshot(path, self._copy)
        finally:
            shutil.rmtree(path, ignore_errors=True)


def _copy_into(source: Path | str, target: Path | str) -> None:
    shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
