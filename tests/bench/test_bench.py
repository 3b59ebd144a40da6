"""The benchmarks run and report. What they measure is not asserted here."""

import json

import pytest
import torch

from rpcbackends._bench import calls  # noqa: F401 (adds workloads)
from rpcbackends._bench import comparing, pytest_runs, workers, workloads
from rpcbackends.cli import main
from tests.launching import run_python


def bench(tmp_path, *arguments):
    report = tmp_path / "report.json"
    output = run_python("-m", "rpcbackends", "bench", *arguments, "--json", report)
    return output, json.loads(report.read_text())


@pytest.mark.skipif(not workers.has_tensorpipe(), reason="this torch has no TensorPipe")
def test_every_workload_runs_beside_tensorpipe(tmp_path):
    plot = tmp_path / "plot.png"
    backends = ["--backend=hybrid-compat", "--backend=tensorpipe"]
    output, report = bench(
        tmp_path, *backends, "--rounds=1", "--seconds=0.01", "--plot", plot
    )
    rows = {(row["workload"], row["backend"]): row for row in report["results"]}
    assert len(rows) == 2 * len(workloads.WORKLOADS)
    for name in workloads.WORKLOADS:
        ours, theirs = rows[name, "hybrid-compat"], rows[name, "tensorpipe"]
        assert ours["ratio"] == pytest.approx(ours["median_us"] / theirs["median_us"])
        assert name in output
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_every_part_of_the_scale_benchmark_runs(tmp_path):
    _, report = bench(tmp_path, "scale", "--backend=hybrid", "--size=0.05")
    parts = {name: len(rows) for name, rows in report.items() if type(rows) is list}
    assert parts == {
        "workers": 1,
        "hundreds": 4,
        "work": 3,
        "tensor": 1,
        "pressure": 1,
        "idle": 1,
    }


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("actors --mib=8", 5),
        ("pools", 3),
        ("models", 5),
        ("training", 5),
        ("kit --only=checks", 3),
    ],
)
def test_features_are_timed_beside_their_peers(tmp_path, arguments, count):
    output, report = bench(tmp_path, *arguments.split(), "--rounds=1")
    assert len(report["results"]) == count
    for row in report["results"]:
        assert row["ratio"] == pytest.approx(row["median_ms"] / row["its_median_ms"])
        assert row["workload"] in output


def test_a_timer_refuses_a_wrong_result():
    with pytest.raises(workers.MeasurementError, match="wrong result"):
        comparing.timer(lambda: 1, expected=2)()


def test_a_session_of_pytest_is_timed_only_if_it_passes():
    source = "def test_right(): pass\ndef test_wrong(): assert False"
    with pytest.raises(workers.MeasurementError, match="test_wrong"):
        pytest_runs.run_pytest(source)
    cases = pytest_runs.run_pytest(source, may_fail=True)
    assert [case.verdict for case in cases.values()] == ["passed", "failure"]


def test_a_wrong_result_stops_a_workload():
    class WrongRpc:
        @staticmethod
        def rpc_sync(to, function, args):
            return torch.zeros_like(*args)

    runtime = workloads.Runtime(WrongRpc, None, None)
    with pytest.raises(AssertionError), workloads.WORKLOADS["4KiB"](runtime):
        pass


@pytest.mark.parametrize("option", ["--backend", "--workload"])
def test_an_unknown_name_is_refused_with_the_known_ones(option):
    with pytest.raises(SystemExit, match="'absent' is not one of (hybrid|empty), "):
        main(["bench", option, "absent"])


def test_tensorpipe_has_no_variants():
    with pytest.raises(SystemExit, match="is not one of .* hybrid-compat"):
        main(["bench", "--backend", "tensorpipe-compat"])


def test_an_option_of_another_part_is_refused_not_dropped():
    with pytest.raises(SystemExit, match="--mib does not apply to `bench scale`"):
        main(["bench", "--mib", "8", "scale"])
