"""A search on several cores says what one core would. These tests need no torch."""

import re
import sys
from types import SimpleNamespace

import psutil
import pytest

from rpctest.simulation.search import crew
from tests.kit.reports import run_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks")

SOURCE = """
import pathlib, tempfile

alone = dist_init(world_size=1, setup_rpc=False)

@alone
def test_several_seeds_fail(cluster):
    if cluster.seed == 3:  # it ends long after the later ones
        sum(range(30_000_000))
    assert cluster.seed < 3

@alone
def test_own_files(cluster, tmp_path):
    cluster.post(f"server {os.getppid()}")
    (tmp_path / "made once").mkdir()
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "file").touch()

@alone
def test_shared_file(cluster):
    if cluster.seed >= 2:
        with open("shared", "w") as file:
            file.write(str(cluster.seed))
        sum(range(1_000_000))
        assert pathlib.Path("shared").read_text() == str(cluster.seed)

@alone
def test_late_skip(cluster):
    if cluster.seed:
        pytest.skip("only some schedules get here")
"""
SEEDS = 12


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    options = "--rpc-backend=simulated", f"--rpc-seeds={SEEDS}", "--rpc-jobs=3"
    folder = tmp_path_factory.mktemp("cores")
    return run_module(folder, SOURCE, *options, "--rpc-trace=traces", "--rpc-no-shrink")


def servers(session):
    traces = [path.read_text() for path in session.folder.glob("traces/test_own*")]
    return [int(re.search(r"posts 'server (\d+)'", trace)[1]) for trace in traces]


def test_the_lowest_failing_seed_is_reported(session):
    report = session.failure("test_several_seeds_fail[simulated]")
    assert "assert 3 < 3" in report and "--rpc-seed 3" in report


def test_each_seed_runs_once_with_a_folder_of_its_own(session):
    session.assert_passed("test_own_files[simulated]")
    session.assert_passed("test_late_skip[simulated]")
    assert len(servers(session)) == SEEDS and len(set(servers(session))) == 3
    assert f"seeds simulated: {4 + 3 * SEEDS};" in session.output


def test_seeds_that_share_a_file_run_one_at_a_time(session):
    session.assert_passed("test_shared_file[simulated]")
    assert re.search(r"ran on one core: 1, .* such as .*/shared\n", session.output)


def test_no_server_outlives_the_session(session):
    assert not any(map(psutil.pid_exists, servers(session)))


@pytest.mark.parametrize(
    ("options", "workers", "jobs"),
    [
        ({}, 1, 8),
        ({}, 3, 2),
        ({}, 16, 1),
        ({"rpc_jobs": 3}, 16, 3),
        ({"usepdb": True}, 1, 1),
        ({"rpc_debug_rank": 0}, 1, 1),
        ({"capture": "no"}, 1, 1),
    ],
)
def test_xdists_workers_share_the_cores(monkeypatch, options, workers, jobs):
    monkeypatch.setattr(crew, "usable_cores", lambda: 8)
    config = SimpleNamespace(
        getoption=({"capture": "fd"} | options).get,
        workerinput={"workercount": workers},
    )
    assert crew.count_jobs(config) == jobs
