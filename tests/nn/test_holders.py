"""Whatever holds parameters keeps its gradients."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from rpcbackends import autograd
from rpcbackends.errors import SerializationError
from tests.autograd.support import call, gradient_of, leaf
from tests.ranks import on_rank_zero


class Tagged(torch.Tensor):
    pass


class NoDecay(torch.nn.Parameter):
    def scaled(self):
        return self * self.factor


class OwnPickle(torch.Tensor):
    factor = 1

    def __reduce_ex__(self, protocol):
        return own_pickle, (self.tolist(), self.factor)


class Label(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return str, ("label",)


def subclass(kind, values, factor=3):
    tensor = torch.Tensor._make_subclass(kind, torch.tensor(values), True)
    tensor.factor = factor
    return tensor


def own_pickle(values, factor):
    return subclass(OwnPickle, values, factor)


def use(tensor, kind):
    assert type(tensor) is kind
    return tensor * tensor.factor


@on_rank_zero()
def test_subclasses_keep_their_class_attributes_and_gradients():
    for kind in Tagged, NoDecay, OwnPickle:
        weight = subclass(kind, [1.0, 2.0])
        with autograd.context() as context_id:
            loss = call(1, use, weight, kind).as_subclass(torch.Tensor).sum()
            autograd.backward(context_id, [loss + weight.sum()])
            assert gradient_of(context_id, weight) == [4, 4]


@on_rank_zero()
def test_a_wrapper_subclass_keeps_its_gradient():
    pair = TwoTensor(torch.ones(2), torch.full((2,), 2.0)).requires_grad_()
    with autograd.context() as context_id:
        autograd.backward(context_id, [call(1, torch.square, pair).sum()])
        gradient = autograd.get_gradients(context_id)[pair]
    assert (gradient.a.tolist(), gradient.b.tolist()) == ([2, 2], [4, 4])


@on_rank_zero()
def test_one_that_does_not_pickle_as_a_tensor_is_refused():
    with autograd.context(), pytest.raises(SerializationError, match="would be lost"):
        call(1, str, subclass(Label, [1.0]))


def apply(module, x):
    return module(x).square().sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@on_rank_zero()
def test_scripted_and_traced_modules_keep_their_ties_and_gradients():
    x = torch.rand(3, 2)
    for convert in torch.jit.script, lambda module: torch.jit.trace(module, x):
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        layers[1].weight = layers[0].weight
        module = convert(layers)
        apply(module, x).backward()
        with autograd.context() as context_id:
            autograd.backward(context_id, [call(1, apply, module, x)])
            found = autograd.get_gradients(context_id)
        for parameter in module.parameters():
            torch.testing.assert_close(found[parameter], parameter.grad)
        torch.testing.assert_close(call(1, apply, module, x), apply(module, x))


@on_rank_zero()
def test_jagged_tensors_fit_across_calls_and_get_gradients():
    rows = [torch.ones(2, 3, 4), torch.ones(1, 3, 4)]
    batch = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
    with autograd.context() as context_id:
        total = call(1, torch.add, batch, 2 * batch) + batch
        autograd.backward(context_id, [total.values().sum()])
        gradient = autograd.get_gradients(context_id)[batch]
    assert gradient.shape == batch.shape and gradient.values().eq(4).all()


def double_the_first(first, second):
    return first.mul_(2).sum() + second.sum()


@on_rank_zero()
def test_overlapping_arguments_get_gradients_but_cannot_be_changed_in_place():
    x = leaf(1, 2, 3)
    with autograd.context() as context_id:
        y = x + 0
        autograd.backward(context_id, [call(1, torch.dot, y[1:], y[:-1])])
        assert gradient_of(context_id, x) == [2, 4, 2]
        with pytest.raises(RuntimeError, match="is a view and is being modified"):
            call(1, double_the_first, y[1:], y[:-1])
        assert call(1, double_the_first, y[:1], y[1:]) == 7
