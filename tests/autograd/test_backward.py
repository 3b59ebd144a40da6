"""What the native backward promises beyond the conformance suite."""

import asyncio
import collections
import gc
import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rpcbackends import autograd, rpc
from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.messages import kind_of
from rpcbackends._runtime.current import current_agent
from rpcbackends._torch import COUNTS_USES
from tests.autograd.support import call, gradient_of, leaf
from tests.ranks import on_rank_zero

posted = collections.Counter()


def count_messages():
    router = current_agent().router
    post = router.post

    def counting(peer, message, *rest):
        posted[kind_of[type(message)]] += 1
        post(peer, message, *rest)

    router.post = counting


def messages_of_passes():
    return posted[Kind.GRADIENT], posted[Kind.BACKWARD]


@pytest.mark.parametrize("dim", [0, 1, 2])
@on_rank_zero()
def test_the_gradients_of_results_that_were_joined(dim):
    x = torch.rand(2, 3, 4, requires_grad=True)
    weights = torch.rand(torch.cat([x, x], dim).shape)
    first, second = weights.chunk(2, dim)
    with autograd.context() as context_id:
        joined = torch.cat([call(1, torch.mul, x, n) for n in (2, 4)], dim)
        autograd.backward(context_id, [(joined * weights).sum()])
        assert gradient_of(context_id, x) == (2 * first + 4 * second).tolist()


@on_rank_zero(world_size=3)
def test_one_hop_takes_one_round_trip_and_an_unused_call_none():
    x = leaf(1, 2)
    for rank in range(3):
        call(rank, count_messages)
    with autograd.context() as context_id:
        call(2, torch.mul, x, 5)
        autograd.backward(context_id, [call(1, torch.mul, x, 3).sum()])
        assert gradient_of(context_id, x) == [3, 3]
    assert [call(r, messages_of_passes) for r in range(3)] == [(1, 0), (1, 0), (0, 0)]


@on_rank_zero()
def test_diamonds_take_two_messages_each():
    x = y = leaf(1)
    for rank in range(2):
        call(rank, count_messages)
    with autograd.context() as context_id:
        for _ in range(40):
            y = y + call(1, torch.mul, y, 1)
        autograd.backward(context_id, [y.sum()])
        assert gradient_of(context_id, x) == [2**40]
    gradients, reports = map(
        sum, zip(messages_of_passes(), call(1, messages_of_passes), strict=True)
    )
    assert gradients == 80 and reports <= 1


def nested_checkpoints(weight, x, reentrant):
    weight = weight.local_value()

    def inner(value):
        return (value * weight).sin()

    def outer(value):
        return checkpoint(inner, value * weight, use_reentrant=reentrant) * value

    return checkpoint(outer, x, use_reentrant=reentrant)


# The inner checkpoint says so in the outer one's forward, which runs under no_grad.
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@on_rank_zero()
def test_reentrant_checkpoint_keeps_gradients_in_the_context():
    local = rpc.RRef(leaf(2, 3)), leaf(0.5, 1)
    nested_checkpoints(*local, reentrant=False).sum().backward()
    weight, x = rpc.remote(1, leaf, args=(2, 3)), leaf(0.5, 1)
    with autograd.context() as context_id:
        autograd.backward(
            context_id, [call(1, nested_checkpoints, weight, x, True).sum()]
        )
        assert gradient_of(context_id, x) == pytest.approx(local[1].grad.tolist())
        expected = local[0].local_value().grad.tolist()
        assert gradient_of(context_id, weight) == pytest.approx(expected)
    assert call(1, lambda weight: weight.local_value().grad, weight) is None


def square_remotely(x):
    return call(1, torch.mul, x, 3) ** 2


@on_rank_zero()
def test_a_call_works_in_a_checkpoint_unless_it_is_reentrant():
    x = leaf(1, 2)
    with autograd.context() as context_id:
        y = checkpoint(square_remotely, x, use_reentrant=False)
        autograd.backward(context_id, [y.sum()])
        assert gradient_of(context_id, x) == [18, 36]
        y = checkpoint(square_remotely, x, use_reentrant=True)
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            autograd.backward(context_id, [y.sum()])


