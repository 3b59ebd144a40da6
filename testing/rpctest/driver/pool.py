"""Starts runs on a warm server, and hands what they found to pytest."""

import contextlib
import dataclasses
import functools
import os
import pickle
import random
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pytest

from rpctest import coverage_relay, messages
from rpctest.checks.judge import Judge
from rpctest.driver import chaos, report
from rpctest.driver.launcher import Launcher, rank_environment
from rpctest.driver.ranks import LOOPBACK, Ranks
from rpctest.driver.run import TestRun
from rpctest.driver.terminal import converse
from rpctest.settings import checks_of
from rpctest.spec import Spec, key_of, spec_of

AnyRun = TypeVar("AnyRun", bound=TestRun)


class RankPool:
    """Gives each test fresh ranks, forked from a server that has imported the tests.

    The drivers of `dist_init` tests and of torch's share one, on pytest's main thread.
    A server that dies is replaced before the next test.
    """

    runner = "rpctest.rank.runner:RankRunner"
    is_exact = True  # see `Launcher`

    def __init__(
        self, config: pytest.Config, files: Iterable[Path], preloaded: Sequence[str]
    ) -> None:
        self.chaos_seed = config.stash.get(chaos.SEED, None)
        self._config = config
        self._seed = _choose_seed(config)
        self._is_capturing = config.getoption("capture", "no") != "no"
        self._port_at_start = os.environ.get("MASTER_PORT")
        # Collection is over, so pytest is not capturing it at this moment.
        self._terminal = os.dup(2)
        self._new_launcher = functools.partial(
            Launcher,
            config,
            list(files),
            preloaded,
            self._terminal,
            self.runner,
            self.hash_seeds(),
            self.is_exact,
        )
        self._launcher = self._new_launcher()
        config.add_cleanup(self._close)

    def hash_seeds(self) -> list[str]:
        """Return each server's PYTHONHASHSEED: the user's, or else from the seed."""
        chosen = os.environ.get("PYTHONHASHSEED", "")
        draw = random.Random(self._seed).randrange
        return [chosen if chosen.isdecimal() else str(draw(1, 2**32)) for _ in range(2)]

    def _close(self) -> None:
        self._launcher.close()
        os.close(self._terminal)

    def warm_up(self) -> None:
        """Wait for a server. If it fails, the next `start` says why."""
        if self._launcher.startup_error:  # trying again would only take as long
            return
        if self._launcher.was_ready and not self._launcher.is_alive:
            self._launcher.close()
            self._launcher = self._new_launcher()
        with contextlib.suppress(pytest.fail.Exception):
            self._launcher.await_ready()

    def job(self, item: pytest.Item, world_size: int, **fields: Any) -> messages.Job:
        checks, spec = checks_of(item), spec_of(item) or Spec()
        debug_rank = self._config.getoption("rpc_debug_rank")
        if debug_rank not in (None, *range(world_size)):
            message = f"cannot debug rank {debug_rank}: the test has {world_size} ranks"
            pytest.fail(message, pytrace=False)
        return messages.Job(
            key=key_of(item),
            world_size=world_size,
            environment=rank_environment(),
            working_directory=os.getcwd(),
            import_path=sys.path,
            chaos_seed=self.chaos_seed,
            coverage_config=coverage_relay.export_config(),
            debug_rank=debug_rank,
            debug_failures=self._config.getoption("usepdb", False),
            seed=self._seed,
            checks=frozenset(c for c in checks if getattr(spec, f"check_{c}")),
            **fields,
        )

    def start(
        self,
        kind: type[AnyRun],
        item: pytest.Item,
        job: messages.Job,
        timeout: float,
        patience: float,
    ) -> AnyRun:
        ranks = Ranks(self.ready_launcher())
        item.addfinalizer(ranks.close)
        run = kind(
            ranks,
            Judge(job.world_size, job.checks, patience, time.monotonic),
            timeout,
            functools.partial(converse, self._config),
        )
        with self.guarding(run):
            ranks.start(self.with_rendezvous(job, ranks), self._is_capturing)
        return run

    def ready_launcher(self) -> Launcher:
        self.warm_up()
        if self._launcher.startup_error:
            pytest.fail(self._launcher.startup_error, pytrace=False)
        self._warn_of_stray_threads()
        return self._launcher

    def with_rendezvous(self, job: messages.Job, ranks: Ranks) -> messages.Job:
        # A fixture may have chosen a rendezvous, and may serve it.
        if job.torch_test or os.environ.get("MASTER_PORT") != self._port_at_start:
            return job
        address = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(ranks.reserve_port())}
        return dataclasses.replace(job, environment=job.environment | address)

    def _warn_of_stray_threads(self) -> None:
        threads, self._launcher.stray_threads = self._launcher.stray_threads, []
        if threads:
            warnings.warn(
                f"importing the tests started threads ({', '.join(threads)}) "
                "that forked ranks will not have; start them in a fixture, or use "
                "--rpc-start-method spawn",
                pytest.PytestWarning,
                stacklevel=1,
            )

    @contextlib.contextmanager
    def guarding(self, run: TestRun) -> Iterator[None]:
        """End `run` if a signal handler raises: for Ctrl-C, or a plugin's timeout."""
        try:
            yield
        except BaseException as error:
            is_intact = run.ranks.is_between_messages and self._launcher.is_alive
            is_ctrl_c = isinstance(error, KeyboardInterrupt)
            try:
                if is_intact:
                    run.record_hang("it was interrupted" if is_ctrl_c else str(error))
                    if is_ctrl_c and run.hang:
                        shown = report.format_hang(run.hang, run.collectives.unmatched)
                        os.write(self._terminal, f"\n{shown}\n".encode())
                if is_intact or (is_ctrl_c and self._launcher.is_alive):
                    run.wind_down(grace=0)
            except BaseException:
                self._launcher.close()
                raise
            ends_session = isinstance(error, SystemExit | pytest.exit.Exception)
            if is_ctrl_c or ends_session or not is_intact:
                # A message may be half read, so this server cannot be used again.
                self._launcher.close(show_stacks=not is_ctrl_c)
                raise

    def conclude(
        self, item: pytest.Item, run: TestRun, when: str, title: str = ""
    ) -> BaseException | None:
        """Give pytest the ranks' output, and return the outcome unless it is a pass."""
        for rank in run.ranks.all:
            for kind in ("stdout", "stderr", "log"):
                text = run.ranks.read(rank.number, kind)
                section = ", ".join(filter(None, [when, title, f"rank {rank.number}"]))
                item.add_report_section(section, kind, text)
        run.ranks.close()
        results = [run.finished[rank] for rank in sorted(run.finished)]
        relay(item, results)
        notes = [f"This was {title}." if title else ""]
        if run.is_seeded:
            notes.append(f"Repeat its random numbers with --rpc-seed {self._seed}")
        if self.chaos_seed is not None:
            counts = (result.faults for result in results)
            notes.append(chaos.record(item, self.chaos_seed, counts))
            notes.append(chaos.advice(self.chaos_seed))
        footer = "\n".join(filter(None, notes))
        return report.outcome(run.problems, run.hang, run.collectives, footer)


def _choose_seed(config: pytest.Config) -> int:
    # pytest-randomly's seed is one that the user already knows how to repeat.
    for option in ("rpc_seed", "randomly_seed"):
        if isinstance(seed := config.getoption(option, None), int):
            return seed
    return random.SystemRandom().randrange(1_000_000)


def relay(item: pytest.Item, results: Sequence[messages.Finished]) -> None:
    """Pass on to pytest, once each, what the ranks recorded."""
    recorded = dict.fromkeys(found for result in results for found in result.warnings)
    for text, category, filename, line in recorded:
        # Not `warnings.warn`: the rank has applied the filters already.
        warnings.showwarning(text, pickle.loads(category), filename, line)
    for result in results:
        item.user_properties += [
            found for found in result.properties if found not in item.user_properties
        ]
        if result.coverage:
            coverage_relay.merge(result.coverage)
