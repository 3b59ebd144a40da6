"""Backward across workers. Local autograd defines what is right."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rpctest import ExecMode, current_cluster, dist_init
from rpctest.conformance.cases.support import (
    assert_close,
    call,
    echo,
    fail,
    fetch,
    hold,
    hold_in_backward,
    leaf,
    make_asynchronous,
    on_rank_zero,
    read_counter,
    wait_for_counter,
)


def assert_matches_local(mode, loss_of, *leaves):
    """Check that `loss_of(mode)` gives the leaves what plain autograd gives them."""
    loss_of(ExecMode.LOCAL).backward()
    expected = {tensor: tensor.grad for tensor in leaves if tensor.grad is not None}
    assert expected, "the case must have a gradient to compare"
    for tensor in leaves:
        tensor.grad = None

    found = gradients_of(lambda: loss_of(mode))
    assert [tensor in found for tensor in leaves] == [t in expected for t in leaves]
    for tensor, gradient in expected.items():
        assert_close(found[tensor], gradient)
    assert all(tensor.grad is None for tensor in leaves)


def gradients_of(make_loss):
    autograd = current_cluster().autograd
    with autograd.context() as context_id:
        autograd.backward(context_id, [make_loss()])
        return autograd.get_gradients(context_id)


def owner_gradient(rref, context_id):
    return current_cluster().autograd.get_gradients(context_id)[rref.local_value()]


def trainable(values):
    return torch.tensor(values, requires_grad=True)


def square(tensor):
    return tensor * tensor


def blend(first: torch.Tensor, second: torch.Tensor):
    return first.sin() * second + first


def forward_to(mode, worker, func, *args):
    return mode.call(worker, func, *args).tanh()


# The shapes of a graph


@dist_init(world_size=2)
@on_rank_zero
def test_torch_operator(exec_mode):
    a, b = leaf(2, 3), leaf(3, 4)
    assert_matches_local(
        exec_mode, lambda mode: mode.call("worker1", torch.matmul, a, b).sum(), a, b
    )


@dist_init(world_size=2)
@on_rank_zero
def test_python_function_with_broadcasting(exec_mode):
    a, b = leaf(2, 3), leaf(3)

    def loss_of(mode):
        return mode.call("worker1", blend, a.exp(), second=b).pow(2).mean()

    assert_matches_local(exec_mode, loss_of, a, b)


@dist_init(world_size=2)
def test_script_function(cluster, exec_mode):
    scripted, a, b = torch.jit.script(blend), leaf(3), leaf(3)
    cluster.barrier()
    peer = cluster.name(1 - cluster.rank)
    assert_matches_local(
        exec_mode, lambda mode: mode.call(peer, scripted, a, b).sum(), a, b
    )
    cluster.barrier()


@dist_init(world_size=1)
def test_call_to_self(exec_mode):
    x = leaf(3)
    assert_matches_local(
        exec_mode, lambda mode: mode.call("worker0", square, x).sum(), x
    )


@dist_init(world_size=3)
@on_rank_zero
def test_several_round_trips(exec_mode):
    x, weights = leaf(2, 2), [leaf(2, 2) for _ in range(4)]

    def loss_of(mode):
        hidden = x
        for step, weight in enumerate(weights):
            hidden = mode.call(f"worker{1 + step % 2}", torch.mm, hidden, weight).tanh()
        return hidden.sum()

    assert_matches_local(exec_mode, loss_of, x, *weights)


@dist_init(world_size=3)
@on_rank_zero
def test_nested_calls_that_return_to_the_root(exec_mode):
    x = leaf(3)

    def loss_of(mode):
        route = [forward_to, mode, "worker2", forward_to, mode, "worker0", square]
        return mode.call("worker1", *route, x).sum()

    assert_matches_local(exec_mode, loss_of, x)


@dist_init(world_size=3)
@on_rank_zero
def test_branches_that_share_an_intermediate(exec_mode):
    x = leaf(3)

    def loss_of(mode):
        shared = x.exp()
        left = mode.call("worker1", square, shared)
        right = mode.call("worker2", torch.sin, shared)
        return (left * right + shared).sum()

    assert_matches_local(exec_mode, loss_of, x)


@dist_init(world_size=2, rpc_options={"num_worker_threads": 2})
@on_rank_zero
def test_residual_chain_longer_than_the_thread_pool(cluster):
    x = leaf(3)

    def loss_of(mode):
        hidden = x
        for _ in range(25):
            hidden = hidden + mode.call("worker1", torch.sin, hidden) / 10
        return hidden.sum()

    assert_matches_local(ExecMode.SYNC, loss_of, x)


@dist_init(world_size=2)
@on_rank_zero
def test_tensor_passed_twice_and_returned_unchanged(exec_mode):
    x = leaf(3)

    def loss_of(mode):
        return (mode.call("worker1", blend, x, x) * mode.call("worker1", echo, x)).sum()

    assert_matches_local(exec_mode, loss_of, x)


@dist_init(world_size=2)
@on_rank_zero
def test_different_dtypes(exec_mode):
    single, double = leaf(3, dtype=torch.float32), leaf(3, dtype=torch.float64)
    complex_ = leaf(3, dtype=torch.complex128)

    def loss_of(mode):
        product = mode.call("worker1", torch.mul, single, double)
        return mode.call("worker1", torch.mul, product, complex_).abs().sum()

    assert_matches_local(exec_mode, loss_of, single, double, complex_)


def combine(named):
    return {"sum": named["a"] + named["rest"][0], "product": [named["a"].prod()]}


@dist_init(world_size=2)
@on_rank_zero
def test_views_inside_containers(exec_mode):
    table = leaf(3, 3)

    def loss_of(mode):
        result = mode.call("worker1", combine, {"a": table[:, 1], "rest": [table.t()]})
        return result["sum"].sin().sum() * result["product"][0]

    assert_matches_local(exec_mode, loss_of, table)


def three_outputs(tensor):
    return tensor.sin(), tensor.exp(), tensor.argmax()


@dist_init(world_size=2)
@on_rank_zero
def test_multiple_outputs(exec_mode):
    x = leaf(3)

    def loss_of(mode):
        sines, powers, largest = mode.call("worker1", three_outputs, x)
        return sines.sum() * powers[largest]

    assert_matches_local(exec_mode, loss_of, x)


@dist_init(world_size=2)
@on_rank_zero
def test_multiple_roots(cluster):
    x = trainable([1.0, 2.0])
    with cluster.autograd.context() as context_id:
        squares = call("worker1", square, x)
        roots = [squares.sum(), squares[0] * 10, x.sum()]
        cluster.autograd.backward(context_id, roots=roots)
        assert cluster.autograd.get_gradients(context_id)[x].tolist() == [23, 5]


def double_in_place(tensor):
    return tensor.mul_(2)


@dist_init(world_size=2)
@on_rank_zero
def test_received_tensors_can_be_changed_in_place(exec_mode):
    x = leaf(3)

    def loss_of(mode):
        return mode.call("worker1", double_in_place, x.sin()).add_(1).pow(2).sum()

    assert_matches_local(exec_mode, loss_of, x)


# What gets no gradient


@dist_init(world_size=2)
@on_rank_zero
def test_unused_output(exec_mode):
    x = leaf(3)
    assert_matches_local(
        exec_mode, lambda mode: mode.call("worker1", three_outputs, x)[1].sum(), x
    )


def square_each(*tensors):
    return [square(tensor) for tensor in tensors]


@dist_init(world_size=2)
@on_rank_zero
def test_leaf_behind_an_unused_output_gets_no_gradient(exec_mode):
    used, unused = leaf(2), leaf(2)

    def loss_of(mode):
        return mode.call("worker1", square_each, used, unused)[0].sum()

    assert_matches_local(exec_mode, loss_of, used, unused)


def square_first(first, ignored):
    return square(first)


@dist_init(world_size=2)
@on_rank_zero
def test_unused_argument_gets_no_gradient(exec_mode):
    used, unused = leaf(2), leaf(2)

    def loss_of(mode):
        return mode.call("worker1", square_first, used, unused).sum()

    assert_matches_local(exec_mode, loss_of, used, unused)


class AddWithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, offset):
        return tensor + offset

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def add_without_gradient(tensor, offset):
    return AddWithoutGradient.apply(tensor, offset)


@dist_init(world_size=2)
@on_rank_zero
def test_none_from_a_backward_function_does_not_become_zeros(cluster):
    x, offset = leaf(2), leaf(2)

    def loss_of(mode):
        return mode.call("worker1", add_without_gradient, x, offset).sum()

    assert_matches_local(ExecMode.SYNC, loss_of, x, offset)


@dist_init(world_size=3)
@on_rank_zero
def test_unused_result_neither_blocks_nor_contributes(exec_mode):
    used, unused = leaf(2), leaf(2)

    def loss_of(mode):
        shared = used.exp()
        mode.call("worker1", blend, shared, unused)
        mode.call("worker2", square, shared)
        return mode.call("worker1", square, shared).sum()

    assert_matches_local(exec_mode, loss_of, used, unused)


@dist_init(world_size=2)
@on_rank_zero
def test_backward_does_not_wait_for_an_unfinished_call(cluster):
    x, side_calls = trainable([3.0]), []

    def make_loss():
        side_calls.append(cluster.rpc.rpc_async("worker1", hold, args=(x,)))
        return call("worker1", square, x).sum()

    assert gradients_of(make_loss)[x].tolist() == [6]
    cluster.post("release")
    assert side_calls[0].wait().tolist() == [3]


@dist_init(world_size=2)
@on_rank_zero
def test_tensors_that_need_no_gradient(exec_mode):
    x, constant = leaf(3), torch.rand(3)

    def loss_of(mode):
        scale = mode.call("worker1", square, constant)
        assert not scale.requires_grad
        return mode.call("worker1", blend, scale, x).sum()

    assert_matches_local(exec_mode, loss_of, x, constant)


@dist_init(world_size=2)
@on_rank_zero
def test_call_under_no_grad_stays_out_of_the_graph(exec_mode):
    x, other = leaf(3), leaf(3)

    def loss_of(mode):
        with torch.no_grad():
            target = mode.call("worker1", blend, x, other)
        return (mode.call("worker1", square, x) * target).sum()

    assert_matches_local(exec_mode, loss_of, x, other)


@dist_init(world_size=2)
@on_rank_zero
def test_call_outside_a_context_is_not_recorded(cluster):
    x = trainable([3.0])
    earlier = call("worker1", square, x)

    def gradient_beside(factor):
        return gradients_of(lambda: (factor * call("worker1", square, x)).sum())[x]

    assert gradient_beside(earlier.detach().requires_grad_()).tolist() == [54]
    # Without the detach, a runtime may refuse, as the graph was cut by mistake.
    try:
        assert gradient_beside(earlier).tolist() == [54]
    except RuntimeError as error:
        assert "not recorded" in str(error)


# Modules, hooks and custom functions


@dist_init(world_size=2)
@on_rank_zero
def test_parameter_as_an_argument(exec_mode):
    weight = torch.nn.Parameter(torch.rand(3))

    def loss_of(mode):
        return (mode.call("worker1", square, weight) + weight).sum()

    assert_matches_local(exec_mode, loss_of, weight)


@dist_init(world_size=2)
@on_rank_zero
def test_module_as_the_function_passes_gradients_to_its_input(cluster):
    model, rows = torch.nn.Linear(3, 2).double(), leaf(4, 3)

    def loss_of(mode):
        return mode.call("worker1", model, rows).sin().sum()

    assert_matches_local(ExecMode.SYNC, loss_of, rows)


@dist_init(world_size=2)
@on_rank_zero
def test_module_that_is_sent_gets_gradients_for_its_parameters(cluster):
    model, rows = torch.nn.Linear(3, 2).double(), leaf(4, 3)

    def loss_of(mode):
        return mode.call("worker1", model, rows).sin().sum()

    assert_matches_local(ExecMode.SYNC, loss_of, rows, *model.parameters())


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, scale):
        ctx.scale = scale
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


def reverse_gradient(tensor, scale):
    return ReverseGradient.apply(tensor, scale)


@dist_init(world_size=2)
@on_rank_zero
def test_custom_function(exec_mode):
    x = leaf(3)

    def loss_of(mode):
        there = mode.call("worker1", reverse_gradient, reverse_gradient(x, 2), 3)
        return there.sin().sum()

    assert_matches_local(exec_mode, loss_of, x)


def checkpointed_blend(first, second):
    return checkpoint(blend, first, second, use_reentrant=False)


@dist_init(world_size=2)
@on_rank_zero
def test_checkpoint_on_the_callee(cluster):
    a, b = leaf(3), leaf(3)

    def loss_of(mode):
        return mode.call("worker1", checkpointed_blend, a, b).sum()

    assert_matches_local(ExecMode.SYNC, loss_of, a, b)


@dist_init(world_size=2)
@on_rank_zero
def test_sparse_gradient(exec_mode):
    table, rows = leaf(6, 2), torch.tensor([4, 1, 4])
    look_up = functools.partial(torch.nn.functional.embedding, sparse=True)

    def loss_of(mode):
        return sum(mode.call("worker1", look_up, rows, table).sum() for _ in range(2))

    assert_matches_local(exec_mode, loss_of, table)


def clip_gradient(tensor):
    result = tensor * 5
    result.register_hook(lambda gradient: gradient.clamp(max=0.5))
    return result


@dist_init(world_size=2)
@on_rank_zero
def test_hooks_on_intermediates(exec_mode):
    x = leaf(3)

    def loss_of(mode):
        return mode.call("worker1", clip_gradient, clip_gradient(x) / 8).sum()

    assert_matches_local(exec_mode, loss_of, x)


@dist_init(world_size=3)
@on_rank_zero
def test_leaf_hook_runs_once_on_the_whole_gradient(exec_mode):
    x, seen = trainable([1.0, 2.0]), []

    def negate(gradient):
        seen.append(gradient.tolist())
        return -gradient

    def make_loss():
        parts = [exec_mode.call(f"worker{rank}", square, x * rank) for rank in (1, 2)]
        return (parts[0] + parts[1] + x).sum()

    x.register_hook(negate)
    assert gradients_of(make_loss)[x].tolist() == [-11, -21]
    assert seen == [[11, 21]]


# RRefs and parameter servers


def multiply_by(rref, tensor):
    return rref.to_here() * tensor


@dist_init(world_size=3)
@on_rank_zero
def test_rref_on_a_third_worker(cluster, exec_mode):
    x = trainable([1.0, 2.0])
    weight = cluster.rpc.remote("worker2", trainable, args=([3.0, 4.0],))
    with cluster.autograd.context() as context_id:
        product = exec_mode.call("worker1", multiply_by, weight, x)
        cluster.autograd.backward(context_id, [product.sum()])
        assert cluster.autograd.get_gradients(context_id)[x].tolist() == [3, 4]
        assert call("worker2", owner_gradient, weight, context_id).tolist() == [1, 2]


def square_of(rref):
    return square(rref.to_here())


@dist_init(world_size=3)
@on_rank_zero
def test_pipeline_of_rrefs(cluster):
    x = trainable([1.0, 2.0])

    def make_loss():
        stage = cluster.rpc.remote("worker1", square, args=(x,))
        stage = cluster.rpc.remote("worker2", square_of, args=(stage,))
        return stage.to_here().sum()

    assert gradients_of(make_loss)[x].tolist() == [4, 32]


@dist_init(world_size=3)
@on_rank_zero
def test_rref_fetched_by_two_workers(cluster):
    x = trainable([1.0, 2.0])

    def make_loss():
        squares = cluster.rpc.remote("worker1", square, args=(x,))
        return (squares.to_here() + 2 * call("worker2", fetch, squares)).sum()

    assert gradients_of(make_loss)[x].tolist() == [6, 12]


def make_bags():
    weights = torch.arange(12.0, dtype=torch.float64).reshape(6, 2)
    return torch.nn.EmbeddingBag.from_pretrained(
        weights, freeze=False, mode="sum", sparse=True
    )


def bags_gradient(bags, context_id):
    weight = bags.local_value().weight
    return current_cluster().autograd.get_gradients(context_id)[weight].to_dense()


@dist_init(world_size=2)
@on_rank_zero
def test_embedding_bag_with_tensors_that_need_no_gradient(cluster):
    inputs = torch.tensor([0, 5, 5, 2]), torch.tensor([0, 3]), leaf(4)
    local = make_bags()
    local(*inputs).sin().sum().backward()

    bags = cluster.rpc.remote("worker1", make_bags)
    with cluster.autograd.context() as context_id:
        loss = bags.rpc_sync().forward(*inputs).sin().sum()
        cluster.autograd.backward(context_id, [loss])
        (sample_weights,) = cluster.autograd.get_gradients(context_id).values()
        assert_close(sample_weights, inputs[2].grad)
        table = call("worker1", bags_gradient, bags, context_id)
        assert_close(table, local.weight.grad.to_dense())


def train_against(weight, scale):
    cluster = current_cluster()
    with cluster.autograd.context() as context_id:
        cluster.autograd.backward(context_id, [scale * square_of(weight).sum()])
        return call(weight.owner(), owner_gradient, weight, context_id).tolist()


@dist_init(world_size=3)
@on_rank_zero
def test_trainers_share_a_parameter_server(cluster):
    weight = cluster.rpc.RRef(trainable([1.0, 2.0]))
    futures = [
        cluster.rpc.rpc_async(1 + scale % 2, train_against, args=(weight, scale))
        for scale in range(1, 7)
    ]
    assert [f.wait() for f in futures] == [[2 * n, 4 * n] for n in range(1, 7)]
    assert weight.local_value().grad is None


def square_elsewhere(tensor):
    future = current_cluster().rpc.rpc_async("worker0", square, args=(tensor,))
    return future.then(lambda done: done.wait() * 3)


@dist_init(world_size=2)
def test_async_execution(cluster):
    make_asynchronous(square_elsewhere)
    x = trainable([1.0, 2.0])
    found = gradients_of(lambda: call(1 - cluster.rank, square_elsewhere, x).sum())
    assert found[x].tolist() == [6, 12]


@dist_init(world_size=2)
@on_rank_zero
def test_callback_keeps_the_context_that_attached_it(cluster):
    x = trainable([1.0, 2.0])

    def make_loss():
        future = cluster.rpc.rpc_async("worker1", hold, args=(x,))
        chained = future.then(lambda done: call("worker1", square, done.wait()))
        cluster.post("release")
        return chained.wait().sum()

    assert gradients_of(make_loss)[x].tolist() == [2, 4]


# Contexts


@dist_init(world_size=2)
@on_rank_zero
def test_retain_graph_accumulates(cluster, exec_mode):
    x = trainable([1.0, 2.0])
    with cluster.autograd.context() as context_id:
        loss = exec_mode.call("worker1", square, x).sum()
        for passes in (1, 2, 3):
            cluster.autograd.backward(context_id, [loss], retain_graph=True)
            found = cluster.autograd.get_gradients(context_id)[x]
            assert found.tolist() == [2 * passes, 4 * passes]


@dist_init(world_size=2)
@on_rank_zero
def test_backward_frees_the_remote_graph(cluster):
    with cluster.autograd.context() as context_id:
        loss = call("worker1", square, leaf(2)).sum()
        cluster.autograd.backward(context_id, [loss])
        with pytest.raises(RuntimeError, match="second time"):
            cluster.autograd.backward(context_id, [loss])


@dist_init(world_size=2)
@on_rank_zero
def test_second_loss_over_an_output_that_the_first_left_unused(cluster):
    a, b = trainable([2.0]), trainable([5.0])
    with cluster.autograd.context() as context_id:
        for output in call("worker1", square_each, a, b):
            cluster.autograd.backward(context_id, [output.sum()])
        found = cluster.autograd.get_gradients(context_id)
        assert (found[a].item(), found[b].item()) == (4, 10)


@dist_init(world_size=2)
@on_rank_zero
def test_gradients_do_not_alias_each_other(cluster):
    a, b = leaf(2), leaf(2)
    found = gradients_of(lambda: (call("worker1", echo, a + b) * 2).sum())
    found[a].zero_()
    assert found[b].tolist() == [2, 2]


@dist_init(world_size=2)
@on_rank_zero
def test_context_leaves_dot_grad_and_plain_backward_alone(cluster):
    x = trainable([3.0])
    x.grad = torch.tensor([100.0])
    for _ in range(2):
        assert gradients_of(lambda: call("worker1", square, x).sum())[x].item() == 6
    assert x.grad.item() == 100
    x.sum().backward()
    assert x.grad.item() == 101


@dist_init(world_size=2)
@on_rank_zero
def test_concurrent_contexts_over_one_parameter(cluster):
    x = trainable([1.0])

    def one_pass(scale):
        return gradients_of(lambda: scale * call("worker1", square, x).sum())[x].item()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(one_pass, range(24))) == list(range(0, 48, 2))


@dist_init(world_size=3)
def test_every_worker_runs_a_pass_at_once(cluster):
    x = leaf(3)
    first, second = (cluster.name((cluster.rank + step) % 3) for step in (1, 2))

    def loss_of(mode):
        return mode.call(first, forward_to, mode, second, square, x).sum()

    cluster.barrier()
    assert_matches_local(ExecMode.SYNC, loss_of, x)


def new_context_id():
    with current_cluster().autograd.context() as context_id:
        return context_id


@dist_init(world_size=2)
@on_rank_zero
def test_context_ids_are_unique_in_the_group(cluster):
    ids = [call(rank, new_context_id) for rank in (0, 1) for _ in range(3)]
    assert len(set(ids)) == 6


@dist_init(world_size=3)
@on_rank_zero
def test_context_is_released_on_every_worker_that_it_reached(cluster):
    with cluster.autograd.context():
        call("worker1", call, "worker2", square, leaf(2))
        assert call("worker1", call, "worker2", read_counter, "autograd_contexts") == 1
    for rank in range(3):
        wait_for_counter(rank, "autograd_contexts", 0)


@dist_init(world_size=2)
@on_rank_zero
def test_context_is_released_when_its_block_raises(cluster):
    with pytest.raises(ValueError, match="forward"), cluster.autograd.context():
        call("worker1", square, leaf(2))
        call("worker1", fail, "in the forward pass")
    for rank in range(2):
        wait_for_counter(rank, "autograd_contexts", 0)


@dist_init(world_size=3)
@on_rank_zero
def test_context_whose_calls_need_no_gradient_is_released(cluster):
    with cluster.autograd.context() as context_id:
        result = call("worker1", call, "worker2", square, torch.ones(2))
        assert not result.requires_grad
        assert call("worker1", echo, "no tensor") == "no tensor"
        assert cluster.autograd.get_gradients(context_id) == {}
    for rank in range(3):
        wait_for_counter(rank, "autograd_contexts", 0)


@dist_init(world_size=2)
@on_rank_zero
def test_nested_context_is_refused_and_harmless(cluster):
    x = trainable([1.0, 2.0])
    with cluster.autograd.context() as context_id:
        with (
            pytest.raises(RuntimeError, match="(?i)context"),
            cluster.autograd.context(),
        ):
            pass
        cluster.autograd.backward(context_id, [call("worker1", square, x).sum()])
        assert cluster.autograd.get_gradients(context_id)[x].tolist() == [2, 4]


@dist_init(world_size=1)
def test_released_context_cannot_be_used(cluster):
    context_id = new_context_id()
    with pytest.raises(RuntimeError, match=str(context_id)):
        cluster.autograd.get_gradients(context_id)
    with pytest.raises(RuntimeError, match=str(context_id)):
        cluster.autograd.backward(context_id, [leaf(2).sum()])


@dist_init(world_size=2)
@on_rank_zero
def test_context_released_during_the_pass(cluster):
    with ThreadPoolExecutor(1) as thread:
        with cluster.autograd.context() as context_id:
            loss = call("worker1", hold_in_backward, leaf(2)).sum()
            backward = thread.submit(cluster.autograd.backward, context_id, [loss])
            cluster.wait("started")
        cluster.post("release")
        with pytest.raises(RuntimeError, match="(?i)context"):
            backward.result()
    for rank in range(2):
        wait_for_counter(rank, "autograd_contexts", 0)


# Errors


class FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("no way back")


def fail_in_backward(tensor):
    return FailInBackward.apply(tensor)


@dist_init(world_size=3)
@on_rank_zero
def test_failing_backward_function_raises_at_the_root(exec_mode):
    x = leaf(2)

    def make_loss():
        broken = exec_mode.call("worker2", fail_in_backward, x)
        return exec_mode.call("worker1", square, broken).sum()

    with pytest.raises(RuntimeError, match="no way back"):
        gradients_of(make_loss)
    assert_matches_local(
        exec_mode, lambda mode: mode.call("worker2", square, x).sum(), x
    )


@dist_init(world_size=2)
@on_rank_zero
def test_failure_on_the_root_behind_a_call(cluster):
    with pytest.raises(RuntimeError, match="no way back"):
        gradients_of(lambda: call("worker1", square, fail_in_backward(leaf(2))).sum())


@dist_init(world_size=1)
def test_backward_needs_a_root(cluster):
    with cluster.autograd.context() as context_id:
        with pytest.raises(RuntimeError, match="(?i)no tensors"):
            cluster.autograd.backward(context_id, [])
        with pytest.raises(TypeError, match="roots"):
            cluster.autograd.backward(context_id, None)


@dist_init(world_size=1)
def test_leaf_is_no_root(cluster):
    with cluster.autograd.context() as context_id:
        with pytest.raises(RuntimeError, match="gradient function"):
            cluster.autograd.backward(context_id, [trainable(1.0)])
        assert cluster.autograd.get_gradients(context_id) == {}


@dist_init(world_size=1)
def test_roots_must_be_scalars_with_a_graph(cluster):
    with cluster.autograd.context() as context_id:
        with pytest.raises(RuntimeError, match="scalar"):
            cluster.autograd.backward(context_id, [leaf(2) * 2])
        with pytest.raises(RuntimeError, match="grad"):
            cluster.autograd.backward(context_id, [torch.tensor(1.0)])
