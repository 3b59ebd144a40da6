"""Run torch's own RPC tests on a backend: python -m tests.compat.torch_suite

It fails if a test fails that expected_failures.toml does not list, or if a listed one
passes or no longer exists.
"""

import argparse
import collections
import os
import re
import sys

from rpcbackends import compat
from tests.compat.torch_suite import discovery, running, verdicts

SECONDS_TO_FAIL = 15  # a listed test may fail by waiting for ever


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="by default, the default backend")
    parser.add_argument("-k", default="", help="a pattern in Class.test_name")
    parser.add_argument("-n", "--jobs", type=int, default=2, help="tests at a time")
    parser.add_argument("--timeout", type=float, default=180, help="seconds a test")
    parser.add_argument("--cuda", action="store_true", help="add the Cuda* classes")
    arguments = parser.parse_args()

    del sys.argv[1:]  # torch's test modules parse it
    os.environ.update(
        TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
    )
    # Some tests call into a rank's process group as soon as their own is up.
    os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the ranks are forked
    compat.install(arguments.backend)
    tests = discovery.find_tests(arguments.cuda)
    expected = verdicts.load_expected(arguments.cuda)
    problems = [f"{name}: listed, but not in torch" for name in expected - tests.keys()]
    chosen = {name: tests[name] for name in tests if re.search(arguments.k, name)}
    if not chosen:
        parser.error(f"no test matches {arguments.k!r}")

    def seconds_for(name):
        may_hang = name in expected and not expected[name].get("cuda")
        return SECONDS_TO_FAIL if may_hang else arguments.timeout

    counts = collections.Counter()
    for name, outcome, output in running.run_all(chosen, arguments.jobs, seconds_for):
        problem = verdicts.find_problem(outcome, expected.get(name))
        if problem is not None:
            problems.append(f"{name}: {problem}")
            print(f"=== {problems[-1]}\n{output}", flush=True)
        excused = outcome == "failed" and problem is None
        counts["failed as expected" if excused else outcome] += 1
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(*problems, summary, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
