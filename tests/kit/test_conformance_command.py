"""`rpcbackends conformance`, as the author of a flawed backend meets it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from rpcbackends.cli import main
from rpctest.conformance import known
from tests.kit.backends import EXAMPLE, Conformance, register_backend

MARKUP = "<script>document.title = 'run'</script> & <b>"
FLAWED = f"""
import os
from tcp_transport import TcpTransport

class Flawed(TcpTransport):
    features = frozenset()

    def listen(self, endpoint, accept):
        self.is_doomed = "errors_arrive[d" in os.environ["PYTEST_CURRENT_TEST"]
        return super().listen(endpoint, accept)

    def close(self):
        if self.is_doomed:
            print({MARKUP!r})
            os.abort()
        super().close()
"""


def run_flawed(folder, known_failures, *arguments):
    """Run in a folder whose own pytest settings would wreck the run."""
    (folder / "conftest.py").write_text("raise SystemExit('conftest was loaded')")
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    (folder / "known.toml").write_text(known_failures)
    site = folder / "site"
    register_backend(site, "flawed", "flawed:Flawed")
    (site / "flawed.py").write_text(FLAWED)
    options = ["--backend=flawed", "--known-failures=known.toml", "--topic=faults"]
    return Conformance(folder, *options, *arguments, path=[site, EXAMPLE])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A run with every outcome, and its folder."""
    folder = tmp_path_factory.mktemp("mixed")
    known_failures = f"""
        [[failure]]
        cases = ["faults/errors_arrive[drop]", "faults/errors_arrive[reorder]"]
        reason = "{MARKUP}"
    """
    selection = "errors_arrive or callee_dies or frozen_worker"
    reports = ["--html=out/report.html", "--junit=junit.xml"]
    return run_flawed(folder, known_failures, "-k", selection, "-n2", *reports), folder


def test_every_outcome_is_told_apart(mixed):
    run, folder = mixed
    assert run.status == 1
    assert (run.report["version"], run.report["complete"]) == (1, True)
    results = {result["case"]: result for result in run.report["results"]}
    assert {case: result["outcome"] for case, result in results.items()} == {
        "errors_arrive[drop]": "known_failure",
        "errors_arrive[delay]": "failed",
        "errors_arrive[duplicate]": "failed",
        "errors_arrive[reorder]": "failed",
        "frozen_worker_answers_once_it_is_resumed": "passed",
        "undelivered_call_fails_when_its_callee_dies": "unsupported",
    }
    assert "SIGABRT" in results["errors_arrive[delay]"]["detail"]
    assert (
        "passed, but known.toml lists it" in results["errors_arrive[reorder]"]["detail"]
    )
    assert "faults  1 passed, 3 FAILED, 1 known, 1 unsupported" in run.output
    assert "FAILED flawed faults/errors_arrive[delay]\n" in run.output
    assert re.search(r"^\[6/6\] +\d+ s  1 passed, 3 FAILED", run.output, re.MULTILINE)
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite").attrib
    assert (suite["tests"], suite["failures"], suite["skipped"]) == ("6", "3", "2")


def test_the_html_report_escapes_what_it_quotes(mixed):
    page = (mixed[1] / "out/report.html").read_text()
    assert "SIGABRT" in page and "&lt;script&gt;" in page
    assert "<script" not in page and "<b>" not in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_html_report(mixed, tmp_path):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --disable-quic --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    address = (mixed[1] / "out/report.html").as_uri()
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", address]
    page = subprocess.check_output(command, text=True, timeout=120)
    assert "<title>rpcbackends conformance</title>" in page
    assert page.count("<details>") == 4 and "<script" not in page


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_an_entry_that_matches_nothing_fails_the_run(tmp_path, jobs):
    known_failures = """
        [[failure]]
        cases = ["faults/errors_arrive[drop]", "faults/long_gone"]
        reason = "it crashes"
    """
    run = run_flawed(tmp_path, known_failures, "-k", "frozen_worker", "-n", jobs)
    assert (run.status, run.outcomes) == (1, {"passed": 1})
    assert run.report["errors"] == ["known.toml: 'faults/long_gone' matches no case"]
    assert run.report["errors"][0] in run.output


def test_a_run_in_which_no_case_ran_fails(tmp_path):
    run = Conformance(tmp_path, "-n1", "--backend", "tensorpipe", "--topic", "streams")
    assert run.status == 1 and run.outcomes.keys() == {"unsupported"}
    assert "no case ran" in run.output


def test_stopping_early_is_on_record(tmp_path):
    run = run_flawed(tmp_path, "", "-k", "errors_arrive", "-x", "-n1")
    assert (run.status, run.outcomes) == (1, {"failed": 1})
    assert not run.report["complete"]


def test_ctrl_c_still_gives_a_report(tmp_path):
    command = "rpcbackends conformance --backend=grpc -n1 --json=report.json"
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        opening, progress = process.stdout.readline(), process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=120)[0].decode()
    assert opening.startswith(b"Checking grpc")
    assert re.match(rb"\[ *1/\d+\] +\d+ s  1 passed", progress)
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "= conformance =" in output and "Traceback" not in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["complete"] and len(report["results"]) >= 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[failure]", "line 1"),
        ("version = 2", "only version 1"),
        ("[[failures]]", "must consist of"),
        ("[[failure]]\ncases = ['a/b']", "needs `cases` and a `reason`"),
        ("[[failure]]\ncases = 'a/b'", "`cases` must be a list"),
        ("[[failure]]\ncase = ['a/b']", "unknown keys"),
        ("[[failure]]\ncases = ['a/b']\nreason = 'x'\nmodes = ['fast']", "'fast'"),
    ],
)
def test_a_bad_known_failures_file_is_refused(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(ValueError, match=f"known.toml: .*{message}"):
        known.load(tmp_path / "known.toml")


def test_a_known_failures_file_may_start_with_a_byte_order_mark(tmp_path):
    text = "[[failure]]\r\ncases = ['a/b']\r\nreason = 'é'\r\n"
    (tmp_path / "known.toml").write_text(text, "utf-8-sig")
    (failure,) = known.load(tmp_path / "known.toml")
    assert (failure.pattern, failure.reason) == ("a/b", "é")


def test_bad_arguments_are_refused_before_any_case_runs(tmp_path, capfd):
    assert main(["conformance", "--backend", "pigeon"]) != 0
    assert "unknown backend 'pigeon'" in capfd.readouterr().err
    with pytest.raises(SystemExit):
        main(["conformance", "--json", str(tmp_path)])
    assert "cannot write a file at" in capfd.readouterr().err


def test_without_pytest_it_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "xdist", None)
    assert main(["conformance"]) == 2
    assert "pip install '.[test]'" in capsys.readouterr().err
