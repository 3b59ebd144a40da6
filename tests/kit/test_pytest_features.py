"""A `dist_init` test is an ordinary pytest test."""

import json
from xml.etree import ElementTree

import pytest


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_fixtures_follow_the_scope_rules(run_tests, pytester, start_method):
    result = run_tests(
        """
        def note(event):
            with open("events", "a") as events:
                print(event, file=events)

        @pytest.fixture(scope="session")
        def lock():
            return threading.Lock()

        @pytest.fixture(scope="module")
        def shared(lock):
            note("shared up")
            os.environ["SET_BY_FIXTURE"] = "yes"
            yield {"pid": os.getpid()}
            note("shared down")

        @pytest.fixture
        def own(cluster):
            note(f"up {cluster.rank}")
            yield os.getpid()
            note(f"down {cluster.rank}")

        @plain
        def test_it(cluster, shared, own, tmp_path, capsys):
            assert own == os.getpid() != shared["pid"]
            assert os.environ["SET_BY_FIXTURE"] == "yes"
            (tmp_path / str(cluster.rank)).touch()
            cluster.barrier()
            assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]
            print(cluster.rank)
            assert capsys.readouterr().out == f"{cluster.rank}\\n"
        """,
        f"--rpc-start-method={start_method}",
        "-Werror",
    )
    result.assert_outcomes(passed=1)
    first, *events, last = (pytester.path / "events").read_text().splitlines()
    assert (first, last) == ("shared up", "shared down")
    assert sorted(events[:3]) == ["up 0", "up 1", "up 2"]
    assert sorted(events[3:]) == ["down 0", "down 1", "down 2"]


def test_fixtures_that_cannot_work_are_errors_that_say_why(run_tests):
    result = run_tests("""
        @pytest.fixture(scope="session")
        def lock():
            return threading.Lock()

        @pytest.fixture
        def broken(cluster):
            assert cluster.rank != 2

        @plain
        def test_unpicklable(lock): pass

        @plain
        def test_broken(broken): pass

        def test_undecorated(cluster): pass

        @plain
        def test_missing(no_such_fixture): pass

        @pytest.mark.parametrize("pid", [os.getpid()])
        @plain
        def test_unstable_id(pid): pass
        """)
    result.assert_outcomes(errors=5)
    result.stdout.fnmatch_lines(
        [
            "the session-scoped fixture 'lock' cannot work across processes*",
            "rank 2 failed in setup: assert 2 != 2",
            "*fixture works only in a test that is decorated with rpctest.dist_init",
            "*fixture 'no_such_fixture' not found",
            "*the ranks did not collect this test; test ids*",
        ]
    )


