"""Checks of the arguments and options that users give. Each error names the value."""

import math
import numbers
from collections.abc import Collection


def check_count(name: str, value: object, least: int = 0) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        bound = f"at least {least}" if least else "zero or more"
        raise ValueError(f"{name} must be {bound}, not {value}")


def check_seconds(name: str, value: object, *, allow_zero: bool = True) -> None:
    """Refuse anything but a duration, which may be infinite."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (float(value) > 0 or (allow_zero and value == 0)):
        bound = "zero or more" if allow_zero else "more than zero"
        raise ValueError(f"{name} must be {bound} seconds, not {value!r}")


def check_positive(**options: float | None) -> None:
    """Refuse any option that is neither None nor a finite number above zero."""
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):  # a set or a dict would need a hashable value
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}")
