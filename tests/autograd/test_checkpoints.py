"""For an input of ones, the true gradient of each function here equals its output."""

import contextlib
import functools
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import (
    CheckpointFunction,
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from rpcbackends import autograd, rpc
from tests.autograd.support import call
from tests.ranks import on_rank_zero

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")

plain = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


def noisy(x):
    x = F.dropout(x, 0.25) * torch.rand(x.shape) * torch.randint(1, 9, x.shape)
    return torch.native_dropout(x * torch.randn_like(x), 0.25, True)[0]


def nested(outer, inner, x):
    return outer(lambda x: noisy(inner(noisy, noisy(x))), x)


def selective(x):
    def policy(_, operator, *args, **kwargs):
        saves = operator is torch.ops.aten.mul.Tensor
        return (
            CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE
        )

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return plain(lambda x: F.dropout(x) * torch.rand(x.shape), x, context_fn=contexts)


STAGES = {
    "plain": lambda x: plain(noisy, F.dropout(x)),
    "reentrant": lambda x: reentrant(noisy, F.dropout(x)),
    "plain in plain": lambda x: nested(plain, plain, x),
    "plain in reentrant": lambda x: nested(reentrant, plain, x),
    "reentrant in reentrant": lambda x: nested(reentrant, reentrant, x),
    "selective": selective,
    "compiled": torch.compile(
        lambda x: plain(lambda x: F.dropout(F.dropout(x)), x), backend="aot_eager"
    ),
    "compiled inside": functools.partial(
        plain, torch.compile(lambda x: F.dropout(x), backend="aot_eager")
    ),
}


def stage(name, x):
    return STAGES[name](x)


def check_microbatches(name, count=4):
    inputs = [torch.ones(64, 256, requires_grad=True) for _ in range(count)]
    with autograd.context() as context_id:
        futures = [rpc.rpc_async(1, stage, (name, x)) for x in inputs]
        outputs = [future.wait() for future in futures]
        autograd.backward(context_id, [sum(y.sum() for y in outputs)])
        gradients = autograd.get_gradients(context_id)
    for x, y in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(gradients[x], y)


@contextlib.contextmanager
def another_thread_drawing():
    stop, numbers = threading.Event(), []

    def draw():
        while not stop.wait(0.0002):
            numbers.append(tuple(torch.rand(2, dtype=torch.float64).tolist()))

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield numbers
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("name", STAGES)
@on_rank_zero(timeout=240)
def test_concurrent_microbatches_and_contexts_get_their_own_numbers(name):
    if name == "compiled inside" and torch.__version__ < "2.8":
        pytest.skip("torch 2.7 raises CheckpointError")
    check_microbatches(name, count=1)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check_microbatches, [name] * 6))


@pytest.mark.parametrize("wrap", [plain, reentrant])
@on_rank_zero(world_size=1)
def test_a_thread_that_is_none_of_ours_may_draw(wrap):
    with another_thread_drawing():
        for _ in range(20):
            x = torch.ones(64, 256, requires_grad=True)
            with autograd.context() as context_id:
                y = wrap(noisy, x)
                autograd.backward(context_id, [y.sum()])
                torch.testing.assert_close(autograd.get_gradients(context_id)[x], y)


@on_rank_zero(world_size=1)
def test_a_recomputation_does_not_rewind_the_generator_of_other_threads():
    drawn = []

    def interrupted(x):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, 4).result().tolist())
        return F.dropout(x)

    with autograd.context() as context_id:
        y = plain(interrupted, torch.ones(4, requires_grad=True))
        autograd.backward(context_id, [y.sum()])
    drawn.append(torch.rand(4).tolist())
    assert len(set(map(tuple, drawn))) == 3


def train_locally():
    x = torch.ones(64, 256, requires_grad=True)
    y = stage("plain", x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


@on_rank_zero()
def test_concurrent_calls_that_run_their_own_backward_get_their_own_numbers():
    torch.futures.wait_all([rpc.rpc_async(1, train_locally) for _ in range(24)])


class Recomputed(torch.autograd.Function):
    """A checkpoint as other libraries write it."""

    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        return F.dropout(F.dropout(x))

    @staticmethod
    def backward(ctx, gradient):
        with torch.random.fork_rng([]):
            torch.set_rng_state(ctx.state)
            return F.dropout(F.dropout(gradient))


def recomputed(x):
    return Recomputed.apply(x)


@on_rank_zero()
def test_the_microbatches_of_one_pass_take_turns_with_the_generator():
    inputs = [torch.ones(256, 512, requires_grad=True) for _ in range(16)]
    with autograd.context() as context_id:
        outputs = [call(1, recomputed, x) for x in inputs]
        autograd.backward(context_id, [sum(y.sum() for y in outputs)])
        gradients = autograd.get_gradients(context_id)
    assert all(map(torch.equal, map(gradients.get, inputs), outputs))


@torch.library.custom_op("rpcbackends_tests::mask", mutates_args=())
def mask(like: torch.Tensor, percent: int, is_on: torch.Tensor) -> torch.Tensor:
    if not (percent and is_on):
        return torch.ones_like(like)
    return (torch.rand_like(like) * 100 >= percent).float()


@on_rank_zero(world_size=1)
def test_any_argument_may_turn_on_the_draws_of_a_custom_operator():
    def drop(x, percent, is_on):
        return x * mask(x.detach(), percent, torch.tensor(is_on))

    for arguments in (0, True), (50, True), (50, False), (50, True):
        x = torch.ones(1000, requires_grad=True)
        with autograd.context() as context_id:
            y = plain(drop, x, *arguments)
            autograd.backward(context_id, [y.sum()])
            assert torch.equal(autograd.get_gradients(context_id)[x], y)


class Evaluating(CheckpointFunction):
    @staticmethod
    def backward(ctx, *gradients):
        ctx.run_function.eval()
        return CheckpointFunction.backward(ctx, *gradients)


@on_rank_zero(world_size=1)
def test_the_parameters_in_a_subclass_of_checkpoint_get_gradients_in_the_context():
    layer, x = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [Evaluating.apply(layer, True, x).sum()])
        assert autograd.get_gradients(context_id)[layer.weight].tolist() == [[1, 1]]
    assert layer.weight.grad is None and not layer.training


