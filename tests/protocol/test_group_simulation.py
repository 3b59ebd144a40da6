"""Seeded histories of joins, deaths and cuts, with RRefs and a shutdown."""

import collections
import os

import pytest

from rpcbackends._protocol.roster import Answer, Broken, Out, Roster, View
from tests.protocol.group_world import World

SEEDS = int(os.environ.get("TESTS_SEEDS", 40))


@pytest.mark.parametrize("cuts", [False, True], ids=["deaths", "deaths-and-cuts"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_views_agree_and_values_last_exactly_while_held(dynamic, cuts):
    events = collections.Counter()
    for seed in range(SEEDS):
        try:
            world = World(seed, dynamic=dynamic, cuts=cuts)
            world.run()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        events += world.events + collections.Counter(freed=len(world.freed))
    assert events["freed"] > SEEDS and events["deaths that some did not notice"] > 5
    assert (bool(events["cuts"]), bool(events["joins"])) == (cuts, dynamic)


@pytest.mark.parametrize("ignored", [Broken, Answer, View])
def test_the_simulation_catches_a_roster_that_ignores_news(ignored):
    class Deaf(Roster):
        def receive(self, sender, message):
            if ignored is Answer and type(message) is Answer:
                self._disputes.discard((message.accuser, sender))  # and keeps both
            elif type(message) is not ignored:
                super().receive(sender, message)

    with pytest.raises(AssertionError):
        for seed in range(200):
            World(seed, dynamic=True, cuts=True, make_roster=Deaf).run()


def test_a_worker_that_is_out_passes_the_verdict_on_before_it_hangs_up():
    judge, junior, third = World(0, dynamic=False, cuts=False).workers[:3]
    losses = []
    third.on_lost = lambda worker, why, flush: losses.append((worker, why))
    junior.send = lambda to, news: to == third.id and third.roster.receive(
        junior.id, news
    )
    junior.on_lost = lambda worker, why, flush: third.roster.lose(
        junior.id, "it hung up"
    )
    junior.roster.receive(judge.id, Out(junior.id, "the verdict"))
    assert losses == [(junior.id, "the verdict")]
