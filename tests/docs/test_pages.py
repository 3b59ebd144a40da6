"""The README's and the API reference's examples, and the manual against the tree."""

import dataclasses
import re

import pytest

from rpcbackends import errors, rpc
from tests.launching import ROOT, python_in, run_python
from tests.ranks import on_rank_zero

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


@on_rank_zero()
def test_api_examples():
    exec(python_in("api.md"), names := {})
    names.clear()  # which its signal handler would keep


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    options = [field.name for field in dataclasses.fields(rpc.RpcBackendOptions)]
    names = [*rpc.__all__, *errors.__all__, *options]
    assert [name for name in names if f"`{name}" not in page] == []


def test_the_architecture_lists_the_tree():
    page = (ROOT / "docs/architecture.md").read_text()
    listed = set(re.findall(r"`rpcbackends/([\w.]+)/?`", page))
    found = {path.name for path in (ROOT / "rpcbackends").glob("*")}
    assert listed == {name for name in found if "__" not in name} - {"py.typed"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [path for path in targets if not (page.parent / path).exists()] == []
