"""Placed against local, over torch's own tables of operators and modules."""

import copy
import itertools
import random
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rpcbackends.nn import place
from tests.placing.support import IS_EXHAUSTIVE, assert_same, put, sample

SAMPLES = 8 if IS_EXHAUSTIVE else 3

# Their results are random or uninitialized, so only shapes and dtypes are compared.
UNREPEATABLE = ("empty", "rand", "dropout", "bernoulli", "multinomial", "normal")
UNREPEATABLE += ("cauchy", "exponential", "geometric", "uniform", "rrelu", "lowrank")
UNREPEATABLE += ("fractional_max_pool", "resize", "multi_head_attention")
# The one reads beyond the tensor that is placed. The others need a GPU, or are refused.
LEFT_OUT = ("as_strided.partial_views", "jiterator", "tensor_split")


def is_dense(tensor):
    return tensor.layout is torch.strided


def with_gradients(function, inputs):
    results = [r for r in tree_leaves(function(*inputs)) if r is not None]
    leaves = [t for t in tree_leaves(inputs) if getattr(t, "requires_grad", False)]
    roots = [r for r in results if getattr(r, "requires_grad", False) and is_dense(r)]
    if not (roots and leaves):
        return results
    loss = sum(root.abs().sum() for root in roots)
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
    return results + [gradient for gradient in gradients if gradient is not None]


def describe(results):
    return [(r.shape, r.dtype) for r in results if torch.is_tensor(r)]


def check_operator(info, workers):
    torch.manual_seed(0)
    rng = random.Random(0)
    dtypes = torch.float32, torch.complex64, torch.int64, torch.bool
    dtype = next((d for d in dtypes if d in info.supported_dtypes("cpu")), None)
    with_grad = info.supports_autograd and dtype in dtypes[:2]
    cases = list(info.sample_inputs("cpu", dtype, with_grad)) if dtype else []

    def run(first, args, kwargs):
        return info(first, *args, **kwargs)

    def run_in_place(first, args, kwargs):
        first = tree_map_only(torch.Tensor, torch.clone, first)
        info.inplace_variant(first, *args, **kwargs)
        return first

    variants = [run, run_in_place] if info.inplace_variant else [run]
    for case, variant in itertools.product(
        rng.sample(cases, min(SAMPLES, len(cases))), variants
    ):
        inputs = case.input, case.args, case.kwargs

        def on(choose_home, inputs=inputs):
            def copy_of(tensor):
                twin = copy.deepcopy(tensor.detach()) if is_dense(tensor) else tensor
                if not is_dense(tensor) or (home := choose_home()) is None:
                    return twin.requires_grad_(tensor.requires_grad)
                return put(twin, home).requires_grad_(tensor.requires_grad)

            return tree_map_only(torch.Tensor, copy_of, inputs)

        try:
            expected = with_gradients(variant, on(lambda: None))
        except (RuntimeError, TypeError, ValueError):
            continue
        # The first run makes the plans, and the second follows them.
        for homes in workers[:1], workers[:1], [*workers, None]:
            found = with_gradients(variant, on(lambda homes=homes: rng.choice(homes)))
            assert describe(found) == describe(expected)
            is_random = any(word in info.name for word in UNREPEATABLE)
            if not (is_random or case.kwargs.get("dropout_p")):
                assert_same(found, expected, rtol=1e-4, atol=1e-4)


def run(module, args, kwargs):
    torch.manual_seed(0)  # for a lazy module
    inputs = args, kwargs, list(module.parameters())
    return with_gradients(lambda *_: module(*args, **kwargs), inputs)


def check_module(info, workers):
    torch.manual_seed(0)
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
    cases = info.module_inputs_func(info, training=True, **options)
    cases = [case for case in cases if case.forward_input is not None]
    for case in random.Random(0).sample(cases, min(SAMPLES, len(cases))):
        made = case.constructor_input
        made.kwargs.pop("_random_samples", None)  # which has the wrong dtype
        local = info.module_cls(*made.args, **made.kwargs)
        placed = place(copy.deepcopy(local), {"": workers[0]})
        inputs = case.forward_input.args, case.forward_input.kwargs
        for training in True, True, False:
            expected, found = (run(m.train(training), *inputs) for m in (local, placed))
            assert describe(found) == describe(expected)
            drops = any(getattr(inner, "p", 0) for inner in local.modules())
            drops = drops or any(getattr(m, "dropout", 0) for m in local.modules())
            is_random = "Fractional" in info.name or "RReLU" in info.name
            if not (is_random or (drops and training)):
                assert_same(found, expected, rtol=1e-4, atol=1e-4)
        assert_same(placed.state_dict(), local.state_dict())


def failures_of(check, table, workers):
    failures = {}
    for info in table:
        try:
            with warnings.catch_warnings(action="ignore"):
                check(info, workers)
        except Exception as error:
            failures[getattr(info, "full_name", info.name)] = repr(error)[:300]
    return failures


@pytest.fixture(autouse=True)
def unfrozen_flags():
    """Importing the tables would forbid later tests to set torch's backend flags."""
    with torch.backends.__allow_nonbracketed_mutation():
        yield


def test_operators(workers):
    from torch.testing._internal.common_methods_invocations import op_db

    table = [info for info in op_db if not info.full_name.startswith(LEFT_OUT)]
    failures = failures_of(check_operator, sample(table, 60), workers)
    assert not failures, "\n".join(map(str, failures.items()))


def test_modules(workers):
    from torch.testing._internal.common_modules import module_db

    failures = failures_of(check_module, sample(module_db, 20), workers)
    assert not failures, "\n".join(map(str, failures.items()))
