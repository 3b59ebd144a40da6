import io
import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rpcbackends import training
from rpctest import dist_init
from tests.training.support import (
    Recorder,
    fails,
    outline,
    runner_for,
    shared_folder,
    steps,
)

two_ranks = dist_init(world_size=2)


@two_ranks
def test_the_order_of_events_on_each_rank(cluster, tmp_path):
    on_chief, everywhere = Recorder(), Recorder()
    everywhere.every_rank = True
    runner = runner_for(
        checkpoints=shared_folder(tmp_path), callbacks=[on_chief, everywhere]
    )
    runner.run(steps(1, checkpoint_every=1))
    middle = ["step", "validation", "checkpoint"]
    edges = ["begin", "end"] if cluster.rank == 0 else ["begin"]
    events = [f"{what}_{edge}" for what in middle for edge in edges]
    assert everywhere.events == ["trial_begin", *events, "trial_end"]
    assert on_chief.events == ([] if cluster.rank else everywhere.events)


@two_ranks
def test_a_failing_callback_raises_only_if_it_was_asked_for(cluster, tmp_path, caplog):
    folder = shared_folder(tmp_path)
    log = folder / "results.jsonl"
    log.mkdir(exist_ok=True)  # so that it cannot be written
    results = runner_for(checkpoints=folder).run(steps(2))
    if cluster.rank == 0:
        assert outline(results)[-1] == "terminate 2" and results[-2].metrics == {
            "loss": 4
        }
        assert "'training.JsonLinesLog' failed" in caplog.text
    recorder = Recorder()
    runner = runner_for(callbacks=[training.JsonLinesLog(log), recorder])
    fails(runner, steps(2), IsADirectoryError, "results.jsonl")
    assert recorder.events == ([] if cluster.rank else ["trial_end"])


@two_ranks
def test_the_shipped_callbacks_carry_on_after_a_resume(cluster, tmp_path):
    folder, screen = shared_folder(tmp_path), io.StringIO()
    for count in (1, 2):
        callbacks = [
            training.ProgressBar(4, file=screen, disable=False),
            training.TensorBoard(folder / "events"),
        ]
        runner = runner_for(checkpoints=folder, callbacks=callbacks)
        runner.run(steps(count, checkpoint_every=1))
        if (count, cluster.rank) == (1, 0):
            with open(folder / "results.jsonl", "a") as log:
                log.write('{"torn')
    if cluster.rank:
        return
    assert "4/4" in screen.getvalue() and "val_loss=4" in screen.getvalue()
    lines = (folder / "results.jsonl").read_text().splitlines()
    assert lines.pop(4) == '{"torn'
    kinds = [json.loads(line)["workload"]["kind"] for line in lines]
    assert kinds == ["train", "validate", "checkpoint", "terminate"] * 2
    events = EventAccumulator(str(folder / "events")).Reload()
    points = {
        t: [(p.step, p.value) for p in events.Scalars(t)] for t in ("loss", "val_loss")
    }
    assert points == {
        "loss": [(1, 0), (2, 1), (3, 2), (4, 3)],
        "val_loss": [(2, 2), (4, 4)],
    }
