"""The manual's lost update is found, and its fix holds."""

import re

from tests.kit.reports import run_module
from tests.launching import ROOT
from tests.simulation.test_collectives import pytestmark as needs_groups

PAGE = (ROOT / "docs/simulating.md").read_text()
BROKEN, FIX = re.findall(r"```python\n(.*?)```", PAGE, re.S)
COLLECTIVES = (ROOT / "docs/simulating-collectives.md").read_text()
SWAP, BATCHED = re.findall(r"```python\n(.*?)```", COLLECTIVES, re.S)
SIMULATED = "--rpc-backend=simulated"


def test_the_search_finds_the_lost_update(tmp_path):
    session = run_module(tmp_path, BROKEN, SIMULATED, "--rpc-seeds=100")
    report = session.failure("test_counter[simulated]")
    assert "assert 1 == 2" in report
    assert re.search(
        r"^\* .* rank 0 .* in increment .*: COUNT = seen \+ 1", report, re.M
    )


def test_the_fix_holds(tmp_path):
    session = run_module(tmp_path, BROKEN + FIX, SIMULATED, "--rpc-seeds=12")
    session.assert_passed("test_counter[simulated]")


@needs_groups
def test_the_swap_passes_on_gloo_and_only_its_fix_by_nccls_rules(tmp_path):
    fixed = (SWAP + BATCHED).replace("swap(", "batched_swap(")
    backends = "--rpc-backend=hybrid", SIMULATED, "--rpc-collective-rules=nccl"
    session = run_module(tmp_path, SWAP + fixed, *backends, "--rpc-seeds=12")
    session.assert_passed("test_swap")
    assert "waits in each send for its receive" in session.failure(
        "test_swap[simulated]"
    )
    session.assert_passed("test_batched_swap[simulated]")
