"""Runs a command under the checks. `rpcbackends check` is the front end.

The arguments are the checks to leave out, `--`, and the command.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from rpctest.checks import Check
from rpctest.children.monitor import Monitor

_CANNOT_RUN = 127


def _say(text: str) -> None:
    print(f"rpcbackends check: {text}", file=sys.stderr, flush=True)


def _run(command: Sequence[str], checks: frozenset[Check]) -> int:
    waits: list[str] = []
    process: subprocess.Popen[bytes]

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # the monitor's lock is not reentrant
        waits.extend(monitor.describe_waits("it was interrupted"))
        # Ctrl-C at a terminal has reached the command too.
        if number != signal.SIGINT or not os.isatty(0):
            process.send_signal(number)

    monitor = Monitor(checks, lambda: process.terminate(), _say)
    try:
        try:
            process = subprocess.Popen(command, env=os.environ | monitor.environment)
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            return _CANNOT_RUN
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        status = process.wait()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        findings = monitor.take_findings()
    finally:
        monitor.close()
    for report in findings + waits:
        print(f"\n{report}\n", file=sys.stderr)
    if not monitor.ranks_seen:
        _say(
            "nothing was checked: no process started a process group in a Python that "
            "has rpcbackends installed, and has kept the PYTHONPATH that it was given"
        )
    else:
        count = f"{len(findings) or 'no'} finding{'s' * (len(findings) != 1)}"
        _say(f"{count} in {monitor.ranks_seen} ranks")
    if monitor.ranks_unseen:
        _say(
            f"{monitor.ranks_unseen} more ranks were out of sight, as on another host, "
            "so only mismatches and buffers were checked in their worlds"
        )
    return 1 if findings else status if status >= 0 else 128 - status


if __name__ == "__main__":
    end = sys.argv.index("--")
    sys.exit(_run(sys.argv[end + 1 :], frozenset(Check) - set(sys.argv[1:end])))