@on_rank_zero()
def test_a_post_accumulate_hook_runs_once_on_the_gradient_of_the_context():
    x, seen = leaf(1), []
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.item()))
    (x * 5).sum().backward()
    with autograd.context() as context_id:
        loss = call(1, torch.mul, x, 3) + call(1, torch.mul, x, 4)
        autograd.backward(context_id, [loss.sum()])
        assert gradient_of(context_id, x) == [7]
    assert seen == [5, 7] and x.grad.item() == 5


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x, layer
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return x.grad, None


@on_rank_zero()
def test_a_parameter_inside_any_reentrant_function_gets_its_gradient():
    x, weight = leaf(2), torch.nn.Parameter(leaf(5))
    with autograd.context() as context_id:
        y = Recompute.apply(call(1, torch.mul, x, 3), weight.mul)
        autograd.backward(context_id, [y.sum()])
        assert gradient_of(context_id, x) == [15]
        assert gradient_of(context_id, weight) == [6] and weight.grad is None


class GiveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, make):
        ctx.make = make
        return x.sum()

    @staticmethod
    def backward(ctx, _):
        return ctx.make(), None


@pytest.mark.skipif(not COUNTS_USES, reason="with this torch, gradients are copied")
@on_rank_zero(world_size=1)
def test_a_gradient_is_copied_unless_nobody_else_can_see_it():
    buffer, addresses = torch.ones(2, 3), []

    def kept_as_it_is(make):
        def make_and_note():
            gradient = make()
            addresses.append(gradient.data_ptr())
            return gradient

        x = torch.zeros(2, 3, requires_grad=True)
        with autograd.context() as context_id:
            loss = GiveGradient.apply(x, make_and_note)
            autograd.backward(context_id, [loss], retain_graph=True)
            gradient = autograd.get_gradients(context_id)[x]
            kept = gradient.data_ptr() == addresses[-1]
            autograd.backward(context_id, [loss])
        assert gradient.eq(2).all() and gradient.is_contiguous() and buffer.eq(1).all()
        return kept

    assert kept_as_it_is(lambda: torch.ones(2, 3))
    assert kept_as_it_is(lambda: torch.ones(6).view(2, 3))
    assert not kept_as_it_is(lambda: buffer)
    assert not kept_as_it_is(buffer.detach)
    assert not kept_as_it_is(lambda: buffer.view(2, 3))
    assert not kept_as_it_is(lambda: torch.from_numpy(buffer.numpy()))
    assert not kept_as_it_is(lambda: torch.ones(3, 2).t())
    assert not kept_as_it_is(lambda: torch.ones(100, 3)[:2])


