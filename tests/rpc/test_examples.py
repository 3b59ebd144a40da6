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
