"""Types of command-line arguments that several commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

# Spelt out, since the registry would import torch for a `--help`.
BACKENDS = "hybrid, grpc, process_group, tcp, or an installed one"


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:  # argparse calls other text an "invalid number"
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"expected more than 0, not {text!r}")
        return value

    return number


def output_file(text: str) -> Path:
    """Refuse a bad path now, not after minutes of work. Its folder may be missing."""
    path = Path(text).absolute()
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path
