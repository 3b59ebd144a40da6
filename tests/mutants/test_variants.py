"""Cheap checks that `make mutants` would still mean something."""

import ast
from pathlib import Path

import pytest

import rpctest
from rpcbackends.transports import backend_names
from tests.mutants import run, search_races
from tests.mutants.editing import PACKAGE, StaleVariantError, Variant, edited_source
from tests.mutants.races import RACES
from tests.mutants.variants import VARIANTS

CASES = Path(rpctest.__file__).parent / "conformance" / "cases"
SOURCE = """
class Counter:
    def add(self, amount):
        self.total += (
            amount  # formatting and comments do not matter
        )

    def undo(self, amount):
        self.total += -amount
"""
DOUBLES = Variant("doubles", "calls", "counter.py:Counter.add", "+= ", "+= 2 * ")


@pytest.fixture
def package(tmp_path):
    (tmp_path / "counter.py").write_text(SOURCE)
    return tmp_path


@pytest.mark.parametrize("variant", VARIANTS + RACES, ids=lambda variant: variant.name)
def test_variant_still_applies(variant):
    original = ast.unparse(ast.parse((PACKAGE / variant.file).read_text()))
    assert edited_source(variant) != original
    assert (CASES / f"test_{variant.topic}.py").exists()
    assert variant.backend in backend_names()


def test_names_are_distinct():
    assert len({variant.name for variant in VARIANTS}) == len(VARIANTS)


def test_edit_touches_only_its_function(package):
    edited = edited_source(DOUBLES, package)
    assert "self.total += 2 * amount" in edited
    assert "self.total += -amount" in edited


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"function": "moved.py:Counter.add"}, "file is gone"),
        ({"function": "counter.py:Counter.renamed"}, "renamed is defined 0 times"),
        ({"old": "-= "}, "occurs 0 times"),
        ({"old": "amount"}, "occurs 2 times"),
        ({"new": "+= self.renamed * "}, "nothing is called"),
        ({"new": "+= ("}, "does not parse"),
        ({"new": "+=  "}, "changes nothing"),
    ],
)
def test_stale_variant_is_an_error(package, change, complaint):
    with pytest.raises(StaleVariantError, match=complaint):
        edited_source(DOUBLES._replace(**change), package)


def test_python_imports_the_broken_copy():
    variant = next(v for v in VARIANTS if v.function.endswith("ShutdownVote.is_over"))
    program = (
        "from rpcbackends._protocol import vote; print(open(vote.__file__).read())"
    )
    with run.runtime_copy(variant) as folder:
        assert run.python(folder, "-c", program).stdout.strip() == edited_source(
            variant
        )


def test_suite_that_does_not_run_is_no_verdict():
    with run.runtime_copy() as folder, pytest.raises(run.NoVerdictError, match="typo"):
        run.run_suite(folder, "typo")


def test_the_search_for_races_reports_the_seed_of_a_catch():
    race = "fetch_that_overtakes_creation_is_forgotten"
    assert search_races.search([race], seeds=20)[race].startswith("seed ")
