"""`pool.map`, `actors.map`, `actors.all` and `method.remote`."""

import functools
import io
import itertools
import sys
import threading

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.errors import (
    ActorRestartedError,
    RpcError,
    SerializationError,
    WorkerLostError,
)
from tests.pools.support import Counter, Stage, call, die, wait_for_file


@pytest.fixture(params=["workers", "actors"])
def run_all(request, pool):
    """Maps over tasks, each of which is a function to call."""
    if request.param == "workers":
        return functools.partial(pool.map, call)
    return functools.partial(pool.actors(Counter).map, "apply")


def giving(values):
    return (functools.partial(int, value) for value in values)


def test_results_keep_their_order_and_input_is_read_lazily(run_all):
    numbers = itertools.count()
    results = run_all(giving(numbers))
    assert next(results) == 0 and next(numbers) <= 70
    assert list(run_all(giving(range(1500)))) == list(range(1500))
    assert list(run_all([])) == []


def test_a_slow_item_holds_up_no_other(run_all, tmp_path):
    gate = tmp_path / "gate"
    tasks = [functools.partial(wait_for_file, gate), *giving(range(20)), gate.touch]
    assert list(run_all(tasks))[1:-1] == list(range(20))


@pytest.mark.parametrize("fault", ["function", "input", "sending"])
def test_an_error_comes_in_its_place(run_all, fault):
    def tasks():
        yield from giving(range(300))
        if fault == "input":
            raise ValueError("no more")
        yield from giving(["x" if fault == "function" else threading.Lock(), 1, 2])

    seen = []
    with pytest.raises(SerializationError if fault == "sending" else ValueError):
        for result in run_all(tasks()):
            seen.append(result)
    assert seen == list(range(300))


def test_items_are_retried_only_when_asked(run_all, pool, tmp_path):
    def once(name, fault):
        if not (tmp_path / name).exists():
            (tmp_path / name).touch()
            fault()
        return 0

    def tasks(name, fault):
        return [*giving(range(1, 200)), lambda: once(name, fault), *giving(range(200))]

    expected = [*range(1, 200), 0, *range(200)]
    assert list(run_all(tasks("a", lambda: 1 / 0), retries=1)) == expected
    assert list(run_all(tasks("b", die), retries=1)) == expected
    pool.wait()
    with pytest.raises(WorkerLostError, match=r"items? \d+.* failed: worker"):
        list(run_all(tasks("c", die)))


def test_buffers_that_are_refilled_arrive_as_they_were(pool):
    def refill(buffer, value):
        buffer[0] = value
        return buffer

    items = map(functools.partial(refill, [0]), range(300))
    assert list(pool.map(sum, items)) == list(range(300))
    results = pool.map(functools.partial(refill, [0]), range(300))
    assert [value for [value] in results] == list(range(300))


def test_progress_shows_only_on_a_terminal(pool, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    list(pool.map(abs, range(7)))
    assert not screen.getvalue()
    screen.isatty = lambda: True
    list(pool.map(abs, range(7)))
    assert "/7" in screen.getvalue()


def test_all_encodes_once_and_gives_each_actor_its_own_copy(pool):
    class Counted:
        times = 0

        def __reduce__(self):
            Counted.times += 1
            return int, (2,)

    counters = pool.actors(Counter, workers=pool.workers * 2)
    assert [f.wait() for f in counters.all.add(amount=Counted())] == [2] * 4
    assert Counted.times == 1
    for size in 3, 50_000:
        futures = counters[1:].all.bump(torch.zeros(size))
        assert [future.wait() for future in futures] == [size] * 3


def test_remote_keeps_the_result_as_it_was_and_bypasses_the_driver(pool):
    first, second = pool.actors(Counter)
    first.add(3)
    state = first.state.remote()
    first.add(4).wait()
    assert state.owner_name() == "worker0" and second.total_of(state).wait() == 3
    with pytest.raises(TypeError):
        first.add.remote("x").to_here()
    assert rpc.actor("worker0", Counter).add.remote().to_here() == 1


def test_gradients_flow_through_remote(pool):
    stage = rpc.actor("worker0", Stage, (torch.nn.Linear(2, 1),))
    with autograd.context() as context:
        autograd.backward(context, [stage.forward.remote(torch.ones(2)).to_here()])
        assert stage.gradient(context).wait().tolist() == [[1, 1]]


def test_a_map_passes_over_an_actor_until_it_has_been_rebuilt(pool):
    may_go_on = threading.Event()
    counters = pool.actors(Counter, on_restart=lambda _: may_go_on.wait(120))
    pool.kill("worker0")
    tasks = itertools.repeat(rpc.get_worker_info)
    names = (info.name for info in counters.map("apply", tasks))
    assert set(itertools.islice(names, 50)) == {"worker1"}
    may_go_on.set()
    assert "worker0" in names


def test_a_lane_that_is_stuck_gets_no_more_items(run_all, tmp_path, caplog):
    def stick_once():
        if not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            wait_for_file(tmp_path / "gate")

    def tasks():
        yield stick_once
        yield from giving(range(200))

    assert list(run_all(tasks(), retries=1, timeout=2))[1:] == list(range(200))
    (tmp_path / "gate").touch()
    assert caplog.text.count("trying item") == 1


def test_a_map_that_nobody_reads_says_so(pool, caplog):
    pool.map(abs, [1])
    assert "never ran" in caplog.text


def test_retries_hide_no_loss_of_state(pool):
    counters = pool.actors(Counter)
    torch.futures.wait_all(counters.all.add(10))
    results = counters.map("peek", itertools.repeat(0), retries=1)
    seen = {next(results)}
    pool.kill("worker0")
    pool.wait()
    seen.update(itertools.islice(results, 1000))
    pool.kill("worker1")
    with pytest.raises(ActorRestartedError):
        seen.update(results)
    assert seen == {10}


def test_stop_iteration_is_not_taken_for_the_end(pool):
    with pytest.raises(RpcError, match=r"item 0 .* raised StopIteration"):
        list(pool.map(next, [iter([])]))
