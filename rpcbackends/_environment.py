"""What the process is given: its variables, as people type them, its cores and memory.

In a container the kernel still reports the whole host's cores and memory. The real
limits are those of the process's cgroup, and of every cgroup above it.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_YES = "1", "true", "yes", "on", "y", "t"
_NO = "0", "false", "no", "off", "n", "f"

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2, then v1: the files of the limit and the usage, and the prefix in
# memory.stat of the counts that include child cgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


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
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return math.ceil(min(cores, _cpu_quota()))


@functools.cache
def _cpu_quota() -> float:
    quotas = [math.inf]
    for folder in _cgroups("cpu"):
        match _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():  # or else "max" or "-1"
                quotas.append(int(quota) / int(period))
    return min(quotas)


@functools.cache
def memory_limit() -> float:
    """Return the most bytes that this process's cgroups allow, or infinity."""
    return min((limit for limit, _ in _memory_cgroups()), default=math.inf)


def memory_below_limit() -> float:
    """Return how many more bytes the process can take before its cgroup kills it."""
    if memory_limit() == math.inf:
        return math.inf
    return min((limit - used for limit, used in _memory_cgroups()), default=math.inf)


def count_oom_kills() -> int:
    """Return how many processes have been killed for memory, in this cgroup or host."""
    for folder in *_cgroups("memory"), Path("/proc"):
        words = _words(folder, "memory.events", "memory.oom_control", "vmstat")
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return 0


def _memory_cgroups() -> Iterator[tuple[int, int]]:
    """Yield each limit, and its usage less the file cache, which can be dropped."""
    for folder in _cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _words(folder, limit_file, usage_file):
                # No limit is "max" in v2, and nearly 2**63 in v1.
                case [limit, usage] if limit.isdecimal() and int(limit) < 1 << 62:
                    words = _words(folder, "memory.stat")
                    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    names = f"{prefix}active_file", f"{prefix}inactive_file"
                    yield int(limit), int(usage) - sum(stat.get(n, 0) for n in names)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders that may limit this process.

    A container often sees its own cgroup at the root, and not under its full path.
    """
    for line in _words(_OWN_CGROUPS.parent, _OWN_CGROUPS.name, separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            root = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            yield from (root / level for level in (own, *own.parents))


def _words(folder: Path, *names: str, separator: str | None = None) -> list[str]:
    """Return the words in those of the files that this system has."""
    words = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (folder / name).read_text().strip().split(separator)
    return list(filter(None, words))
