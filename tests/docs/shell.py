"""One bash that takes a page's commands in turn, as a reader's terminal would."""

import contextlib
import os
import select
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

# Pages name fixed ports, and torchrun listens on every interface. So a page gets a
# host of its own, with loopback alone, wherever the kernel allows that.
_OWN_HOST = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    *("--net", "--uts", "sh", "-c"),
    'ip link set lo up && hostname localhost && exec "$@"',
    "sh",
]
# A bare `wait` would make bash forget how its jobs ended.
_PRELUDE = 'exec 9>&1; _jobs=(); wait() { builtin wait "${@:-${_jobs[@]}}"; }'


def _has_own_host():
    try:
        return not subprocess.run([*_OWN_HOST, "true"], capture_output=True).returncode
    except FileNotFoundError:
        return False


def _environment():
    kept = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**kept, "PATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


def _wait_for_death(process):
    # Unlike psutil's wait, this returns for a zombie that nobody reaps.
    with contextlib.suppress(ProcessLookupError):
        descriptor = os.pidfd_open(process.pid)
        if process.is_running():
            select.select([descriptor], [], [])
        os.close(descriptor)


class Shell:
    """Runs commands in a folder. Closing it ends all that they left running."""

    def __init__(self, folder, timeout):
        self._timeout = timeout
        self._bash = subprocess.Popen(
            [*(_OWN_HOST if _has_own_host() else []), "bash"],
            cwd=folder,
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._ask(_PRELUDE)

    def run(self, command, log):
        """Return the exit status, or None if the time ran out."""
        text, path = shlex.quote(command), shlex.quote(str(log))
        return self._ask(f"eval {text} </dev/null >{path} 2>&1 9>&-")

    def start(self, command, log):
        """Run a command that ends in `&`, and return its process id."""
        self.run(command, log)
        return self._ask("_jobs+=($!)", answer="$!")

    def wait(self, pid):
        return self._ask(f"wait {pid}")

    def close(self):
        # Orphans stay in the session. torchrun's ranks leave it, but stay in the tree.
        started = set()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self._bash.pid:
                    started |= {process, *process.children(recursive=True)}
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._bash.communicate()
        for process in started:
            _wait_for_death(process)

    def _ask(self, line, answer="$?"):
        self._bash.stdin.write(f"{line}\necho {answer} >&9\n")
        self._bash.stdin.flush()
        if not select.select([self._bash.stdout], [], [], self._timeout)[0]:
            return None
        reply = self._bash.stdout.readline()
        assert reply, f"the shell exited at: {line}"
        return int(reply)
