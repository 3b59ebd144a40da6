"""What the process is given: its variables, as people type them, and its cores."""

import os

_YES = "1", "true", "yes", "on", "y", "t"
_NO = "0", "false", "no", "off", "n", "f"


def text(name: str) -> str | None:
    """Return a variable without the spaces, CR or quotes that an env file leaves."""
    if (value := os.environ.get(name)) is None:
        return None
    value = value.strip()
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1].strip() if is_quoted else value


def protection(name: str) -> str | None:
    """Like `text`, for what must never be off because a substitution came up empty."""
    if (value := text(name)) == "":
        raise ValueError(f"{name} is set but empty: give it a value, or unset it")
    return value


def flag(name: str) -> bool | None:
    value = text(name)
    return None if value is None else parse_flag(name, value)


def parse_flag(name: str, value: str) -> bool:
    if value.lower() not in _YES + _NO:
        raise ValueError(f"{name} is {value!r}; give 1, true or yes, or 0, false or no")
    return value.lower() in _YES


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
