"""Every code block of the manual runs, by the rules in runner.py."""

import pytest

from tests.docs.pages import PAGES, blocks_of, name_of
from tests.docs.runner import run_page


@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p)], ids=name_of)
def test_page(page, tmp_path):
    run_page(page, tmp_path)
