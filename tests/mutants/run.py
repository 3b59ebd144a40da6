"""Runs the conformance suite on broken copies of the runtime. Each must fail it.

The cases that caught them then run on an unbroken copy, and must pass. The exit status
is 1 if a variant passed the whole suite, which then needs a case for it. It is 2 if
there is no verdict: an edit no longer applies, the suite did not run, or the unbroken
copy failed. If an edit no longer applies, restate its `old` and `new` in `variants.py`.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from tests.mutants.editing import StaleVariantError, copy_runtime, edited_source
from tests.mutants.races import RACES
from tests.mutants.variants import VARIANTS

# Many variants hang a case, so this is shorter than the suite's own limit.
CASE_SECONDS = 25
TESTS_FAILED = 1


class NoVerdictError(Exception):
    """The suite did not run properly, so its outcome says nothing."""


@contextlib.contextmanager
def runtime_copy(variant=None):
    """Yield a folder from which Python imports a copy of the runtime."""
    with tempfile.TemporaryDirectory(prefix="mutant-") as name:
        folder = Path(name)
        copy = copy_runtime(folder, variant)
        found = python(folder, "-c", "import rpcbackends; print(rpcbackends.__file__)")
        if Path(found.stdout.strip()).parent != copy:
            raise NoVerdictError(
                f"the copy is not what Python imports:\n{found.stdout}"
            )
        yield folder


def python(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-P", *arguments],
        env={**os.environ, "PYTHONPATH": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_suite(folder, backend, *selection):
    """Return the results up to and including the first failure."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    process = python(
        folder,
        *("-m", "rpctest.conformance", "--exitfirst", f"--rpc-backend={backend}"),
        *(f"--conformance-json={report}", "-o", f"rpctest_timeout={CASE_SECONDS}"),
        *selection,
    )
    results = json.loads(report.read_text())["results"] if report.exists() else []
    expected = TESTS_FAILED if failure_in(results) else 0
    if not results or process.returncode != expected:
        raise NoVerdictError(f"the suite did not run:\n{process.stdout}")
    return results


def failure_in(results):
    return next((result for result in results if result["outcome"] == "failed"), None)


def describe(failure):
    summary = failure["detail"].strip().partition("\n")[0]
    return f"{failure['topic']}/{failure['case']}: {summary[:100]}"


def catch(variant):
    """Return the result of the first case that the variant fails, or None."""
    with runtime_copy(variant) as folder:
        for selection in ([f"--topic={variant.topic}"], []):
            if failure := failure_in(run_suite(folder, variant.backend, *selection)):
                return failure
    return None


def check_control(catches):
    with runtime_copy() as folder:
        for backend in sorted({failure["backend"] for failure in catches}):
            cases = {
                (f["topic"], f["case"]) for f in catches if f["backend"] == backend
            }
            names = " or ".join(f"test_{case.partition('[')[0]}" for _, case in cases)
            results = run_suite(folder, backend, "-k", names)
            if failure := failure_in(results):
                raise NoVerdictError(f"the unbroken runtime fails {describe(failure)}")
            if missed := cases - {(r["topic"], r["case"]) for r in results}:
                raise NoVerdictError(f"the control did not run {sorted(missed)}")


def examine(variants):
    """Print each variant's fate, and return the names of those that survived."""
    for variant in variants:
        edited_source(variant)  # a stale one stops the run now, not minutes later
    catches, survivors = [], []
    for variant in variants:
        if failure := catch(variant):
            catches.append(failure)
            print(f"caught    {variant.name}\n{'':10}{describe(failure)}", flush=True)
        else:
            survivors.append(variant.name)
            print(f"SURVIVED  {variant.name}", flush=True)
    check_control(catches)
    print(f"{len(catches)} of {len(variants)} caught, by cases that the control passes")
    return survivors


def main():
    by_name = {variant.name: variant for variant in VARIANTS + RACES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="VARIANT", help="default: all")
    parser.add_argument(
        "--races", action="store_true", help="the simulator's mutants: some survive"
    )
    arguments = parser.parse_args()
    names = arguments.names or [
        v.name for v in (RACES if arguments.races else VARIANTS)
    ]
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"unknown variants {unknown}; choose from {', '.join(by_name)}")
    try:
        return 1 if examine([by_name[name] for name in names]) else 0
    except (StaleVariantError, NoVerdictError) as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
