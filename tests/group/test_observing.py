"""Metrics, Prometheus, traces and the status command, on live groups."""

import collections
import json
import os

import prometheus_client
import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.cli import main
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.observe import LATENCY_BOUNDS
from rpctest import dist_init
from tests.group import support
from tests.group.support import BACKENDS, SECRET, join, leave, starts_itself
from tests.ranks import on_rank_zero

NEG = "torch:neg"


def calls_of(function, direction):
    (found,) = [
        call
        for call in rpc.metrics().calls
        if (call.function, call.direction) == (function, direction)
    ]
    return found


def gauge(name):
    return rpc.metrics().gauges[name]


@on_rank_zero()
def test_metrics_count_calls_bytes_and_latency():
    size = 400_000
    for _ in range(3):
        rpc.rpc_sync(1, torch.neg, (torch.ones(size // 2)[::2],))
    with pytest.raises(TypeError):
        rpc.rpc_sync(1, torch.neg)
    ours, theirs = calls_of(NEG, "outgoing"), rpc.rpc_sync(
        1, calls_of, (NEG, "incoming")
    )
    assert (ours.peer, ours.count, ours.failures) == ("worker1", 4, 1)
    assert 3 * size < ours.bytes_sent < 3 * size + 1000
    assert 3 * size < ours.bytes_received < 3 * size + 5000
    assert theirs.peer == "worker0" and theirs.bytes_received >= 3 * size
    assert sum(ours.buckets) == 4
    floors = zip(ours.buckets, (0, *LATENCY_BOUNDS), strict=True)
    ceilings = zip(ours.buckets, LATENCY_BOUNDS, strict=False)
    assert (
        sum(n * b for n, b in floors) < ours.seconds < sum(n * b for n, b in ceilings)
    )
    assert support.peer_metrics("worker1").bytes_sent > ours.bytes_sent


@dist_init(world_size=2, rpc_options={"num_worker_threads": 1, "max_worker_threads": 1})
def test_gauges(cluster):
    if cluster.rank == 0:
        with autograd.context():
            rref = rpc.remote(1, torch.ones, (1,))
            rref.to_here()
            cluster.wait_until(lambda: not rpc.calls_in_flight(), "`remote`'s answer")
            futures = [rpc.rpc_async(1, support.block) for _ in range(3)]
            assert (gauge("calls_in_flight"), gauge("held_rrefs")) == (3, 1)
            cluster.post("called")
            torch.futures.wait_all(futures)
    else:
        cluster.wait("called")  # the RRef's own messages pass through the queue too
        cluster.wait_until(lambda: gauge("queued_calls") == 2, "two calls to queue")
        assert (gauge("owned_rrefs"), gauge("autograd_contexts")) == (1, 1)
        support.release()


@starts_itself(world_size=1)
def test_prometheus(cluster):
    registry = prometheus_client.CollectorRegistry()
    registry.register(rpc.prometheus_collector())
    assert prometheus_client.generate_latest(registry) == b""
    for metrics, count in (True, 2), (False, None):
        join(None, metrics=metrics, init_method=f"{cluster.init_method}{metrics}")
        for _ in range(2):
            rpc.rpc_sync(0, torch.neg, (torch.ones(1),))
        me = {"worker": "worker0"}
        labels = {**me, "direction": "outgoing", "peer": "worker0", "function": NEG}
        sample = registry.get_sample_value
        assert sample("rpcbackends_call_seconds_count", labels) == count
        assert sample("rpcbackends_live_peers", me) == 0
        assert b"# TYPE" in prometheus_client.generate_latest(registry)
        rpc.shutdown()


def relay(tensor):
    return rpc.rpc_sync(2, torch.neg, (tensor * 2,))


def arrows_in(path):
    """Return how often each kind of arrow occurs. Each end must lie on a slice."""
    events = json.loads(path.read_text())["traceEvents"]
    workers = {
        e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"
    }
    slices = {(e["pid"], e["tid"], e["ts"]): e for e in events if e["ph"] == "X"}
    assert min(start for *_, start in slices) >= 0
    ends = collections.defaultdict(dict)
    for event in events:
        if event["ph"] in "sf":
            on = slices[event["pid"], event["tid"], event["ts"]]
            ends[event["id"]][event["ph"]] = on
    assert all(pair["s"]["ts"] <= pair["f"]["ts"] for pair in ends.values())
    arrows = collections.Counter(
        (workers[pair["s"]["pid"]], workers[pair["f"]["pid"]], pair["s"]["name"])
        for pair in ends.values()
    )
    return arrows, {
        workers[e["pid"]] for e in slices.values() if e["cat"] == "backward"
    }


@on_rank_zero(world_size=3)
def test_a_trace_joins_callers_to_callees_backward_included(tmp_path):
    earlier = rpc.rpc_async(1, support.block)
    with rpc.trace(tmp_path / "trace.json"), autograd.context() as context:
        output = rpc.rpc_sync(1, relay, (torch.ones(2, requires_grad=True),))
        autograd.backward(context, [output.sum()])
        rpc.rpc_sync(1, support.release)
        earlier.wait()
    arrows, ran_backward = arrows_in(tmp_path / "trace.json")
    assert arrows["worker0", "worker1", f"{__name__}:relay"] == 1
    assert arrows["worker1", "worker2", NEG] == 1
    for sender, receiver in (0, 1), (1, 2), (2, 1), (1, 0):
        assert arrows[f"worker{sender}", f"worker{receiver}", "send"] == 1
    assert {"worker0", "worker1"} <= ran_backward


@dist_init(world_size=3)
def test_a_trace_survives_a_lost_worker_and_an_exception(cluster, tmp_path):
    if cluster.rank == 0:
        with pytest.raises(KeyError), rpc.trace(tmp_path / "trace.json"):
            rpc.rpc_sync(1, abs, (1,))
            cluster.kill(2)
            raise KeyError
        assert arrows_in(tmp_path / "trace.json")[0] == {
            ("worker0", "worker1", "builtins:abs"): 1
        }
    cluster.barrier()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself(world_size=3)
def test_status_shows_workers_and_calls_to_those_who_know_the_secret(
    cluster, backend, monkeypatch, capsys
):
    join(backend, secret=SECRET)
    if cluster.rank == 0:
        with pytest.raises(RpcTimeoutError):  # so only its callee still knows of it
            rpc.rpc_sync(2, support.block, timeout=0.01)
        waiting = rpc.rpc_async(1, support.block)
        cluster.wait("running")
        command = ["status", rpc.get_address(), "--timeout=60"]
        assert main(command) == 2
        printed = capsys.readouterr()
        assert "the same secret" in printed.err and not printed.out

        monkeypatch.setenv("RPCBACKENDS_SECRET", SECRET)
        assert main(command) == 0
        workers, calls = [
            [line.replace("|", " ").split() for line in table.splitlines()]
            for table in capsys.readouterr().out.strip().split("\n\n")
        ]
        assert [row[0] for row in workers[-3:]] == ["worker0", "worker1", "worker2"]
        assert str(os.getpid()) in workers[-3]
        blocked = [row[:2] for row in calls if row[2].endswith(":block")]
        assert sorted(blocked) == [["worker0", "worker1"], ["worker0", "worker2"]]
        for rank in 1, 2:
            rpc.rpc_sync(rank, support.release)
        waiting.wait()
    elif cluster.rank == 2:
        cluster.wait_until(rpc.calls_in_flight, "the call to arrive")
        cluster.post("running")
    leave()


@pytest.mark.parametrize("far", ["tcp", "grpc"])
@starts_itself()
def test_status_reaches_a_hybrid_workers_port_under_any_name(cluster, far, capsys):
    join("hybrid", between_hosts=far, advertised_host="localhost")
    if cluster.rank == 0:
        port = rpc.get_address().rpartition("@")[2]
        for address in f"grpc://{port}", f"tcp://{port}", f"hybrid://@{port}":
            assert main(["status", address, "--json", "--timeout=60"]) == 0
            assert len(json.loads(capsys.readouterr().out)["workers"]) == 2
    leave()


@starts_itself()
def test_status_finds_this_hosts_workers_and_names_a_frozen_one(cluster, hosts, capsys):
    hosts[0].enter()  # where no other group runs
    join("hybrid")
    cluster.barrier()
    if cluster.rank == 0:
        with cluster.freeze(1):
            assert main(["status", "--json", "--timeout=2"]) == 1
        first, second = json.loads(capsys.readouterr().out)["workers"]
        assert first["pid"] == os.getpid()
        assert (second["name"], second["error"]) == ("worker1", "no answer in 2 s")
    leave()


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["127.0.0.1:1"], "BACKEND://HOST:PORT"),
        (["grpc://127.0.0.1"], "HOST:PORT"),
        (["pigeon://127.0.0.1:1"], "pigeon"),
        (["grpc://127.0.0.1:1", "--timeout=0"], "--timeout must be more than zero"),
    ],
)
def test_status_names_a_bad_argument(arguments, complaint, capsys):
    assert main(["status", *arguments]) == 2
    assert complaint in capsys.readouterr().err
