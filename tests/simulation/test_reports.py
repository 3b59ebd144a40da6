"""What a user sees of a search. These tests need no torch, so they start quickly."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.kit.reports import FEW_PLUGINS, run_module

SOURCE = """
import logging, random, secrets, socket, unittest, uuid

alone = dist_init(world_size=1, setup_rpc=False)

def together(*targets):
    threads = [threading.Thread(target=target, daemon=True) for target in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

@alone
def test_lost_update():
    box = [0]

    def add():
        seen = box[0]
        logging.getLogger("box").debug("saw %d", seen)
        box[0] = seen + 1

    together(add, add)
    assert box[0] == 2, "<script>document.title = 'run'</script>"

@alone
def test_lock_order():
    a, b = threading.Lock(), threading.Lock()

    def take(first, second):
        with first:
            with second:  # the inner one
                pass

    together(lambda: take(a, b), lambda: take(b, a))

@plain
def test_pool_lock_order(cluster):
    a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def take(first, second):
        with first:
            both.wait()
            second.acquire()

    if cluster.rank == 1:
        for locks in (a, b), (b, a):
            threading.Thread(target=take, args=locks, name="pool", daemon=True).start()
    cluster.wait("never")

@pytest.mark.simulated(seeds=3)
def test_only_marked():
    pass

@plain
def test_flag_that_never_comes(cluster):
    cluster.wait("never")

@alone
def test_socket():
    try:
        socket.create_server(("127.0.0.1", 0))  # a listener
    except BaseException:
        pass

@alone
def test_process():
    subprocess.run([sys.executable, "-c", ""])

@alone
def test_native_wait():
    os.read(os.pipe()[0], 1)  # for ever

@dist_init(world_size=1, setup_rpc=False, timeout=3)
def test_endless_polling():
    while True:
        time.sleep(1)

@plain
def test_crash(cluster):
    if cluster.rank == 1:
        os.abort()

class Thing:
    def __init__(self, name):
        self.name = name

@plain
def test_chance(cluster):
    drawn = secrets.token_hex(), uuid.uuid4(), random.Random().random(), time.time()
    orders = list(set("abcdefgh")), [t.name for t in set(map(Thing, "abcdefgh"))]
    cluster.post(repr((drawn, orders)))

@alone
def test_pid(cluster):
    cluster.post(str(os.getpid()))

@dist_init(world_size=2, setup_rpc=False)
class TestClass(unittest.TestCase):
    def test_in_a_class(self):
        self.assertNotEqual(current_cluster().backend, "simulated")
"""
SIMULATED = "--rpc-backend", "simulated"


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    options = "--rpc-seeds=40", "--rpc-diagram=diagrams", "-k", "not chance and not pid"
    return run_module(tmp_path_factory.mktemp("search"), SOURCE, *SIMULATED, *options)


def failure(session, name):
    return session.failure(f"{name}[simulated]")


def replay_arguments(report):
    return shlex.split(re.search(r"Replay it with: pytest (.*)", report)[1])


def story(report):
    return report[report.index("Seed ") : report.index("Replay it")]


def only_file(folder, pattern="*"):
    (path,) = folder.glob(pattern)
    return path.read_text()


def test_a_race_shrinks_to_the_one_switch_that_it_needs(session):
    report = failure(session, "test_lost_update")
    assert "It needs 1 forced switch, of " in report
    (forced,) = re.findall(r"^\* +[\d.]+ ms  rank 0  (.*)", report, re.M)
    assert " in add (test_it.py:" in forced
    assert story(report).count("ends add") == 2, "the thread that overtook is told too"


def test_the_printed_command_tells_the_same_story(session):
    report = failure(session, "test_lost_update")
    again = session.again(*replay_arguments(report), "--log-level=DEBUG", "-s")
    assert story(failure(again, "test_lost_update")) == story(report)


@pytest.mark.parametrize("debugging", ["--pdb", "--rpc-debug-rank=0"])
def test_a_debugger_sees_the_same_run(session, tmp_path, debugging):
    arguments = replay_arguments(failure(session, "test_lost_update"))
    session.again(*arguments, "--rpc-no-shrink", f"--rpc-trace={tmp_path / 'plain'}")
    steps = "next\n" * debugging.startswith("--rpc")
    debugged = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments, debugging]
        + [f"--rpc-trace={tmp_path / 'debugged'}"],
        cwd=session.folder,
        env=os.environ | FEW_PLUGINS,
        input=f"{steps}p 'box is', box\ncontinue\n",
        capture_output=True,
        text=True,
    )
    assert f"('box is', [{0 if steps else 1}])" in debugged.stdout
    assert only_file(tmp_path / "debugged") == only_file(tmp_path / "plain")


def test_a_deadlock_says_who_waits_for_whom(session):
    report = failure(session, "test_lock_order")
    assert "deadlocked: threads of rank 0 wait for each other" in report
    place = re.escape(session.line_of("# the inner one"))
    waits = re.findall(
        rf"has Thread-(\d).* in take \({place}\) for a lock held by Thread-(\d)", report
    )
    assert sorted(waits) == [("1", "2"), ("2", "1")]


def test_a_deadlock_tells_threads_of_one_name_apart_and_ends_on_their_rank(session):
    report = failure(session, "test_pool_lock_order")
    waits = re.findall(r"has pool #(\d) .* for a lock held by pool #(\d)", report)
    assert sorted(waits) == [("1", "2"), ("2", "1")]
    assert "rank 1  is stuck" in story(report)


def test_the_trace_of_the_shrunk_run_is_saved_too(session, tmp_path):
    arguments = replay_arguments(failure(session, "test_lost_update"))
    session.again(*arguments, f"--rpc-trace={tmp_path}")
    shrunk = only_file(tmp_path, "*.shrunk.txt")
    assert len(re.findall("is held|gives way", shrunk)) == 1
    assert only_file(tmp_path, "*[0-9].txt") != shrunk


def test_the_mark_without_dist_init_is_an_error(session):
    assert "only on a test with dist_init" in session.failure("test_only_marked")


def test_a_deadlock_between_ranks_needs_no_timeout(session):
    report = failure(session, "test_flag_that_never_comes")
    assert "deadlocked" in report and "rank 2 waits for the flag 'never'" in report
    assert "It needs no fault, forced switch or slow message" in report


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("test_socket", "a real socket"),
        ("test_process", "another process"),
        ("test_native_wait", "a wait in native code"),
    ],
)
def test_what_no_seed_can_own_is_an_error(session, name, what):
    report = failure(session, name)
    assert f"the simulator cannot control {what}" in report
    assert f"in {name}" in report


def test_endless_polling_ends_with_the_real_timeout(session):
    assert "it timed out after 3 s" in failure(session, "test_endless_polling")


def test_a_crash_is_reported_with_its_seed(session):
    report = failure(session, "test_crash")
    assert "rank 1 crashed: killed by SIGABRT" in report and "--rpc-seed 0" in report


def test_a_unittest_class_is_simulated_too(session):
    assert "--rpc-seed 0" in session.failure("test_in_a_class")


def test_the_self_check_names_where_runs_part(session):
    options = "--rpc-seeds=4", "--rpc-check-replay", "-k", "chance or pid"
    checked = session.again(*SIMULATED, *options)
    checked.assert_passed("test_chance[simulated]")
    report = failure(checked, "test_pid")
    assert "two runs of seed 0 part at event" in report
    assert re.search(r"first: .* posts '\d+'\n +second: .* posts '\d+'", report)


def test_the_diagram_escapes_what_it_quotes(session):
    page = only_file(session.folder / "diagrams", "test_lost_update*")
    assert "&lt;script&gt;" in page and "<script" not in page


def test_each_thread_has_a_lane_and_each_label_a_row(session):
    page = only_file(session.folder / "diagrams", "test_lost_update*")
    lanes = re.findall(r'<text class="thread"[^>]*>([^<]*)', page)
    assert lanes == ["main", "Thread-1 (add)", "Thread-2 (add)"]
    assert len(set(re.findall(r'<rect class="function" x="(\d+)"', page))) == 2
    rows = [int(y) for y in re.findall(r'<tspan x="\d+" y="(\d+)"', page)]
    assert min(below - above for above, below in itertools.pairwise(rows)) >= 14


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_diagram(session, tmp_path):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --disable-quic --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    (path,) = (session.folder / "diagrams").glob("test_lost_update*")
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", path.as_uri()]
    page = subprocess.check_output(command, text=True, timeout=120)
    assert "<title>test_it.py::test_lost_update[simulated]</title>" in page
    assert page.count('<g class="switch chosen">') == 1 and "<script" not in page


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--rpc-seeds=3"], "--rpc-seeds needs --rpc-backend simulated"),
        ([*SIMULATED, "--rpc-seeds=0"], "expected 1 or more seeds, not '0'"),
        ([*SIMULATED, "--rpc-faults=kill,flood"], "unknown fault 'flood'; choose from"),
        ([*SIMULATED, "--rpc-diagram=test_it.py/x"], "cannot make a folder at"),
    ],
)
def test_a_bad_option_is_refused(session, arguments, complaint):
    refused = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        cwd=session.folder,
        env=os.environ | FEW_PLUGINS,
        capture_output=True,
        text=True,
    )
    assert refused.returncode == pytest.ExitCode.USAGE_ERROR
    assert complaint in refused.stderr