@on_rank_zero()
def test_a_checkpoint_that_is_not_recorded_may_make_a_call_that_draws():
    with autograd.context(), torch.no_grad():
        x = torch.ones(4, requires_grad=True)
        assert reentrant(lambda x: call(1, F.dropout, x), x).shape == (4,)


def reseeding(x):
    torch.manual_seed(5)
    return F.dropout(x)


@torch.library.custom_op("rpcbackends_tests::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


@on_rank_zero(world_size=1)
def test_a_seed_gives_the_numbers_of_a_local_run():
    def program(x):
        x = plain(lambda x: x * noise(x.detach()), x)
        x = plain(reseeding, STAGES["plain in reentrant"](STAGES["plain"](x)))
        return noisy(x)

    x = torch.ones(8, 8, requires_grad=True)
    torch.manual_seed(0)
    expected = program(x)
    expected.sum().backward()
    next_number = torch.rand(1)
    torch.manual_seed(0)
    with autograd.context() as context_id:
        found = program(x)
        autograd.backward(context_id, [found.sum()])
        assert torch.equal(autograd.get_gradients(context_id)[x], x.grad)
    assert torch.equal(found, expected) and torch.rand(1) == next_number


@on_rank_zero(world_size=1)
def test_an_operator_that_cannot_be_repeated_is_named():
    @torch.library.custom_op("rpcbackends_tests::raced", mutates_args=())
    def raced(like: torch.Tensor) -> torch.Tensor:
        before = rivals.pop()  # so the generator ends in the same state both times
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.rand, before).result()
            result = torch.rand_like(like)
            pool.submit(torch.rand, 3 - before).result()
        return result

    rivals = [0, 3]
    with autograd.context() as context_id:
        y = plain(lambda x: x * raced(x.detach()), torch.ones(4, requires_grad=True))
        with pytest.raises(RuntimeError, match="cannot repeat the random.*raced"):
            autograd.backward(context_id, [y.sum()])


@pytest.mark.parametrize("wrap", [plain, reentrant])
@on_rank_zero(world_size=3)
def test_a_checkpoint_around_a_call_that_draws_raises(wrap):
    x = torch.ones(4, requires_grad=True)
    with autograd.context():
        for function in (
            lambda x: call(1, F.dropout, x),
            lambda x: call(1, call, 2, F.dropout, x),
            lambda x: call(1, stage, "plain", x),
            lambda x: x * rpc.remote(1, torch.rand, (4,)).to_here(),
        ):
            with pytest.raises(RuntimeError, match="inside a checkpoint drew random"):
                wrap(function, x)
        assert call(1, F.dropout, x, 0.0).tolist() == [1] * 4
        assert call(1, F.dropout, x).shape == (4,)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


@on_rank_zero()
def test_a_checkpoint_around_attention_without_dropout_works():
    x = torch.rand(1, 1, 3, 4, requires_grad=True)
    attend(x).square().sum().backward()
    with autograd.context() as context_id:
        y = plain(lambda x: call(1, attend, x).square(), x)
        autograd.backward(context_id, [y.sum()])
        torch.testing.assert_close(autograd.get_gradients(context_id)[x], x.grad)


@on_rank_zero(world_size=1, timeout=15)
def test_the_collector_never_runs_while_a_shared_generator_is_locked():
    # A finalizer may let in a thread that wants the lock. Here the collector takes it.
    def lock_both(phase, info):
        torch.default_generator.manual_seed(next(seeds))
        own.manual_seed(5)
        litter.append([[], [], []])  # so that the next allocation collects again

    own, seeds, litter = torch.Generator().manual_seed(5), itertools.count(), []
    x = torch.ones(4, requires_grad=True)
    with autograd.context() as context_id:
        plain(noisy, x)  # imports a lot
        gc.callbacks.append(lock_both)
        gc.set_threshold(1, 2**30, 2**30)
        y = plain(noisy, x)
        autograd.backward(context_id, [y.sum()])
        assert call(0, torch.Generator.initial_seed, own) == 5
        gc.callbacks.remove(lock_both)
        torch.testing.assert_close(autograd.get_gradients(context_id)[x], y)
