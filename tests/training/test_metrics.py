"""Each rule for metrics. The faulty ones come from a rank that is not the chief."""

import json
import math

import numpy as np
import pytest
import torch

from rpcbackends.training import (
    ExitReason,
    InvalidHyperparameters,
    MetricError,
    Objective,
)
from rpctest import dist_init
from tests.training.support import Recorder, fails, runner_for, steps

two_ranks = dist_init(world_size=2)


def validation_of(metrics, **options):
    return runner_for(validate=lambda _: metrics, **options)


@two_ranks
def test_faulty_batches_are_refused_before_any_callback(cluster):
    for reported, text in [
        ([{"a": 1}], "each of 2 batches, but reported 1"),
        ([], "each of 2 batches, but reported 0"),
        ([{"a": 1}] * 5, "each of 2 batches, but reported more"),
        ([{"a": 1}, {"b": 1}], r"\['b'\] for batch 1, but \['a'\] for batch 0"),
        ({"a": 1}, "one dict for each batch"),
        ([1.0, 2.0], "worker1 for batch 0 must be a dict, not float"),
        ([{"a": 1}, {"a": None}], "batch 1: 'a' is None"),
        ([{"a": {"b": [1, None]}}] * 2, r"'a.b\[1\]' is None"),
        ([{"a": {1}}] * 2, "'a' is a set"),
        ([{"a": torch.tensor(1j)}] * 2, "'a' is a complex"),
        ([{"a": {2: 1}}] * 2, "the name 'a.2' is not a string"),
        ([{"examples": -1}] * 2, "'examples' must be a count"),
    ]:
        recorder = Recorder()
        runner = runner_for(1, lambda *_, r=reported: r, callbacks=[recorder])
        fails(runner, steps(1), MetricError, text)
        assert "step_end" not in recorder.events


@two_ranks
def test_some_rank_must_report():
    fails(runner_for(train=lambda *_: None), steps(1), MetricError, "No rank reported")
    fails(validation_of(None), steps(1), MetricError, "No rank reported")


@two_ranks
def test_the_objective_is_present_real_and_finite(cluster):
    for metrics, text in [
        ({"b": 1, "a": 2}, r"lacks the objective 'loss'; it has \['a', 'b'\]"),
        ({"loss": True}, "must be a real scalar, not True"),
        ({"loss": "low"}, "must be a real scalar"),
        ({"loss": torch.ones(1)}, "must be a real scalar"),
        ({"loss": math.nan}, "'loss' is nan"),
        ({"loss": np.float32("inf")}, "'loss' is inf"),
    ]:
        fails(validation_of(metrics, objective="loss"), steps(1), MetricError, text)
    lenient = Objective("loss", non_finite="invalid")
    diverged = {"loss": math.nan, "accuracy": 0.1}
    results = validation_of(diverged, objective=lenient).run(steps(2))
    assert cluster.rank or results[-1].exit_reason is ExitReason.INVALID_HYPERPARAMETERS
    assert cluster.rank or results[-1].metrics == {"loss": None, "accuracy": 0.1}


@two_ranks
def test_invalid_hyperparameters_keep_their_metrics(cluster):
    def train(trial, batches):
        yield {"loss": 1e9}
        raise InvalidHyperparameters("diverged")

    def validate(trial):
        raise InvalidHyperparameters("too slow", metrics={"ms": torch.tensor(90)})

    in_training = runner_for(1, train).run(steps(2))
    in_validation = runner_for(1, validate=validate).run(steps(2))
    if cluster.rank == 0:
        (result,) = in_training
        assert [result.metrics] == result.batch_metrics == [{"loss": 1e9}]
        assert in_validation[-1].metrics == {"ms": 90}
        assert in_validation[-1].exit_reason is ExitReason.INVALID_HYPERPARAMETERS


@two_ranks
def test_values_become_json_and_the_original_is_untouched(cluster, caplog):
    metrics = {
        "half": torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True),
        "numpy": (np.float16(2), np.int64(3), np.eye(2), np.bool_(True)),
        "nested": {"odd": torch.tensor([1, math.nan, -math.inf]), "raw": bytearray(1)},
        "image": b"\x89PNG",
        "note": "fine",
    }
    keys = list(metrics), list(metrics["nested"])
    results = validation_of(metrics).run(steps(3))
    assert (list(metrics), list(metrics["nested"])) == keys
    if cluster.rank == 0:
        expected = {
            "half": 0.5,
            "numpy": [2, 3, [[1, 0], [0, 1]], True],
            "nested": {"odd": [1, None, None]},
            "note": "fine",
        }
        assert (
            results[1].metrics
            == json.loads(results[1].to_json())["metrics"]
            == expected
        )
        assert caplog.messages == [
            "These metrics are bytes, and are dropped: image, nested.raw",
            "These metrics are not finite, and become null: nested.odd[]",
        ]


@two_ranks
def test_non_finite_values_can_be_refused():
    batches = [{"deep": {"x": [1.0, 2.0]}}, {"deep": {"x": [1.0, math.inf]}}]
    runner = runner_for(1, lambda *_: batches, non_finite="raise")
    fails(runner, steps(1), MetricError, r"not finite: {'deep.x\[\]': inf}")


@dist_init(world_size=4)
def test_means_are_weighted_by_examples(cluster):
    by_rank = [
        None,  # the chief need not report
        [{"x": 1, "examples": 1}, {"x": 2, "examples": 2}],
        [{"x": 5, "examples": 3, "own": 7}, {"x": 8, "examples": 2, "own": 12}],
        [{"x": math.nan, "examples": 0}] * 2,
    ]
    validation = [
        {"v": [0, 10], "who": "a"},
        {"v": [4, 2], "who": "b", "examples": 3},
        None,
        None,
    ]
    results = runner_for(
        train=lambda *_: by_rank[cluster.rank],
        validate=lambda _: validation[cluster.rank],
    ).run(steps(1))
    if cluster.rank == 0:
        assert results[0].batch_metrics == [
            {"x": 4, "examples": 4, "own": 7},
            {"x": 5, "examples": 4, "own": 12},
        ]
        assert results[0].metrics == {"x": 4.5, "examples": 8, "own": pytest.approx(9)}
        assert results[1].metrics == {"v": [3, 4], "who": None, "examples": 3}
