"""Checks on what a trial reports, and its mean across ranks and batches."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from rpcbackends._arguments import check_choice
from rpcbackends.training.errors import InvalidHyperparameters, MetricError

Metrics = dict[str, Any]

WEIGHT = "examples"
_BYTES = bytes, bytearray, memoryview


@dataclass(frozen=True)
class Objective:
    """The validation metric that decides which checkpoint is the best.

    Attributes:
        name: The metric's name. Every validation must report it, as a real scalar that
            is not a bool.
        maximize: Whether higher is better. If you do not say, a name such as `loss`
            or `val_loss` is minimized. For any other name, the checkpoints with the
            lowest and with the highest value are both kept.
        non_finite: What happens if the metric is NaN or infinite. `"raise"` raises
            `MetricError`. `"invalid"` ends the run as `InvalidHyperparameters` does,
            and the result keeps that validation's metrics.
    """

    name: str
    maximize: bool | None = None
    non_finite: Literal["raise", "invalid"] = "raise"

    def __post_init__(self) -> None:
        check_choice("non_finite", self.non_finite, ("raise", "invalid"))


def directions_of(objective: Objective | None) -> list[bool]:
    """Return each value that `maximize` may have. A wrong guess deletes the best."""
    if objective is not None and objective.maximize is not None:
        return [objective.maximize]
    name = objective.name.lower() if objective else ""
    return [False] if name.endswith("loss") and "neg" not in name else [False, True]


class Normalizer:
    """Copies one rank's metrics into plain data, refusing what has no such form."""

    def __init__(self) -> None:
        self.dropped: set[str] = set()  # the names of bytes

    def entry(self, metrics: Any, source: str) -> Metrics:
        if not isinstance(metrics, Mapping):
            raise MetricError(f"{source} must be a dict, not {type(metrics).__name__}")
        try:
            plain = self._plain(metrics, "")
        except MetricError as error:
            raise MetricError(f"{source}: {error}") from None
        weight = plain.get(WEIGHT, 1)
        if not (_is_real(weight) and 0 <= weight < math.inf):
            raise MetricError(f"{source}: {WEIGHT!r} must be a count, not {weight!r}")
        return plain

    def _plain(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().to_dense().tolist()
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, bool):
            return value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, Mapping):
            if odd := [key for key in value if not isinstance(key, str)]:
                raise MetricError(f"the name {_inside(name, odd[0])!r} is not a string")
            items = [(key, _inside(name, key), item) for key, item in value.items()]
            return {k: self._plain(v, n) for k, n, v in items if self._keeps(v, n)}
        if isinstance(value, list | tuple):
            return [
                self._plain(item, f"{name}[{index}]")
                for index, item in enumerate(value)
                if self._keeps(item, f"{name}[]")
            ]
        kind = "None" if value is None else f"a {type(value).__name__}"
        raise MetricError(f"{name!r} is {kind}, which a metric cannot be")

    def _keeps(self, value: Any, name: str) -> bool:
        if isinstance(value, _BYTES):
            self.dropped.add(name)
        return not isinstance(value, _BYTES)


def _inside(outer: str, key: Any) -> Any:
    return f"{outer}.{key}" if outer else key


def _is_real(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_batches(entries: list[Metrics], batches: range, worker: str) -> None:
    if len(entries) != len(batches):
        found = "more" if len(entries) > len(batches) else len(entries)
        raise MetricError(
            f"{worker} must report metrics for each of {len(batches)} batches, "
            f"but reported {found}"
        )
    for batch, entry in zip(batches, entries, strict=True):
        if entry.keys() != entries[0].keys():
            raise MetricError(
                f"{worker} reported {sorted(entry)} for batch {batch}, but "
                f"{sorted(entries[0])} for batch {batches[0]}"
            )


def check_objective(objective: Objective, entries: Sequence[Metrics]) -> float:
    """Return the objective's mean over the ranks that reported it."""
    name = objective.name
    values = [entry[name] for entry in entries if name in entry]
    if not values:
        found = sorted({key for entry in entries for key in entry})
        raise MetricError(f"Validation lacks the objective {name!r}; it has {found}")
    for value in values:
        if not _is_real(value):
            raise MetricError(
                f"The objective {name!r} must be a real scalar, not {value!r:.80}"
            )
    value = float(weighted_mean(entries)[name])
    if not math.isfinite(value):
        invalid = objective.non_finite == "invalid"
        error = InvalidHyperparameters if invalid else MetricError
        raise error(f"The objective {name!r} is {value}")
    return value


def weighted_mean(entries: Sequence[Metrics]) -> Metrics:
    """Average each metric over the entries that have it. Their weights add up."""
    mean = _mean([(entry, entry.get(WEIGHT, 1)) for entry in entries])
    if WEIGHT in mean:
        mean[WEIGHT] = sum(entry.get(WEIGHT, 0) for entry in entries)
    return mean


def _mean(weighted: list[tuple[Any, float]]) -> Any:
    """Lists and dicts are averaged item by item. What has no mean becomes None."""
    values = [value for value, _ in weighted]
    if all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {k: _mean([(v[k], w) for v, w in weighted if k in v]) for k in keys}
    # An entry that saw no examples has no say, not even with a NaN.
    weighted = [pair for pair in weighted if pair[1]] or [(v, 1) for v in values]
    values = [value for value, _ in weighted]
    if all(value == values[0] for value in values[1:]):
        return values[0]
    if all(isinstance(value, int | float) for value in values):
        total = sum(weight for _, weight in weighted)
        return sum(value * (weight / total) for value, weight in weighted)
    if all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        places = range(len(values[0]))
        return [_mean([(v[i], w) for v, w in weighted]) for i in places]
    return None


def without_non_finite(value: Any, found: dict[str, float], name: str = "") -> Any:
    """Return a copy with None for NaN and infinities, which are noted in `found`."""
    if isinstance(value, dict):
        return {
            key: without_non_finite(item, found, _inside(name, key))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [without_non_finite(item, found, f"{name}[]") for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        found.setdefault(name, value)
        return None
    return value
