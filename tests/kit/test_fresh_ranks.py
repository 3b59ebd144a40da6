"""Warm ranks hide nothing that fresh processes would show."""

import re
import sys

import pytest

from rpctest.usercode import is_library
from tests.kit.reports import run_module

CONFTEST = """
import json, os, socket, uuid
import pytest

@pytest.fixture(scope="session", autouse=True)
def patched():
    os.environ["RUN_NAME"] = uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json, "is_patched", True, raising=False)
        yield

@pytest.fixture(scope="session")
def run_name(patched):
    return os.environ["RUN_NAME"]

@pytest.fixture(scope="session", autouse=True)
def written():
    with open("setups", "a") as file:
        file.write("once\\n")
"""

SOURCE = """
import json, unittest, uuid

DRAWN = uuid.uuid4().hex

@plain
def test_differences(cluster, record_property):
    cluster.post(str(cluster.rank), (hash("loss"), DRAWN))
    assert all(a != b for a, b in zip(cluster.wait("0"), cluster.wait("1")))
    print("hash", cluster.rank, hash("loss"))

@plain
def test_fixtures(run_name):
    assert json.is_patched and os.environ["RUN_NAME"] == run_name
    assert open("setups").read() == "once\\n"

class TestKnown(unittest.TestCase):
    @unittest.expectedFailure
    @plain
    def test_fails_on_one_rank(self):
        self.assertEqual(current_cluster().rank, 0)

    @unittest.expectedFailure
    @plain
    def test_fails_on_none(self):
        pass
"""

WITH_TORCH = """
import torch
from torch.distributed import TCPStore, rpc

@pytest.fixture(scope="module")
def strict():
    with torch.autograd.set_detect_anomaly(True):
        yield "a value"

@pytest.fixture(scope="module")
def native_server():
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ["STORE_PORT"] = str(store.port)
    torch.has_a_store = True
    yield

@plain
def test_settings(strict, native_server):
    assert torch.is_anomaly_enabled() and not hasattr(torch, "has_a_store")

@dist_init(world_size=2)
def test_torchs_rpc():
    rpc.rpc_sync("worker0", int)
"""

READS_ITS_RANK = """
RANK = int(os.environ.get("RANK", 0))

@plain
def test_rank(cluster):
    assert RANK == cluster.rank

@plain
def test_deadlock(cluster):
    cluster.wait("never")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    (folder / "conftest.py").write_text(CONFTEST)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONHASHSEED", raising=False)
        yield run_module(folder, SOURCE, "-rP", "--rpc-seed=1")


def test_ranks_differ_in_their_hashes_which_the_seed_repeats(run):
    run.assert_passed("test_differences")
    again = run.again("-rP", "--rpc-seed=1", "-k", "differences")
    first, second = (re.findall(r"^hash \d .+", r.output, re.M) for r in (run, again))
    assert first == second and len(first) == 3


def test_a_fixture_runs_again_only_for_its_effects_on_memory(run):
    run.assert_passed("test_fixtures")


def test_an_expected_failure_is_judged_over_all_ranks(run):
    assert run.skip_reason("test_fails_on_one_rank") is not None
    assert "Unexpected success" in run.failure("test_fails_on_none")


def test_torchs_settings_carry_over_and_its_rpc_gets_a_hint(tmp_path):
    run = run_module(tmp_path, WITH_TORCH)
    run.assert_passed("test_settings")
    assert "rpcbackends.compat.install()" in run.failure("test_torchs_rpc")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_module_sees_its_rank_on_import(tmp_path, method):
    run = run_module(tmp_path, READS_ITS_RANK, "--rpc-start-method", method, "-Werror")
    run.assert_passed("test_rank")
    assert run.failure("test_deadlock").startswith("the test deadlocked")


def test_every_layer_of_an_environment_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "target/lib-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "target/lib-1.0.dist-info/RECORD").touch()
    (tmp_path / "project/mine.egg-info").mkdir(parents=True)
    (tmp_path / "alias").symlink_to(tmp_path / "conda/site-packages")
    folders = [str(tmp_path / name) for name in ("target", "project")]
    monkeypatch.setattr(sys, "path", folders + sys.path)
    for file in ("conda/site-packages/a.py", "dist-packages/a.py", "target/lib.py"):
        assert is_library(str(tmp_path / file))
    assert is_library(str(tmp_path / "alias/a.py")) and is_library(re.__file__)
    assert not is_library(str(tmp_path / "project/train.py"))
    assert not is_library(__file__)
