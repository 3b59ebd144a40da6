"""The kit beside other pytest plugins, all loaded at once."""

import json
import subprocess
import sys

import pytest

from tests.kit.reports import run_module

CONFTEST = """
import pytest

def note(event):
    with open("events", "a") as events:
        print(event, file=events)

def pytest_sessionstart(session):
    session.outcomes = {}
    note("start")

def pytest_collection_finish():
    note("collected")

def pytest_runtest_logreport(report):
    if report.when == "call":
        note(f"report {report.nodeid}")

def pytest_sessionfinish():
    note("finish")

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    item.session.outcomes[report.when] = report.outcome
    return report
"""
SOURCE = """
import asyncio, random
import pytest_asyncio
from hypothesis import assume, given, settings, strategies as st
import measured

def gather(cluster, flag, value):
    cluster.post(f"{flag} {cluster.rank}", value)
    return [cluster.wait(f"{flag} {rank}") for rank in range(cluster.world_size)]

@pytest.fixture
def checks_reports(request):
    yield
    assert request.session.outcomes == {"setup": "passed", "call": "passed"}

@plain
def test_hooks(checks_reports, cluster):
    measured.branch(cluster.rank)

@pytest.mark.flaky(reruns=2)
@plain
def test_flaky(cluster):
    if cluster.rank == 1:
        with open("attempts", "a") as attempts:
            attempts.write("x")
        assert os.path.getsize("attempts") == 2

@pytest_asyncio.fixture
async def loop():
    yield asyncio.get_running_loop()

@pytest_asyncio.fixture(scope="module")
async def shared_pid():
    return os.getpid()

@pytest.mark.asyncio
@plain
async def test_async(cluster, loop, shared_pid):
    await asyncio.to_thread(cluster.barrier)
    assert loop is asyncio.get_running_loop() and shared_pid != os.getpid()

@pytest.mark.asyncio(loop_scope="module")
@plain
async def test_async_failure(cluster):
    await asyncio.sleep(0)
    assert cluster.rank != 2

@plain
def test_mock(mocker, session_mocker):
    mocker.patch("os.getlogin", return_value="mocked")
    session_mocker.patch("os.ctermid", return_value="too")
    assert (os.getlogin(), os.ctermid()) == ("mocked", "too")

@pytest.mark.parametrize("drawn", [random.getrandbits(30)])
@plain
def test_random_id(drawn, request, cluster):
    assert cluster.seed == request.config.option.randomly_seed

def nap():
    time.sleep(600)

@pytest.mark.timeout(5)
@plain
def test_timeout(cluster):
    nap() if cluster.rank == 1 else cluster.barrier()

SEEN = []

@pytest.mark.filterwarnings("error::hypothesis.errors.HypothesisDeprecationWarning")
@plain
@settings(max_examples=30, derandomize=False)
@given(numbers=st.lists(st.integers()))
def test_same_examples(cluster, numbers):
    assume(cluster.rank != 1 or len(numbers) != 2)
    if len(numbers) != 2:
        SEEN.append(numbers)
        assert gather(cluster, len(SEEN), numbers) == [numbers] * 3

@plain
@settings(derandomize=False)
@given(number=st.integers(0, 10**6))
def test_shrinks(cluster, number):
    SEEN.append(number)
    assert gather(cluster, len(SEEN), number) == [number] * 3
    assert cluster.rank != 2 or number < 1234
    cluster.barrier()

@plain
def test_one_rank_alone(cluster):
    @settings(max_examples=5, database=None, deadline=None)
    @given(st.integers())
    def draw(number):
        SEEN.append(number)

    if cluster.rank == 0:
        draw()
        cluster.post("drawn", len(SEEN))
    assert cluster.wait("drawn") == 5

@plain
@given(data=st.data())
def test_draws_diverge(cluster, data):
    data.draw(st.booleans())
    assert cluster.rank != 1, "between draws"
    data.draw(st.booleans())
"""
MEASURED = """
def branch(rank):
    if rank == 2:
        return "only in rank 2"
    if rank == 9:
        return "never"
"""
PLUGINS = [
    "asyncio",
    "cov",
    "mock",
    "randomly",
    "reportlog",
    "rerunfailures",
    "timeout",
    "hypothesis",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "measured.py").write_text(MEASURED)
    options = ["--report-log=log.jsonl", "--cov=measured", "--cov-report=json"]
    return run_module(folder, SOURCE, *options, "--timeout=300", environment={})


