"""A folder belongs to one job at a time."""

import pytest

from rpcbackends.training import CheckpointError, CheckpointStore, claims
from rpcbackends.training.claims import Claim
from rpcbackends.training.folders import folder_at
from rpctest import dist_init
from tests.training.support import Scripted, fails, runner_for, saving


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    return folder_at(tmp_path if request.param == "disk" else f"memory://{tmp_path}")


def claim_from_another_host(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(claims, "_this_host", lambda: "elsewhere")
        claim = Claim(folder)
    claims._held_here.clear()
    return claim


def test_a_claim_that_is_renewed_keeps_others_out_until_released(folder, monkeypatch):
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(claims, "_has_ended", lambda _: False)
    first = claim_from_another_host(folder, monkeypatch)
    with pytest.raises(CheckpointError, match="in use by another job"):
        Claim(folder)
    first.check()
    first.release()
    Claim(folder).release()
    assert not folder.entries()


def test_a_silent_claim_expires_and_its_job_then_stops(folder, monkeypatch):
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 3600)
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0.1)
    stalled = claim_from_another_host(folder, monkeypatch)
    second = Claim(folder)
    with pytest.raises(CheckpointError, match="taken over"):
        stalled.check()
    stalled.release()
    second.check()
    second.release()


@dist_init(world_size=1)
def test_a_job_neither_starts_nor_commits_in_the_folder_of_another(tmp_path):
    def train(trial, batches):
        if batches.start:
            (tmp_path / claims.NAME).write_text('{"token": "another"}')
        return Scripted.train(trial, batches)

    other = Claim(folder_at(tmp_path))
    fails(runner_for(checkpoints=tmp_path), saving(2), CheckpointError, "in use")
    other.release()
    runner = runner_for(train=train, checkpoints=tmp_path)
    fails(runner, saving(2), CheckpointError, "taken over")
    assert CheckpointStore(tmp_path).latest().progress.step == 1