UNUSUAL = {
    "an implicit zero": lambda: (torch.ones(2), lambda x: x.sgn().sum()),
    "a conjugate": lambda: (
        torch.ones(2) * 1j,
        lambda x: (x.conj() * (1 + 2j)).real.sum(),
    ),
    "channels last": lambda: (
        torch.ones(1, 2, 2, 2).to(memory_format=torch.channels_last),
        lambda x: x.flatten().cumsum(0).sum(),
    ),
    "empty": lambda: (torch.ones(0, 2), torch.sum),
    "CSR": lambda: (torch.eye(2).to_sparse_csr(), lambda x: x.values().square().sum()),
    "nested": lambda: (
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        lambda x: x.values().square().sum(),
    ),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("kind", UNUSUAL)
@on_rank_zero()
def test_unusual_gradients_travel_and_add_up(kind):
    def dense(tensor):
        return tensor.values() if tensor.is_nested else tensor.to_dense()

    value, loss_of = UNUSUAL[kind]()
    x = value.detach().requires_grad_()
    with autograd.context() as context_id:
        for loss in (loss_of(x), call(1, loss_of, x), loss_of(x)):
            autograd.backward(context_id, [loss])
        gradient = autograd.get_gradients(context_id)[x]
    loss_of(x).backward()
    torch.testing.assert_close(dense(gradient), 3 * dense(x.grad))


@on_rank_zero()
def test_only_its_own_context_goes_through_a_received_tensor():
    x = leaf(1)
    with autograd.context() as first:
        y = call(1, torch.mul, x, 3)
        with pytest.raises(RuntimeError, match=f"in autograd context {first}"):
            y.sum().backward()
    with (
        autograd.context() as second,
        pytest.raises(RuntimeError, match=f"in autograd context {first}"),
    ):
        autograd.backward(second, [call(1, torch.mul, y, x).sum()])


@on_rank_zero()
def test_a_second_order_gradient_on_the_callee_flows_back():
    def slope_of_cube(x):
        return torch.autograd.grad((x**3).sum(), x, create_graph=True)[0]

    x = leaf(1, 2)
    with autograd.context() as context_id:
        autograd.backward(context_id, [call(1, slope_of_cube, x).sum()])
        assert gradient_of(context_id, x) == [6, 12]


@on_rank_zero()
def test_the_callee_takes_the_grad_mode_of_a_caller_in_a_context():
    x = leaf(1)
    with autograd.context() as context_id:
        with torch.no_grad():
            assert not call(1, torch.is_grad_enabled)
        assert call(1, torch.is_grad_enabled)
        y = call(1, torch.mul, x, 3)
        loss = (y * call(1, torch.mul, y, 2)).sum()
        with torch.no_grad():
            autograd.backward(context_id, [loss])
        assert gradient_of(context_id, x) == [36]


@on_rank_zero()
def test_asyncio_tasks_have_a_context_each():
    x = leaf(1)

    async def gradient_for(factor):
        with autograd.context() as context_id:
            y = await rpc.rpc_async(1, torch.mul, args=(x, factor))
            await asyncio.sleep(0)
            y = await rpc.rpc_async(1, torch.mul, args=(y, factor))
            autograd.backward(context_id, [y.sum()])
            return gradient_of(context_id, x)

    async def together():
        return await asyncio.gather(*map(gradient_for, (2, 3, 4)))

    assert asyncio.run(together()) == [[4], [9], [16]]


@on_rank_zero()
def test_rref_backward_runs_on_the_owner():
    x = leaf(1, 2)
    with autograd.context() as context_id:
        loss = rpc.remote(1, torch.dot, args=(x, x))
        loss.backward(context_id, retain_graph=True)
        loss.backward(dist_autograd_ctx_id=context_id)
        assert gradient_of(context_id, x) == [4, 8]


@on_rank_zero()
def test_leaving_a_context_frees_its_tensors_without_the_collector(cluster):
    gc.disable()
    x = leaf(1)
    with autograd.context() as context_id:
        y = x * 2
        autograd.backward(context_id, [(y + call(1, torch.mul, y, 3)).sum()])
        alive = [weakref.ref(x), weakref.ref(autograd.get_gradients(context_id)[x])]
    del x, y
    cluster.wait_until(lambda: all(ref() is None for ref in alive), "the tensors' end")


@on_rank_zero(world_size=1)
def test_bad_arguments_are_named():
    loss = leaf(1).sum()
    with autograd.context() as context_id:
        for roots in (loss, None, [1.0]):
            with pytest.raises(TypeError, match="a list of tensors"):
                autograd.backward(context_id, roots)
        with pytest.raises(TypeError, match="context_id must be an int"):
            autograd.backward(None, [loss])
        with pytest.raises(RuntimeError, match="do not nest"), autograd.context():
            pass
        autograd.backward(context_id=context_id, roots=(loss,), retain_graph=False)
        assert len(autograd.get_gradients(context_id=context_id)) == 1


class Held(torch.autograd.Function):
    """Its backward waits until the root has sent every gradient of the pass."""

    threads = set()
    entered, all_sent = threading.Event(), threading.Event()

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Held.entered.set()
        assert Held.all_sent.wait(20)
        Held.threads.add(threading.get_ident())
        return gradient


def held(x):
    return Held.apply(x)


def await_entry():
    assert Held.entered.wait(20)


def let_go():
    Held.all_sent.set()


def count_threads_that_were_held():
    return len(Held.threads)


@on_rank_zero()
def test_waiting_microbatches_share_one_thread():
    last = torch.ones((), requires_grad=True)
    inputs = [torch.ones((), requires_grad=True) for _ in range(24)]
    with autograd.context() as context_id:
        # The oldest node runs last, when every gradient has left.
        (oldest := last * 1).register_hook(lambda _: rpc.rpc_sync(1, let_go))
        results = [rpc.rpc_sync(1, held, (x,)) for x in inputs]
        results[-2].register_hook(lambda _: rpc.rpc_sync(1, await_entry))
        autograd.backward(context_id, [oldest + sum(results)])
        assert len(autograd.get_gradients(context_id)) == 25
    assert rpc.rpc_sync(1, count_threads_that_were_held) == 1
