"""What is this runtime's own: shared copies, the allowlist, metrics and traces."""

import json
import os
import re
import threading
import types
from pathlib import Path

import pytest
import torch

from rpcbackends import rpc
from rpcbackends.cli.commands import status
from rpcbackends.errors import AuthenticationError, SerializationError, ShutdownError
from rpctest import current_cluster, dist_init
from tests.ranks import on_rank_zero

KEPT = []


class Thing:
    def hold(self):
        current_cluster().post("started")
        current_cluster().wait("release")

    def square(self, x):
        return x @ x

    def _private(self):
        return 1


class Unlisted(Thing):
    pass


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(x, 16) for x in re.split("[- ]", line)[:2])
        if start <= tensor.data_ptr() < end:
            return line.split()[4:6]


def fork_and_keep(tensor):
    (ask, asked), (answered, answer) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.read(ask, 1)
        os.write(answer, b"%d" % tensor.numpy().max())
        os._exit(0)
    KEPT[:] = child, asked, answered


def ask_the_child():
    child, asked, answered = KEPT
    os.write(asked, b"?")
    os.waitpid(child, 0)
    return os.read(answered, 16)


def count_slabs():
    return Path("/proc/self/maps").read_text().count("rpcbackends-broadcast")


def broadcast(function, *args):
    return [future.wait() for future in rpc.broadcast([1, 2], function, args)]


@on_rank_zero(world_size=3)
def test_receivers_map_one_copy_which_is_later_freed(cluster):
    first, second = broadcast(file_behind, torch.ones(1 << 20))
    assert first == second and "rpcbackends-broadcast" in first[1]
    cluster.wait_until(
        lambda: [count_slabs(), *broadcast(count_slabs)] == [0, 0, 0],
        "the shared copy to be freed",
    )


@on_rank_zero(world_size=3)
def test_a_receivers_forked_child_keeps_what_it_was_sent():
    broadcast(fork_and_keep, torch.full((50_000,), 1))
    for value in range(2, 8):
        assert broadcast(torch.max, torch.full((50_000,), value)) == [value] * 2
    assert broadcast(ask_the_child) == [b"1", b"1"]


@on_rank_zero(world_size=3)
def test_a_broadcast_in_chunks():
    parts = [torch.randn((6 << 20) + 5), *torch.randn(1100, 4200).unbind()]
    parts = [part.clone() for part in parts] + [torch.ones(4000)] * 9
    for joined in broadcast(torch.cat, parts):
        assert torch.equal(joined, torch.cat(parts))


@on_rank_zero()
def test_bad_input_is_refused_at_once():
    with pytest.raises(ValueError, match="concurrency must be at least 1"):
        rpc.actor(1, Thing, concurrency=0)
    with pytest.raises(TypeError, match="made from a class"):
        rpc.actor(1, Thing())
    with pytest.raises(AttributeError, match="underscore"):
        rpc.actor(1, Thing)._private()
    with pytest.raises(TypeError, match="must be a list"):
        rpc.broadcast("worker1", print)
    with pytest.raises(ValueError, match="absent"):
        rpc.broadcast([0, "absent"], KEPT.append, (1,))
    with pytest.raises(TypeError, match="not one future"):
        rpc.wait(rpc.rpc_async(1, int))
    with pytest.raises(SerializationError, match="yield from it"):
        rpc.rpc_sync(1, list, (rpc.stream(1, range, (3,)),))


@dist_init(world_size=2, setup_rpc=False)
def test_the_allowlist_covers_actors(cluster):
    cluster.init_rpc(allowlist=[Thing, repr])
    if cluster.rank == 0:
        thing = rpc.actor(1, Thing)
        assert thing.square(torch.ones(2)).wait() == 2
        assert "Thing" in rpc.rpc_sync(1, repr, (thing,))
        with pytest.raises(AuthenticationError, match="Unlisted"):
            rpc.actor(1, Unlisted).square(torch.ones(2)).wait()
        with pytest.raises(AuthenticationError, match="range"):
            next(rpc.stream(1, range, (3,)))
    rpc.shutdown()


@on_rank_zero()
def test_status_and_metrics_show_an_actors_queue(cluster):
    thing = rpc.actor(1, Thing)
    futures = [thing.hold() for _ in range(3)]
    cluster.wait("started")
    metrics = rpc.rpc_sync(1, rpc.metrics)
    (actor,) = metrics.actors
    assert (actor.running, actor.queued, actor.ended) == (1, 2, 0)
    assert metrics.gauges["queued_actor_calls"] == 2
    report = status._report(status._survey(rpc.get_address(), 60), 0)
    assert re.search(r"worker1 +\S+:Thing +1 +1 +2 +0", report), report
    cluster.post("release")
    torch.futures.wait_all(futures)


@on_rank_zero()
def test_an_actors_threads_end_with_it(cluster):
    def count():
        return sum(t.name == "rpcbackends-actor" for t in threading.enumerate())

    things = [rpc.actor(0, Thing) for _ in range(5)]
    rpc.wait([thing.square(torch.ones(2)) for thing in things], 5)
    assert count() == 5
    del things
    cluster.wait_until(lambda: count() == 0, "the threads to end")


@on_rank_zero()
def test_a_trace_can_include_operators(tmp_path):
    thing, x = rpc.actor(1, Thing), torch.ones(8, 8)
    with rpc.trace(tmp_path / "trace.json", operators=True):
        rpc.wait([thing.square(x), rpc.rpc_async(1, torch.sigmoid, (x,))], 2)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    by_name = {e["name"].rpartition(":")[2]: e for e in events if e["pid"] == 2}
    call, operator = by_name["Thing.square"], by_name["matmul"]
    assert operator["cat"] == "operators"
    assert call["ts"] <= operator["ts"] <= call["ts"] + call["dur"]
    assert any(e["name"] == "aten::sigmoid" for e in events)


@on_rank_zero()
def test_a_handle_neither_sets_nor_reads_attributes():
    thing = rpc.actor(1, types.SimpleNamespace, kwargs={"count": 1})
    with pytest.raises(AttributeError, match="cannot set 'count'"):
        thing.count = 5
    with pytest.raises(TypeError, match="count is not a method"):
        thing.count().wait()


@on_rank_zero()
def test_a_forked_child_cannot_wait_for_what_its_parent_began(cluster):
    thing = rpc.actor(1, Thing)
    future, stream = thing.hold(), thing.square.stream(torch.ones(1, 1))
    following = future.then(id)
    if not (child := os.fork()):
        status = 1
        try:
            for wait in future.wait, following.wait, stream.__next__:
                pytest.raises(ShutdownError, wait).match("forked child")
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    cluster.post("release")
    assert len(list(stream)) == 1
