"""What the pytest process (the driver), the server and the ranks tell each other."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rpctest.checks import Check

# In the environment of a pytest process that the driver started: where to find
# its `ServerPlan`, and the descriptor that it answers on.
PLAN_VARIABLE = "RPCTEST_PLAN"
CHANNEL_VARIABLE = "RPCTEST_CHANNEL"
# In that of a rank that imports the tests itself: its `StartRank`, as JSON.
RANK_VARIABLE = "RPCTEST_RANK"
# In that of a command that is being checked: the monitor's socket, and the checks.
ADDRESS_VARIABLE = "RPCTEST_MONITOR"
CHECKS_VARIABLE = "RPCTEST_CHECKS"


@dataclass(frozen=True)
class ServerPlan:
    """What the server does before it starts any rank."""

    spawn: bool
    pytest_command: list[str]
    files: list[str]
    preloaded_backends: list[str]  # with none, torch is not loaded either
    seed_options: dict[str, Any]  # as other plugins chose them in the driver
    session_attributes: dict[tuple[str, str], bytes]
    terminal: int  # the descriptor of pytest's own standard error
    runner: str  # the ranks' plugin, as "module:class"


class TorchTest(NamedTuple):
    """What torch's harness would pass to each process of a test."""

    name: str
    file_name: str
    is_continuous: bool = False
    fake_pg: bool = False


class SharedFixture(NamedTuple):
    """What the ranks get of a fixture that the pytest process has set up."""

    value: bytes
    runs_again: bool  # in each rank, for its effects on memory
    settings: bytes  # those of torch that it has changed


@dataclass(frozen=True)
class Job:
    """One run of one test, which all of its ranks read from a file."""

    key: str
    backend: str
    world_size: int
    environment: dict[str, str]
    working_directory: str
    import_path: list[str]
    shared_fixtures: dict[tuple[str, str], SharedFixture]
    chaos_seed: int | None
    coverage_config: bytes | None
    debug_rank: int | None
    debug_failures: bool
    seed: int
    checks: frozenset[Check]
    stage: int = 0
    torch_test: TorchTest | None = None

    def environment_of(self, request: "StartRank") -> dict[str, str]:
        """Return a rank's variables, which are torchrun's but in torch's own tests."""
        if self.torch_test:
            return self.environment
        sizes = "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"
        return self.environment | {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(request.rank)),
            **dict.fromkeys(sizes, str(self.world_size)),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "TORCHELASTIC_RESTART_COUNT": str(request.restarts),
        }


class RunFiles(NamedTuple):
    """The folder of one run. Files survive a crash, which messages may not."""

    directory: Path

    @property
    def job(self) -> Path:
        return self.directory / "job.pickle"

    def of_rank(self, rank: int, kind: str) -> Path:
        return self.directory / f"{rank}.{kind}"

    def rendezvous(self, name: str) -> str:
        return f"file://{self.directory / name}"


# Between the driver and the server.


class Ready(NamedTuple):
    threads: list[str]  # those that imports started, which a fork leaves behind
    variables_read: list[str]  # by the tests' modules, as they were imported


class StartRank(NamedTuple):
    """Followed by three descriptors: the rank's channel, stdout and stderr."""

    directory: str
    rank: int
    restarts: int


class Dismiss(NamedTuple):
    """The driver is closing the channel on purpose."""


class Started(NamedTuple):
    rank: int
    pid: int


class Stopped(NamedTuple):
    pid: int


class Exited(NamedTuple):
    pid: int
    code: int  # negative for a signal


# From a rank to the driver. Each `Request` gets one `Reply`.


class Stage(enum.Enum):
    """The points at which the harness brings all ranks together."""

    BODY_STARTS = enum.auto()
    BODY_ENDED = enum.auto()
    TEARDOWN = enum.auto()
    ALL_ENDED = enum.auto()  # no rank will call another collective


class Gather(NamedTuple):
    stage: Stage
    value: Any = None


class Barrier(NamedTuple):
    pass


class Post(NamedTuple):
    flag: str
    value: bytes


class Wait(NamedTuple):
    flag: str


class Kill(NamedTuple):
    rank: int


class Freeze(NamedTuple):
    rank: int


class Resume(NamedTuple):
    rank: int


class Restart(NamedTuple):
    rank: int


class ExpectDepartures(NamedTuple):
    """From now on, a rank that finishes the body exits without waiting for others."""


class JoinExamples(NamedTuple):
    """Find the ranks that run the same Hypothesis test now."""

    test: str
    is_whole_test: bool  # or else some ranks may never come


class ShareExample(NamedTuple):
    """Exchange with those ranks how one example went."""

    ranks: frozenset[int]
    result: Any
    failure: str | None


class AwaitDeath(NamedTuple):
    rank: int


class Prompt(NamedTuple):
    """Show a debugger's output, and read its next command if it wants one."""

    text: str
    wants_input: bool


class Request(NamedTuple):
    id: int
    action: Any
    from_main_thread: bool


class Reply(NamedTuple):
    id: int
    value: Any = None
    refusal: str | None = None  # why the test is being ended instead


class Verdict(enum.Enum):
    FAILED = enum.auto()
    CRASHED = enum.auto()
    SKIPPED = enum.auto()
    XFAILED = enum.auto()
    ABORTED = enum.auto()  # ended by the harness because of another rank


class Problem(NamedTuple):
    """Why a rank did not simply pass."""

    verdict: Verdict
    phase: str
    summary: str
    detail: str = ""
    location: str = ""
    # Whether the error could be a symptom of a peer's death.
    may_follow_a_crash: bool = False
    # Whether no other rank's failure could change the outcome, as under an xfail mark.
    is_final: bool = False


@dataclass
class Finished:
    """A rank's last message."""

    warnings: list[tuple[str, bytes, str, int]] = field(default_factory=list)
    properties: list[tuple[str, object]] = field(default_factory=list)
    faults: dict[str, int] = field(default_factory=dict)
    coverage: bytes | None = None
    exit: Problem | None = None  # if the test's body called `sys.exit(0)`


class Exiting(NamedTuple):
    """From a rank of one of torch's tests, whose exit code is its verdict."""

    code: int
    skip_reason: str | None
    uncaught: Problem | None


class Probe(NamedTuple):
    """From the driver, when nothing has happened for a moment."""


class Place(enum.Enum):
    """Where a thread has been waiting since the last `Probe`."""

    DRIVER = enum.auto()
    COLLECTIVE = enum.auto()
    RENDEZVOUS = enum.auto()


class Activity(NamedTuple):
    place: Place | None  # None if the rank may go on by itself
    has_daemon_threads: bool = False
    serves_rpc: bool = False


class TakeSnapshot(NamedTuple):
    """From the driver, when the test hangs."""


class Snapshot(NamedTuple):
    calls: list[str]
    stacks: str
