"""The order of workloads, their results, and the ways in which a run ends."""

import gc
import json
import os
import signal
from datetime import timedelta

import pytest

from rpcbackends import rpc, training
from rpcbackends.errors import WorkerLostError
from rpcbackends.training import ExitReason, Workload
from rpctest import dist_init
from tests.training.support import (
    Recorder,
    Scripted,
    fails,
    outline,
    runner_for,
    shared_folder,
    steps,
)

two_ranks = dist_init(world_size=2)


@two_ranks
def test_every_rank_works_and_the_chief_alone_answers(cluster):
    seen = []

    def train(trial, batches):
        seen.append(batches)
        return Scripted.train(trial, batches)

    results = runner_for(train=train).run(steps(3, validate_every=2))
    assert seen == [range(2), range(2, 4), range(4, 6)]
    if cluster.rank:
        assert results == []
        return
    assert outline(results) == [
        *("train 1", "train 2", "validate 2", "train 3", "validate 3", "terminate 3")
    ]
    times = [time for result in results for time in (result.start, result.end)]
    assert times == sorted(times) and times[0].utcoffset() == timedelta(0)
    assert {result.exit_reason for result in results} == {None}
    written = json.loads(results[1].to_json())
    assert written["workload"]["kind"] == "train" and written["metrics"] == {
        "loss": 2.5
    }


@two_ranks
def test_each_rule_of_the_sequence():
    first = Workload("train", 1, 0, 2)
    for workloads, text in [
        ([Workload("checkpoint", 0, 0)], "first workload cannot be a checkpoint"),
        ([Workload("train", 2, 0, 2)], "step 2, but 1 was expected"),
        ([first, Workload("train", 1, 2, 2)], "step 1, but 2 was expected"),
        ([first, Workload("validate", 2, 2)], "step 2, but 1 was expected"),
        ([first, Workload("train", 2, 3, 2)], "batches_done 3, but 2 was"),
        ([first, Workload("validate", 1, 2, trial_id="b")], "trial_id 'b', but ''"),
        ([first, Workload("validate", 1, 2, experiment_id="b")], "experiment_id 'b'"),
        ([first, "validate"], "Expected a Workload"),
    ]:
        fails(runner_for(), workloads, training.SequenceError, text)


