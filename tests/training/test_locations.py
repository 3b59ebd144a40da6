"""Where checkpoints and logs go: paths as people type them, URLs, and flaky storage."""

import contextlib
import errno
import itertools
import json
import logging
import shutil
from functools import partialmethod
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rpcbackends import training
from rpcbackends.training import CheckpointError, CheckpointStore
from rpcbackends.training.folders import LocalFolder
from rpctest import dist_init
from tests.training import s3
from tests.training.support import fails, outline, runner_for, saving, steps

one_rank = dist_init(world_size=1, timeout=120)


@one_rank
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    logs = [training.JsonLinesLog("~/log.jsonl"), training.TensorBoard("~/events")]
    runner_for(checkpoints="~/job", callbacks=logs).run(saving(1))
    assert {path.name for path in home.iterdir()} == {"job", "log.jsonl", "events"}
    assert training.Checkpoint.open("~/job/000001-step-1").progress.step == 1
    assert CheckpointStore(f"file://{home}/job").latest().path.is_relative_to(home)

    home.rename(tmp_path / "~")  # where the first release put it
    results = runner_for(checkpoints="~/job").run(saving(2))
    assert results[0].workload.step == 2 and "an old release put them" in caplog.text
    assert CheckpointStore("~/job").latest().path.is_relative_to(tmp_path / "~")


def test_a_url_that_would_be_misread_is_refused():
    with pytest.raises(ValueError, match="lost a slash"):
        CheckpointStore(Path("memory://bucket/job"))
    with pytest.raises(ValueError, match="neither a path nor a URL"):
        CheckpointStore(" memory://bucket/job")
    with pytest.raises(ValueError, match="as a pattern"):
        CheckpointStore("memory://bucket/job[1]")


@one_rank
def test_one_checkpoints_folder_is_never_a_fresh_start(tmp_path):
    written = runner_for(checkpoints=tmp_path / "job").run(saving(3))
    pruned, last = written[2].checkpoint.path, written[-2].checkpoint.path
    before = sorted(last.iterdir())
    for folder in (last, pruned, shutil.copytree(last, tmp_path / "best")):
        fails(runner_for(checkpoints=folder), saving(4), CheckpointError, "one checkp")
    assert sorted(last.iterdir()) == before and not pruned.exists()


@dist_init(world_size=2)
def test_a_folder_that_is_not_shared_is_refused_before_training(
    cluster, monkeypatch, tmp_path
):
    if cluster.rank == 1:  # as on a host with its own disk at that path
        monkeypatch.setattr(LocalFolder, "write", lambda *_, **__: None)
    runner = runner_for(checkpoints=tmp_path, train=lambda *_: pytest.fail("trained"))
    fails(runner, saving(1), CheckpointError, "every rank must share")


@one_rank
def test_an_error_while_reading_is_not_damage(tmp_path, monkeypatch, caplog):
    runner_for(checkpoints=tmp_path).run(saving(2))
    store = CheckpointStore(tmp_path)

    def flaky(folder, original, *arguments):
        if folder.name.endswith("step-2") and next(failures, None):
            raise OSError(errno.ESTALE, "Stale file handle")
        return original(folder, *arguments)

    for method in ("open", "entries"):
        original = getattr(LocalFolder, method)

        monkeypatch.setattr(LocalFolder, method, partialmethod(flaky, original))
        failures = itertools.repeat(True)
        fails(
            runner_for(checkpoints=store), saving(3), CheckpointError, "not read.*Stale"
        )
        failures = iter([True])
        assert store.latest().progress.step == 2
    assert caplog.messages == []


@one_rank
def test_damage_and_nan_show_without_logging(tmp_path, monkeypatch, capsys):
    runner_for(checkpoints=tmp_path).run(saving(2))
    (tmp_path / "000002-step-2" / "rank-0.json").write_text("")
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        runner_for(validate=lambda _: {"my": float("nan")}, checkpoints=tmp_path).run(
            saving(2)
        )
    shown = capsys.readouterr().err
    assert "000002-step-2 is damaged" in shown and "become null: my" in shown


