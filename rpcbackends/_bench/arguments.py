"""Types of command-line arguments that the benchmarks share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not (number := kind(text)) > 0:
            raise ValueError(text)
        return number

    return positive_number


def require_known(chosen: Sequence[str], known: Sequence[str]) -> None:
    for name in chosen:
        if name not in known:
            sys.exit(f"{name!r} is not one of {', '.join(known)}")


def output_file(text: str) -> Path:
    """Checked at the start, so that a typing mistake does not waste a long run."""
    path = Path(text)
    if not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path