def test_classes_and_parameters_in_fresh_processes_under_xdist(run_tests):
    result = run_tests(
        """
        import unittest

        SEEN = []

        @pytest.fixture(scope="module", params=["a", "b"])
        def letter(request):
            return request.param

        @pytest.mark.parametrize("number", [1, 2])
        @plain
        def test_parameters(letter, number, request):
            assert request.node.callspec.id.startswith(f"{letter}-{number}-")
            assert not SEEN
            SEEN.append(number)

        @plain
        def test_every_mode(exec_mode):
            assert isinstance(exec_mode, ExecMode)

        @pytest.mark.parametrize("exec_mode", [ExecMode.RPC_SYNC])
        @plain
        def test_chosen_mode(exec_mode):
            assert exec_mode is ExecMode.SYNC

        @dist_init(setup_rpc=False)
        class TestStyle(RpcAgentTestFixture):
            world_size = 2

            @classmethod
            def setup_class(cls):
                cls.pid = os.getpid()

            def test_attributes(self):
                assert self.pid == os.getpid()
                assert self.rank < current_cluster().world_size == 2

        class Unit(RpcAgentTestFixture, unittest.TestCase):
            def setUp(self):
                self.twice = 2 * self.rank

            @plain
            def test_passes(self):
                self.assertEqual((self.twice, self.world_size), (2 * self.rank, 3))

            @plain
            def test_fails(self):
                self.assertNotEqual(self.twice, 4)

            @plain
            def test_skips(self):
                self.skipTest("not today")
        """,
        *("-n2", "-v", "--rpc-backend=grpc", "--rpc-backend=process_group"),
    )
    result.assert_outcomes(passed=2 * (4 + 4 + 1 + 1) + 1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*PASSED*test_every_mode[[]process_group-remote]*"])
    result.stdout.fnmatch_lines(["rank 2 failed: AssertionError: 4 == 4"])


def test_selection_options(run_tests):
    source = """
        @plain
        def test_good(cluster):
            print("live from", cluster.rank)

        @plain
        def test_bad():
            assert False

        @plain
        def test_last():
            pass
        """
    run_tests(source, "-x").assert_outcomes(passed=1, failed=1)
    run_tests(source, "--lf").assert_outcomes(failed=1)
    result = run_tests(source, "-s", "-k", "good")
    result.assert_outcomes(passed=1, deselected=2)
    result.stdout.fnmatch_lines(["*live from 2*"])


def test_warnings_junit_and_coverage_come_back_from_the_ranks(run_tests, pytester):
    pytester.makepyfile(measured="""
        def branch(rank):
            if rank == 2:
                return "only in rank 2"
            if rank == 9:
                return "never"
        """)
    result = run_tests(
        """
        import measured

        @plain
        def test_warns(cluster, record_property):
            measured.branch(cluster.rank)
            record_property("size", cluster.world_size)
            warnings.warn("mind the gap")

        @pytest.mark.filterwarnings("error")
        @plain
        def test_strict():
            warnings.warn("now an error")
        """,
        *("--junitxml=junit.xml", "-ojunit_family=xunit1"),
        *("--cov=measured", "--cov-report=json"),
    )
    result.assert_outcomes(passed=1, failed=1, warnings=1)
    result.stdout.fnmatch_lines(["*test_it.py:*: UserWarning: mind the gap"])
    junit = ElementTree.parse("junit.xml")
    assert [p.attrib for p in junit.iter("property")] == [
        {"name": "size", "value": "3"}
    ]
    (failure,) = junit.iter("failure")
    assert "ranks 0, 1, 2 failed: UserWarning: now an error" in failure.text
    coverage = json.loads((pytester.path / "coverage.json").read_text())
    assert coverage["files"]["measured.py"]["missing_lines"] == [5]


def test_a_module_that_kills_the_server_is_reported(run_tests):
    result = run_tests("""
        if "rpctest.server" in sys.modules:
            print("last words", flush=True)
            os._exit(3)

        @pytest.mark.parametrize("repeat", range(2))
        @plain
        def test_it(repeat): pass
        """)
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["*starts ranks failed (exit code 3)*", "*last words"])


def test_a_run_without_such_tests_loads_and_starts_nothing(run_tests):
    result = run_tests("""
        def test_it():
            assert not {"torch", "grpc", "rpctest.driver"} & sys.modules.keys()
            with pytest.raises(ChildProcessError):
                os.wait()
        """)
    result.assert_outcomes(passed=1)


def test_a_property_of_an_unrelated_test_may_have_any_name(run_tests):
    source = "def test_it(record_property): record_property(1, 'x')"
    result = run_tests(source, "--rpc-chaos=1")
    result.assert_outcomes(passed=1)
    assert result.ret == pytest.ExitCode.OK


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rpc-backend=pigeon"], "unknown backend 'pigeon'; choose from *grpc*"),
        (["--rpc-chaos=lots"], "a chaos seed is an integer or 'random', not 'lots'"),
        (["--rpc-debug-rank=0", "-n2"], "--rpc-debug-rank needs the terminal*"),
    ],
)
def test_bad_options_are_refused(run_tests, arguments, message):
    result = run_tests("", *arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {message}"])
