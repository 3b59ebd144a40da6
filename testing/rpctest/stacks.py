"""Shows where a rank's threads are."""

import importlib.util
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path

_KIT = Path(__file__).parent
# Frames from these say how a test or a thread was started, not where it is.
_LAUNCHERS = (
    "<frozen runpy>",
    *(
        folder
        for spec in map(importlib.util.find_spec, ("pytest", "_pytest", "pluggy"))
        for folder in (spec and spec.submodule_search_locations) or ()
    ),
    str(_KIT / "rank"),
    str(_KIT / "collectives"),
    str(_KIT / "watching"),
    str(_KIT / "children"),
    str(_KIT / "control.py"),
    str(_KIT / "server.py"),
    str(_KIT / "simulation"),
    __file__,
)
_THREAD_STARTERS = ("_bootstrap", "_bootstrap_inner", "run")


def format_threads(threads: Iterable[threading.Thread]) -> str:
    """Return the threads' stacks. Threads in the same place share one."""
    frames = sys._current_frames()
    names_by_stack: dict[str, list[str]] = {}
    for thread in threads:
        if frame := frames.get(thread.ident or 0):
            shown = filter(_is_telling, traceback.extract_stack(frame))
            stack = "".join(traceback.format_list(list(shown)))
            names_by_stack.setdefault(stack, []).append(thread.name)
    return "\n".join(
        f"Thread {', '.join(names)}:\n{stack.rstrip() or '  waiting for other ranks'}"
        for stack, names in names_by_stack.items()
    )


def _is_telling(frame: traceback.FrameSummary) -> bool:
    if frame.filename == threading.__file__:
        return frame.name not in _THREAD_STARTERS
    return not _is_launcher(frame.filename)


def without_launchers(dump: str) -> str:
    """Shorten the stacks that `faulthandler` wrote."""
    return "\n".join(
        line
        for line in dump.splitlines()
        if not (found := re.match(r'  File "(.*)", line', line))
        or not _is_launcher(found[1])
    )


def _is_launcher(filename: str) -> bool:
    return any(
        filename == path or filename.startswith(f"{path}/") for path in _LAUNCHERS
    )
