"""torch's own `distributed_test` suite: under its harness, and with --rpc-torch-tests.

Each side is one whole pytest session on 3 gloo ranks, warm-up included. The exit
status is 1 if the verdict of any case differs.
"""

import argparse
import resource
import sys
import time
from collections import Counter
from typing import NamedTuple
from xml.etree import ElementTree

from pytest_runs import run_pytest

SUITE = """
from torch.testing._internal.distributed import distributed_test as suite

class TestGloo(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
"""
ENVIRONMENT = {
    "BACKEND": "gloo",
    "WORLD_SIZE": "3",
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


class Session(NamedTuple):
    verdicts: dict[str, str]
    seconds: float
    cpu_seconds: float

    def __str__(self) -> str:
        counts = Counter(self.verdicts.values()).most_common()
        tally = ", ".join(f"{count} {verdict}" for verdict, count in counts)
        return f"{self.seconds:.0f} s, {self.cpu_seconds:.0f} s of CPU; {tally}"


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_suite(*options: str) -> Session:
    start, cpu, files = time.monotonic(), cpu_of_children(), {"test_wheel.py": SUITE}
    with run_pytest(files, *options, variables=ENVIRONMENT, statuses=(0, 1)) as folder:
        seconds = time.monotonic() - start
        verdicts = {
            case.attrib["name"]: case[0].tag if len(case) else "passed"
            for case in ElementTree.parse(folder / "report.xml").iter("testcase")
        }
        return Session(verdicts, seconds, cpu_of_children() - cpu)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="select cases, as in pytest")
    selection = "-k", parser.parse_args().k

    ours = run_suite(*selection, "-p", "rpctest.plugin", "--rpc-torch-tests")
    print(f"--rpc-torch-tests: {ours}", flush=True)
    stock = run_suite(*selection)
    print(f"torch's harness:   {stock}")
    print(
        f"{stock.seconds / ours.seconds:.1f} times as fast, with "
        f"1/{stock.cpu_seconds / ours.cpu_seconds:.1f} of the CPU"
    )
    for name in sorted(stock.verdicts.keys() | ours.verdicts.keys()):
        there, here = stock.verdicts.get(name), ours.verdicts.get(name)
        if there != here:
            print(f"{name}: {there} under torch's harness, but {here} here")
    return int(stock.verdicts != ours.verdicts)


if __name__ == "__main__":
    sys.exit(main())
