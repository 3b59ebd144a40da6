"""The README's and the API reference's examples, and the manual against the tree."""

import re

import pytest

from tests.launching import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The kit's tests run the third.
CALL, TEST, _, MIGRATION = re.findall(
    r"```python\n(.*?)```", PAGES[0].read_text(), re.S
)


def test_readme_call(tmp_path):
    (tmp_path / "call.py").write_text(CALL)
    assert run_python(tmp_path / "call.py") == "tensor([2., 2.])\n"


def test_readme_test(pytester):
    pytester.makepyfile(TEST)
    pytester.runpytest_subprocess(timeout=240).assert_outcomes(passed=1)


def test_readme_migration():
    check = "from torch.distributed import rpc; print(rpc.rpc_sync.__module__)"
    assert run_python("-c", MIGRATION + check).startswith("rpcbackends.")


def test_the_architecture_lists_the_tree():
    page = (ROOT / "docs/architecture.md").read_text()
    listed = set(re.findall(r"`rpcbackends/([\w.]+)/?`", page))
    found = {path.name for path in (ROOT / "rpcbackends").glob("*")}
    assert listed == {name for name in found if "__" not in name} - {"py.typed"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [path for path in targets if not (page.parent / path).exists()] == []