class Cut(MemoryFileSystem):
    """An object store that takes so many changes, and then none, as after a crash."""

    protocol = "cut"
    changes_left = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("cut://"))

    def pipe_file(self, *arguments, **options):
        self._spend()
        super().pipe_file(*arguments, **options)

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self._spend()
        return super()._open(path, mode, **options)

    def cp_file(self, *arguments, **options):
        self._spend()
        super().cp_file(*arguments, **options)

    def rm_file(self, path):
        self._spend()
        super().rm_file(path)

    def _spend(self):
        if Cut.changes_left == 0:
            raise ConnectionError("cut off")
        if Cut.changes_left:
            Cut.changes_left -= 1


@one_rank
def test_at_a_url_a_crash_after_any_change_leaves_whole_checkpoints(caplog):
    def run(url):
        store = CheckpointStore(url, keep_last=1, keep_best=0)
        return runner_for(checkpoints=store, default_callbacks=False)

    fsspec.register_implementation("cut", Cut)
    for changes in range(100):
        url, Cut.changes_left = f"cut://job-{changes}", changes
        with contextlib.suppress(CheckpointError):
            (first := run(url)).run(saving(2))
        was_cut, Cut.changes_left = Cut.changes_left == 0, None
        answered = sum(result.checkpoint is not None for result in first.results)
        results = run(url).run(saving(3))
        assert results[0].workload.step > answered
        assert results[-3].metrics == {"loss": 6}
        assert len(Cut().find(url)) == 3 and "damaged" not in caplog.text
        if not was_cut:
            break
    assert 15 < changes < 99


@one_rank
def test_a_log_catches_up_after_an_upload_has_failed(caplog):
    def train(trial, batches):
        Cut.changes_left = None if batches.start else 0
        return [{}, {}]

    fsspec.register_implementation("cut", Cut)
    log = training.JsonLinesLog("cut://logs/results.jsonl")
    results = runner_for(train=train, callbacks=[log]).run(steps(2))
    assert "Could not upload a log" in caplog.text
    assert len(Cut().cat_file("logs/results.jsonl").splitlines()) == len(results) == 5


@s3.needs_s3
@dist_init(world_size=2, timeout=300, check_leaks=False)  # fsspec keeps its threads
def test_a_job_and_its_logs_on_s3(cluster, tmp_path, monkeypatch, caplog):
    for name, value in s3.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    url = f"s3://{s3.BUCKET}/my job"

    def runner(url=url, **changes):
        given = {"storage_options": {**options, **changes}}
        board = training.TensorBoard(f"{url}/events", **given)
        store = CheckpointStore(url, keep_best=0, **given)
        return runner_for(checkpoints=store, callbacks=[board])

    with contextlib.ExitStack() as stack:
        if cluster.rank == 0:
            cluster.post("options", stack.enter_context(s3.server(tmp_path)))
        options = cluster.wait("options")
        system = fsspec.filesystem("s3", use_listings_cache=False, **options)

        runner().run(saving(3))
        if cluster.rank == 0:
            system.pipe_file(f"{url}/000003-step-3/rank-1.json", b"damaged")
        results = runner().run(saving(4))
        fails(runner(secret="wrong"), saving(5), CheckpointError, "Could not read")
        fails(runner("s3://absent/job"), saving(5), CheckpointError, "no bucket")
        fails(runner(f"{url}/000005-step-4/"), saving(5), CheckpointError, "one checkp")
        if cluster.rank:
            return
        assert outline(results)[0] == "train 3" and results[-3].metrics == {"loss": 8}
        (warning,) = caplog.messages
        assert f"{url}/000003-step-3 is damaged" in warning
        assert results[-2].checkpoint.load(1)["trial"]["total"] == 8
        system.get(url, copy := tmp_path / "copy", recursive=True)

    assert sorted({f.relative_to(copy).parts[0] for f in copy.rglob("*.*")}) == [
        *("000003-step-3", "000004-step-3", "000005-step-4", "events", "results.jsonl")
    ]
    assert CheckpointStore(copy).latest().id == results[-2].checkpoint.id
    log = (copy / "results.jsonl").read_text()
    logged = [json.loads(line)["workload"]["step"] for line in log.splitlines()]
    assert logged == [1] * 3 + [2] * 3 + [3] * 7 + [4] * 4 and s3.SECRET not in log
    events = EventAccumulator(str(copy / "events")).Reload()
    assert [point.step for point in events.Scalars("loss")] == [*range(1, 9)]
