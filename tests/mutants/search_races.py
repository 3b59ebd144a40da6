"""Searches each race of `races.py` with a generated program, and lists the survivors.

Run it as `python -m tests.mutants.search_races`; it is also the file that pytest runs.
`python tests/mutants/run.py --races` tries the ordinary suite on them.
"""

import argparse
import functools
import importlib
import inspect
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rpctest import dist_init
from tests.mutants.editing import PACKAGE, edited_source
from tests.mutants.races import RACES
from tests.simulation.crowds import Crowd
from tests.simulation.programs import PATIENCE, run_in_a_fixed_group

CONTROL = "control"


def _code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


def _edit(race):
    """Return the function, and the code to put in it. Each rank makes the change."""
    name = race.function.partition(":")[2]
    module = f"{PACKAGE.name}.{race.file.removesuffix('.py').replace('/', '.')}"
    found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    function = inspect.unwrap(found)
    edited = compile(edited_source(race), function.__code__.co_filename, "exec")
    return function, next(c for c in _code_objects(edited) if c.co_qualname == name)


EDITS = {race.name: _edit(race) for race in RACES}


@pytest.fixture(autouse=True)  # so that it comes before RPC starts
def _mutate(race):
    if race != CONTROL:
        function, code = EDITS[race]
        function.__code__ = code


@pytest.mark.simulated(faults="all")
@pytest.mark.parametrize("race", [*EDITS, CONTROL])
@dist_init(world_size=3, rpc_options={"rpc_timeout": PATIENCE})
def test_race(cluster, race):
    run_in_a_fixed_group(cluster, Crowd)


def search(names, seeds):
    """Return, by name, the seed that fails and how, or None."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", __file__, "-k", " or ".join(names)]
        command += ["--rpc-no-shrink", f"--rpc-seeds={seeds}", f"--junitxml={report}"]
        subprocess.run([*command, "--verbose", "--tb=no", "-rN"], cwd=PACKAGE.parent)
        cases = list(ElementTree.parse(report).iter("testcase"))
    found = {}
    for case in cases:
        name = re.search(r"\[(\w+)-", case.attrib["name"])[1]
        found[name] = None
        for problem in (child for child in case if child.tag != "properties"):
            seed = re.search(r"--rpc-seed (\d+)", problem.text or "")
            if seed is None:
                sys.exit(f"{name} did not run:\n{problem.text}")
            found[name] = f"seed {seed[1]}: {problem.text.splitlines()[0][:100]}"
    return {name: found[name] for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RACE", help="default: all")
    parser.add_argument("--seeds", type=int, default=200)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*EDITS, CONTROL}:
        parser.error(f"unknown races {sorted(unknown)}; choose from {', '.join(EDITS)}")
    found = search(arguments.names or [*EDITS, CONTROL], arguments.seeds)
    if failure := found.pop(CONTROL, None):
        sys.exit(f"the unbroken runtime fails {failure}")
    for name, failure in found.items():
        print(f"caught    {name}\n{'':10}{failure}" if failure else f"SURVIVED  {name}")
    return 0 if all(found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
