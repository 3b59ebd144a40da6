"""Known-failures files: the cases that a backend fails, and why."""

import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rpctest.conformance import known_failures
from rpctest.conformance.results import Case
from rpctest.modes import ExecMode

_SHIPPED = Path(known_failures.__file__).parent
_VERSION = 1
_KEYS = {"cases", "reason", "modes", "backends", "timeout"}


@dataclass(frozen=True)
class KnownFailure:
    """One pattern of one `[[failure]]` table."""

    file: Path
    pattern: str
    reason: str
    modes: Collection[str]  # empty for all
    backends: Collection[str]  # empty for all
    timeout: float | None

    def applies_to(self, backend: str) -> bool:
        return not self.backends or backend in self.backends

    def matches(self, case: Case) -> bool:
        # Brackets belong to parameter ids here, not to character classes.
        return (
            self.applies_to(case.backend)
            and fnmatchcase(case.path, self.pattern.replace("[", "[[]"))
            and (not self.modes or case.mode in self.modes)
        )


def load_all(backends: Iterable[str], files: Iterable[Path]) -> list[KnownFailure]:
    """Read the files that come with `backends`, and the user's `files`."""
    known = [failure for file in files for failure in load(file)]
    for backend in backends:
        if (file := _SHIPPED / f"{backend}.toml").exists():
            known += [replace(failure, backends=[backend]) for failure in load(file)]
    return known


def load(file: Path) -> list[KnownFailure]:
    """Read one file, or raise a `ValueError` that says what is wrong with it."""
    try:
        document = tomllib.loads(file.read_text("utf-8-sig"))
        if document.pop("version", _VERSION) != _VERSION:
            raise ValueError(f"only version {_VERSION} of the format is known")
        tables = document.pop("failure", [])
        if document or not _is_list_of(dict, tables):
            raise ValueError("it must consist of [[failure]] tables")
        return [failure for table in tables for failure in _parse(file, table)]
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot use the known failures in {file}: {error}") from error


def _parse(file: Path, table: dict[str, Any]) -> list[KnownFailure]:
    if unknown := table.keys() - _KEYS:
        raise ValueError(f"unknown keys {sorted(unknown)}; choose from {sorted(_KEYS)}")
    for key in ("cases", "modes", "backends"):
        if not _is_list_of(str, table.get(key, [])):
            raise ValueError(f"`{key}` must be a list of strings, not {table[key]!r}")
    reason, timeout = table.get("reason"), table.get("timeout")
    if not (table.get("cases") and isinstance(reason, str) and reason.strip()):
        raise ValueError(f"a failure needs `cases` and a `reason`: {table}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"`timeout` must be positive seconds, not {timeout!r}")
    modes = [ExecMode(mode.lower()).value for mode in table.get("modes", [])]
    reason = " ".join(reason.split())
    return [
        KnownFailure(file, pattern, reason, modes, table.get("backends", []), timeout)
        for pattern in table["cases"]
    ]


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, kind) for entry in value)
