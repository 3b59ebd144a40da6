import json
import re

from tests.launching import ROOT, run_python


def test_cartpole_is_learnt_though_an_actor_is_killed():
    path = ROOT / "examples/cartpole.py"
    output = run_python(path, timeout=600)
    assert len(path.read_text().splitlines()) < 100
    assert "replacing worker1" in output
    assert int(re.search(r"mean return (\d+) over 100 games", output)[1]) >= 195


def test_tokens_stream_to_callers_of_whom_one_cancels():
    output = run_python(ROOT / "examples/token_streams.py", timeout=600)
    assert sorted(re.findall(r"^(\d+) tokens: ", output, re.M)) == ["24", "24", "3"]
    assert output.count("[worker0] finished") == 2
    assert "[worker0] cancelled 'A remote call is'" in output


def test_the_benchmark_runs(tmp_path):
    report = tmp_path / "actors.json"
    options = "--rounds=1", "--mib=8", f"--json={report}"
    run_python("-m", "rpcbackends", "bench", "actors", *options)
    rows = json.loads(report.read_text())["results"]
    assert {row["workload"] for row in rows} == {"actor", "stream", "broadcast"}


def test_the_benchmark_of_pools_runs():
    options = "--rounds=1", "--only=tensors", "--only=spawn"
    output = run_python("-m", "rpcbackends", "bench", "pools", *options)
    assert "ProcessPoolExecutor" in output and "spawn(8)" in output
