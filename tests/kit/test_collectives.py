"""What the user sees when the ranks' collectives do not match."""

import re

import pytest

from tests.kit.reports import run_module

SOURCE = """
from datetime import timedelta
import torch, torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

# A test that waited for this timeout would outlast the whole run's.
trio = dist_init(world_size=3, setup_rpc=False, setup_process_group=True, timeout=999)

def odd_one(cluster, usual, odd):
    return odd if cluster.rank == 2 else usual

@trio
def test_dtype(cluster):
    dtype = odd_one(cluster, torch.float32, torch.int32)
    dist.all_reduce(torch.ones(4, dtype=dtype))  # dtype

@trio
def test_shape(cluster):
    dist.all_reduce(torch.ones(odd_one(cluster, 4, 4000)))

@trio
def test_layout(cluster):
    dist.all_reduce(odd_one(cluster, torch.ones(2, 3), torch.ones(3, 2).t()))

@trio
def test_reduction(cluster):
    op = odd_one(cluster, dist.ReduceOp.SUM, dist.ReduceOp.MAX)
    dist.all_reduce(torch.ones(4), op)

@trio
def test_root(cluster):
    dist.broadcast(torch.ones(4), odd_one(cluster, 0, 1))

@trio
def test_operation(cluster):
    dist.all_reduce(torch.ones(7))  # matched
    if cluster.rank == 2:
        dist.barrier()  # barrier
    else:
        dist.all_reduce(torch.ones(4))

@trio
def test_order(cluster):
    steps = [lambda t: dist.broadcast(t, 0), dist.all_reduce]
    for step in odd_one(cluster, steps, steps[::-1]):
        step(torch.ones(4))

@trio
def test_splits(cluster):
    splits = odd_one(cluster, [1, 1, 1], [2, 0, 1])
    dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 1], splits)

@trio
def test_functional(cluster):
    how = odd_one(cluster, "sum", "min")
    functional.all_reduce(torch.ones(4), how, dist.group.WORLD).wait()  # functional

@trio
def test_transfer(cluster):
    if cluster.rank == 0:
        dist.send(torch.ones(4), 1)
    if cluster.rank == 1:
        dist.recv(torch.ones(4, dtype=torch.int32), 0)

@trio
def test_unmatched(cluster):
    if cluster.rank == 0:
        dist.all_reduce(torch.ones(4), async_op=True)  # unmatched

@trio
def test_unmatched_send(cluster):
    if cluster.rank == 0:
        dist.isend(torch.ones(4), 2, tag=5)

@trio
def test_left_out(cluster):
    if cluster.rank != 2:
        dist.all_reduce(torch.ones(4))  # left out

@pytest.mark.parametrize("rpc_backend", ["grpc"])
@dist_init(world_size=2, setup_process_group=True, timeout=999)
def test_beside_rpc(cluster):
    if cluster.rank == 0:
        dist.barrier()

@trio
def test_ring_of_receives(cluster):
    dist.recv(torch.ones(1), (cluster.rank + 1) % 3)

@trio
def test_crossed_groups(cluster):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if cluster.rank < 2:
        dist.all_reduce(torch.ones(1), group=groups[cluster.rank])

@trio
def test_uneven_ddp(cluster):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    for _ in range(odd_one(cluster, 3, 4)):
        model(torch.ones(2)).backward()  # backward

@trio
def test_cleanup_after_an_error(cluster):
    try:
        assert cluster.rank != 2, "the real cause"
        dist.all_reduce(torch.ones(4))
    finally:
        dist.barrier()

@dist_init(world_size=2, setup_rpc=False)
def test_own_group(cluster):
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(3, 2) if cluster.rank else torch.ones(2, 3))

@trio
def test_skip(cluster):
    if cluster.rank == 2:
        pytest.skip("not here")
    dist.new_group([0, 1, 2])

@trio
def test_sound_variety(cluster):
    rank, pair = cluster.rank, dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(torch.ones(rank + 1)[:1], group=pair)
    dist.broadcast(torch.tensor(1.0) if rank == 0 else torch.zeros(1), 0)
    dist.gather(torch.ones(2), list(torch.ones(3, 2)) if rank == 1 else None, 1)
    dist.all_gather_object([None] * 3, "x" * rank)
    shares = torch.ones(3 * rank + 3)
    dist.all_to_all_single(torch.ones(6), shares, [1, 2, 3], [rank + 1] * 3)
    if rank == 0:
        assert {dist.recv(torch.ones(2)) for _ in range(2)} == {1, 2}
        with pytest.raises((RuntimeError, ValueError)):  # gloo never starts it
            dist.all_gather([torch.ones(9)] * 3, torch.ones(1))
    else:
        dist.send(torch.ones(rank), 0)
    dist.monitored_barrier()

@trio
def test_sound_under_tracers(cluster):
    from torch.distributed.tensor.debug import CommDebugMode

    @torch.compile(backend="eager")
    def step(tensor):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()  # a graph break
        return tensor + 1

    assert step(torch.ones(1)) == 10
    with CommDebugMode() as mode:
        dist.all_reduce(torch.ones(1))
    assert mode.get_total_counts() == 1

@trio
def test_sound_though_slow(cluster):
    late = threading.Timer(1.5, dist.barrier)
    if cluster.rank == 2:
        late.start()
        cluster.wait("through")
        late.join()
    else:
        dist.barrier()
        cluster.post("through")

@trio
def test_sound_timeout(cluster):
    hasty = dist.new_group()
    hasty._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=2))
    if cluster.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(torch.ones(1), group=hasty)

@trio
def test_sound_watchdog(cluster):
    group = dist.new_group([0, 1])
    if cluster.rank == 0:
        with pytest.raises(RuntimeError, match="failed to pass"):
            dist.monitored_barrier(group, timeout=timedelta(seconds=11))
    dist.barrier()

@dist_init(world_size=2, setup_process_group=True)
def test_sound_by_rpc(cluster):
    if cluster.rank == 0:
        future = cluster.rpc.rpc_async(1, lambda: time.sleep(1.5) or dist.barrier())
        dist.barrier()
        future.wait()

@dist_init(check_collectives=False)
@trio
def test_sound_opt_out(cluster):
    dist.all_reduce(torch.ones(4, dtype=odd_one(cluster, torch.float32, torch.int32)))

@trio
def test_sound_delay(cluster):
    slow = cluster.collective_faults.delay("all_reduce", seconds=1.5, count=1, skip=1)
    if cluster.rank != 2:
        slow.end()
    start = time.monotonic()
    dist.barrier()
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    assert time.monotonic() - start >= 1.5 and slow.hits == (cluster.rank == 2)
    with pytest.raises(ValueError, match="unknown collective 'allreduce'; choose"):
        cluster.collective_faults.kill("allreduce")

@trio
def test_sound_fault_on_a_functional_call(cluster):
    rule = cluster.collective_faults.delay("all_gather_single", seconds=0)
    functional.all_gather_tensor(torch.ones(1), 0, dist.group.WORLD).wait()
    assert rule.hits == 1

@trio
def test_sound_kill(cluster):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    if cluster.rank == 2:
        cluster.collective_faults.kill("all_reduce", skip=1)
    model(torch.ones(2)).backward()
    cluster.barrier()
    if cluster.rank == 2:
        dist.all_reduce(torch.ones(1))
        pytest.fail("it survived")
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=5))
    cluster.wait_until_node_failure(2)

@dist_init(world_size=64, setup_rpc=False, process_group_backend="nccl")
class TestDevices:
    @dist_init(world_size=1 + torch.cuda.device_count())
    def test_too_few_gpus(self):
        pass

    @dist_init(world_size=2, process_group_backend="cpu:gloo")
    def test_sound_device(self, cluster):
        assert cluster.device == torch.device("cpu") and dist.is_initialized()

    @dist_init(world_size=1, process_group_backend="glue")
    def test_unknown_backend(self):
        pass
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_module(tmp_path_factory.mktemp("collectives"), SOURCE)


def test_a_mismatch_leads_with_a_table_of_calls_and_lines(run):
    line = run.line_of("# dtype")
    assert run.failure("test_dtype").splitlines()[:5] == [
        "the ranks disagree on the dtype of collective 1 in the default group",
        "",
        f"  rank 0  all_reduce(float32, [4], SUM)  {line}",
        f"  rank 1  all_reduce(float32, [4], SUM)  {line}",
        f"  rank 2  all_reduce(int32, [4], SUM)    {line}",
    ]


@pytest.mark.parametrize(
    ("test", "aspect", "row"),
    [
        ("shape", "shape", "rank 2  all_reduce(float32, [4000], SUM)"),
        ("layout", "memory layout", "all_reduce(float32, [2, 3], SUM, strides=[1, 2])"),
        ("reduction", "reduction", "rank 2  all_reduce(float32, [4], MAX)"),
        ("root", "root", "rank 2  broadcast(float32, [4], root=1)"),
        ("operation", "operation", "rank 2  barrier()"),
        ("order", "operation, or the order", "rank 2  all_reduce(float32, [4], SUM)"),
        ("splits", "split sizes", "sends=[2, 0, 1], receives=[1, 1, 1])"),
        ("functional", "reduction", "rank 2  all_reduce(float32, [4], MIN)"),
        ("transfer", "dtype", "rank 1  recv(int32, [4], src=0)"),
        ("own_group", "shape", "rank 1  all_reduce(float32, [3, 2], SUM)"),
    ],
)
def test_each_kind_of_disagreement_is_named(run, test, aspect, row):
    report = run.failure(f"test_{test}")
    assert f"disagree on the {aspect}" in report.splitlines()[0]
    assert row in report
    assert "crashed" not in report.partition("As a result")[0]


def test_the_table_points_at_the_users_own_lines(run):
    report = run.failure("test_operation")
    assert re.search(rf"rank 2  barrier\(\) +{run.line_of('# barrier')}\n", report)
    last = f"all_reduce(float32, [7], SUM) at {run.line_of('# matched')}"
    assert f"The last that matched: {last}" in report
    assert run.line_of("# functional") in run.failure("test_functional")
    assert run.line_of("# backward") in run.failure("test_uneven_ddp")


def test_a_collective_in_cleanup_does_not_hide_the_error_before_it(run):
    report = run.failure("test_cleanup_after_an_error")
    assert "while handling AssertionError: the real cause" in report


def test_an_unmatched_call_fails_though_nobody_waits_for_it(run):
    report = run.failure("test_unmatched")
    line = run.line_of("# unmatched")
    assert report.startswith(f"rank 0's all_reduce at {line} was never matched")
    assert "rank 1  (not called)" in report
    report = run.failure("test_unmatched_send")
    assert "rank 0  send(float32, [4], dst=2, tag=5)" in report


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("left_out", ["rank 2  (not called)", "rank 2 has finished the test's body"]),
        ("beside_rpc[grpc]", ["rank 0  barrier()"]),
        ("ring_of_receives", ["rank 2  recv(float32, [1], src=0)"]),
        (
            "crossed_groups",
            ["ranks 0, 1 (torch names it '2') is", "rank 0  (not called)"],
        ),
        ("uneven_ddp", ["rank 2  all_reduce(float32, [3], SUM)"]),
    ],
)
def test_a_deadlock_is_reported_without_waiting_for_the_timeout(run, test, expected):
    report = run.failure(f"test_{test}")
    assert report.startswith("the test deadlocked: every rank waits for another")
    assert [text for text in [*expected, "Stacks of rank"] if text not in report] == []


def test_ranks_that_wait_for_one_that_skipped_end_as_skipped(run):
    assert run.skip_reason("test_skip") == "not here"


@pytest.mark.parametrize(
    "test",
    [
        "variety",
        "under_tracers",
        "though_slow",
        "timeout",
        "watchdog",
        "by_rpc",
        "opt_out",
        "delay",
        "kill",
        "device",
    ],
)
def test_sound_programs_pass(run, test):
    run.assert_passed(f"test_sound_{test}")


def test_a_backend_that_cannot_run_says_why(run):
    assert "nccl needs a GPU for each rank" in run.skip_reason("test_too_few_gpus")
    report = run.failure("test_unknown_backend")
    assert "unknown process-group backend 'glue'; choose from" in report


def test_the_check_can_be_turned_off_for_a_run(run):
    again = run.again("-k", "test_dtype", "--rpc-no-check-collectives")
    again.assert_passed("test_dtype")