def test_they_were_all_loaded_and_raised_no_warning_about_threads(run):
    (header,) = (line for line in run.output.splitlines() if line.startswith("plugins"))
    assert [name for name in PLUGINS if f" {name}-" not in header] == []
    assert "started threads" not in run.output


@pytest.mark.parametrize("test", ["hooks", "async", "mock"])
def test_fixtures_and_hooks_of_plugins_work_in_the_ranks(run, test):
    run.assert_passed(f"test_{test}")


def test_an_async_test_really_runs(run):
    assert run.failure("test_async_failure").startswith("rank 2 failed: assert 2 != 2")


def test_a_rerun_gets_new_ranks_and_does_not_repeat_inside_them(run):
    run.assert_passed("test_flaky")
    assert (run.folder / "attempts").read_text() == "xx"


def test_the_ranks_have_pytest_randomlys_seed(run):
    (name,) = (name for name in run.cases if name.startswith("test_random_id"))
    run.assert_passed(name)


def test_the_sessions_hooks_run_once(run):
    events = (run.folder / "events").read_text().splitlines()
    reports = [event for event in events if event.startswith("report")]
    assert events == ["start", "collected", *reports, "finish"]
    assert len(reports) == len(run.cases) + 1  # one is rerun


def test_report_files_are_written_once(run):
    lines = (run.folder / "log.jsonl").read_text().splitlines()
    kinds = [json.loads(line)["$report_type"] for line in lines]
    assert kinds[0] == "SessionStart" and kinds.count("SessionStart") == 1
    coverage = json.loads((run.folder / "coverage.json").read_text())
    assert coverage["files"]["measured.py"]["missing_lines"] == [6]


def test_pytest_timeout_shows_the_ranks_stacks(run):
    report = run.failure("test_timeout")
    assert report.startswith("the test hung: Timeout")
    assert "rank 0 waits at cluster.barrier()" in report
    assert "in nap" in report.partition("Stacks of rank 1")[2]


def test_a_timeout_that_kills_pytest_still_shows_the_ranks_stacks(write_tests):
    write_tests("""
        time.sleep(6)  # the server's warm-up must not count

        @plain
        def test_stuck_here():
            time.sleep(600)
        """)
    options = ["-p", "pytest_timeout", "--timeout=5", "--timeout-method=thread"]
    errors = subprocess.run(
        [sys.executable, "-m", "pytest", *options], capture_output=True, text=True
    ).stderr
    for rank in range(3):
        stacks = errors.partition(f"Stacks of rank {rank}, when pytest was ended")[2]
        assert "in test_stuck_here" in stacks.partition("Stacks of")[0]


@pytest.mark.parametrize("test", ["same_examples", "one_rank_alone"])
def test_ranks_get_the_same_hypothesis_examples(run, test):
    run.assert_passed(f"test_{test}")


def test_a_failure_on_one_rank_is_shrunk_by_all(run):
    report = run.failure("test_shrinks")
    assert report.startswith("rank 2 failed: assert (2 != 2 or 1234 < 1234)")
    assert "ranks 0, 1 stopped: the example failed on rank 2" in report


def test_a_failure_that_cannot_be_shrunk_says_so(run):
    report = run.failure("test_draws_diverge")
    assert report.startswith("rank 1 failed") and "between draws" in report
    assert "was not shrunk" in report
