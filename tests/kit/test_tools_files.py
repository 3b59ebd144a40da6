"""The files that a test's tools keep for themselves are no race of the test's."""

from pathlib import Path

from hypothesis import configuration, given, settings, strategies

from rpctest import dist_init
from tests.training.support import shared_folder


@dist_init(world_size=2, setup_rpc=False)
def test_every_rank_may_find_that_hypothesis_has_no_folder_yet(
    cluster, tmp_path, monkeypatch
):
    home, exists = shared_folder(tmp_path) / "hypothesis", Path.exists
    configuration.set_hypothesis_home_dir(home)
    monkeypatch.setattr(Path, "exists", lambda path: path != home and exists(path))
    drawn = []

    @settings(max_examples=10, deadline=None, database=None)
    @given(strategies.text())
    def draw(text):
        drawn.append(text)

    draw()
    assert drawn and home.is_dir()