@two_ranks
def test_a_generator_decides_from_the_results(cluster):
    def until_the_loss_is_four():
        yield Workload("validate", 0, 0)
        while runner.results[-1].metrics["loss"] < 4:
            progress = runner.progress
            yield Workload("train", progress.step + 1, progress.batches_done, 2)
            yield Workload("validate", progress.step + 1, progress.batches_done + 2)

    runner = runner_for()
    results = runner.run(until_the_loss_is_four())
    assert cluster.rank or outline(results)[-2:] == ["validate 2", "terminate 2"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("how", ["request", "sigterm"])
@two_ranks
def test_any_rank_can_stop_the_job_at_a_checkpoint(cluster, tmp_path, rank, how):
    def train(trial, batches):
        if batches.start == 2 and how == "request":
            trial.request_stop()
        elif batches.start == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            cluster.wait_until(lambda: trial.stop_requested, "the signal's handler")
        return Scripted.train(trial, batches)

    folder, handler = shared_folder(tmp_path), signal.getsignal(signal.SIGTERM)
    stopped = runner_for(rank, train, checkpoints=folder).run(steps(3))
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = runner_for(checkpoints=folder).run(steps(3))
    if cluster.rank == 0:
        assert outline(stopped)[2:] == ["train 2", "checkpoint 2", "terminate 2"]
        assert {r.exit_reason for r in stopped[2:]} == {ExitReason.USER_CANCELLED}
        assert outline(resumed) == [
            "validate 2",
            "train 3",
            "validate 3",
            "terminate 3",
        ]
        assert resumed[2].metrics == {"loss": 6}


@two_ranks
def test_invalid_hyperparameters_beat_a_stop_and_skip_the_rest(cluster, tmp_path):
    def train(trial, batches):
        trial.request_stop()
        if cluster.rank == 1:
            raise training.InvalidHyperparameters("too deep")
        return Scripted.train(trial, batches)

    def refuse():
        raise training.InvalidHyperparameters("too wide")

    folder, recorder = shared_folder(tmp_path), Recorder()
    late = runner_for(None, train, checkpoints=folder, callbacks=[recorder]).run(
        steps(2)
    )
    early = training.Runner(refuse if cluster.rank else Scripted).run(steps(2))
    if cluster.rank == 0:
        assert outline(late) == ["train 1"] and "too deep" in late[0].detail
        assert early[0].workload is None and "too wide" in early[0].detail
        reasons = [result.exit_reason for result in late + early]
        assert reasons == [ExitReason.INVALID_HYPERPARAMETERS] * 2
        assert recorder.events == ["trial_begin", "step_begin", "trial_end"]
        assert training.CheckpointStore(folder).latest() is None


@two_ranks
def test_an_error_keeps_its_type_and_does_not_wait_for_other_ranks(cluster):
    def train(trial, batches):
        if cluster.rank == 1:
            raise ZeroDivisionError("on purpose")
        cluster.wait("worker1 has left the run")

    fails(runner_for(train=train), steps(1), ZeroDivisionError, "on purpose")
    cluster.post(f"worker{cluster.rank} has left the run")


@pytest.mark.parametrize("rank", [0, 1])
@two_ranks
def test_a_deadline_ends_the_run_and_names_the_late_rank(cluster, rank):
    runner = runner_for(rank, train=lambda *_: cluster.wait("over"))
    text = rf"worker{rank}.* did not finish train \(step 1\) within 1 s"
    fails(runner, steps(1, timeout=1), training.WorkloadTimeoutError, text)
    if cluster.rank != rank:
        cluster.post("over")


@pytest.mark.parametrize(("rank", "absent"), [(0, "worker1"), (1, "The chief")])
@two_ranks
def test_a_rank_that_never_starts_is_named(cluster, rank, absent):
    if cluster.rank == rank:
        with pytest.raises(training.WorkloadTimeoutError, match=f"{absent} did not"):
            runner_for(start_timeout=0.5).run(steps(1))
    cluster.barrier()


@dist_init(world_size=1)
def test_ctrl_c_on_the_chief_logs_no_other_error(cluster, caplog):
    def train(trial, batches):
        signal.raise_signal(signal.SIGINT)  # on this thread, so the chief is not woken
        while True:
            yield from Scripted.train(trial, batches)

    with pytest.raises(KeyboardInterrupt):
        runner_for(0, train).run(training.schedule(1, 10**8, checkpoint_every=None))
    gc.collect()
    rpc.shutdown()
    assert "has left the run" not in caplog.text


@dist_init(world_size=1)
def test_a_run_waits_for_the_batch_that_ctrl_c_left_behind(cluster, caplog):
    events = []

    def interrupted(trial, batches):
        signal.raise_signal(signal.SIGINT)
        cluster.wait_until(lambda: "earlier run" in caplog.text, "the next run")
        events.append("the old batch ends")
        yield {}

    def later(trial, batches):
        events.append("the new run trains")
        return Scripted.train(trial, batches)

    with pytest.raises(KeyboardInterrupt):
        runner_for(0, interrupted).run(steps(1))
    runner_for(0, later).run(steps(1))
    assert events == ["the old batch ends", "the new run trains"]


@two_ranks
def test_ctrl_c_on_another_rank_ends_the_run(cluster):
    def train(trial, batches):
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            yield from Scripted.train(trial, batches)

    runner = runner_for(1, train)
    expected = KeyboardInterrupt if cluster.rank else training.TrainingError
    with pytest.raises(expected):
        runner.run(training.schedule(1, 10**8, checkpoint_every=None))
    assert cluster.rank or "worker1 has left the run" in runner.results[-1].detail


@pytest.mark.parametrize("victim", [0, 1])
@dist_init(world_size=3)
def test_a_death_ends_the_run_on_every_rank(cluster, victim):
    runner = runner_for(victim, train=lambda *_: cluster.kill(victim))
    told_by_chief = victim != 0 and cluster.rank != 0
    expected = training.TrainingError if told_by_chief else WorkerLostError
    with pytest.raises(expected, match=f"worker{victim}"):
        runner.run(steps(1))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Workload("rest", 1, 0), "Unknown kind of workload 'rest'"),
        (lambda: Workload("train", 1, 0), "batches must be at least 1"),
        (lambda: Workload("validate", 1, 0, 5), "has no batches"),
        (lambda: Workload("validate", 1, 0, timeout=0), "timeout must be positive"),
        (lambda: training.schedule(0, 1), "steps must be"),
        (lambda: training.schedule(1, 1, validate_every=0), "validate_every must"),
        (lambda: training.Runner(Scripted()), "the trial's class"),
        (lambda: training.Runner(Scripted, non_finite="keep"), "must be one of"),
        (lambda: training.Runner(Scripted, callbacks=[Recorder]), "a Callback"),
        (lambda: training.CheckpointStore("x", keep_last=0), "keep_last must be"),
    ],
)
def test_bad_arguments_are_named(make, text):
    with pytest.raises((TypeError, ValueError), match=text):
        make()
