"""Checks on the options that users give."""


def require_positive(**options: float | None) -> None:
    """Refuse any option that is neither None nor a finite number above zero."""
    for name, value in options.items():
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"{name} must be positive and finite, not {value!r}")


def require_one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}")
