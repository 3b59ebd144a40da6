import collections
import copy
import dataclasses
import io

import numpy
import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule, named_remote_parameters, place
from rpcbackends.optim import DistributedOptimizer
from rpctest import current_cluster
from tests.autograd.support import call, gradient_of
from tests.ranks import on_rank_zero


def linear_pair(make_second):
    return torch.nn.Sequential(
        torch.nn.Linear(2, 3), make_second(torch.nn.Linear, (3, 1))
    )


@on_rank_zero()
def test_it_trains_and_saves_as_part_of_a_parent():
    local = linear_pair(lambda kind, args: kind(*args))
    spread = linear_pair(lambda kind, args: RemoteModule("worker1/cpu", kind, args))
    spread.load_state_dict(local.state_dict())
    x = torch.tensor([[1.0, -2.0]])
    local(x).square().sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    rrefs = named_remote_parameters(spread)
    with autograd.context() as context_id:
        autograd.backward(context_id, [spread(x).square().sum()])
        DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.1).step(context_id)
    torch.testing.assert_close(spread.state_dict(), local.state_dict())
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"1.bias".*Unexpected.*"1.x"'):
        spread.load_state_dict({"1.x": x})


@on_rank_zero(world_size=3)
def test_every_handle_reaches_the_one_module():
    module = RemoteModule("rank:1", torch.nn.Dropout, kwargs={"p": 1.0})
    twin = RemoteModule.init_from_module_rref("worker1", module.get_module_rref())
    x = torch.ones(1)
    assert twin(x) == 0
    assert module.eval() is module and not module.training
    assert twin.forward_async(input=x).wait() == 1
    assert call(2, lambda sent: sent(x), module) == 1
    assert "on=1, device='cpu'" in repr(module)


@on_rank_zero()
def test_one_built_in_a_context_owns_the_parameters_it_was_given():
    with autograd.context():
        module = RemoteModule("worker1", torch.nn.Sequential, (torch.nn.Linear(1, 1),))
    with autograd.context() as context_id:
        autograd.backward(context_id, [module(torch.full((1,), 3.0))])
        found = [gradient_of(context_id, p) for p in module.remote_parameters()]
    assert found == [[[3]], [1]]


@on_rank_zero()
def test_freezing_reaches_the_parameters():
    module = RemoteModule("worker1", torch.nn.Linear, (1, 1)).requires_grad_(False)
    assert not module(torch.ones(1)).requires_grad


@on_rank_zero()
def test_misuse_is_named():
    for text in ("", "/cpu", "worker1/cpu/0", "rank:x/cpu"):
        with pytest.raises(ValueError, match="Could not parse remote_device"):
            RemoteModule(text, torch.nn.ReLU)
    with pytest.raises(ValueError, match="needs an nn.Module"):
        RemoteModule("worker1", dict)()
    module = RemoteModule("worker1", torch.nn.ReLU)
    for method in (module.parameters, module.buffers, module.zero_grad):
        with pytest.raises(ValueError, match="remote_parameters"):
            method()
    with pytest.raises(ValueError, match="is on worker1, not on worker0"):
        RemoteModule.init_from_module_rref("worker0", module.get_module_rref())


class Run(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def remotely(function):
    return RemoteModule("worker1", Run, (function,))


def thread_modes():
    cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), cast


@on_rank_zero(rpc_options={"num_worker_threads": 1})
def test_it_runs_in_its_callers_modes_and_leaves_none_behind():
    module, plain = remotely(thread_modes), thread_modes()
    for mode in (
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast("cpu", torch.half),
    ):
        with mode:
            assert module() == module.forward_async().wait() == thread_modes() != plain
        assert module() == call(1, thread_modes) == plain


def seeded(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*[torch.nn.Linear(128, 128) for _ in range(20)])


def built_on_worker0():
    inner = RemoteModule("worker0", torch.nn.Identity)
    return Run(inner) if inner(1) == 1 else None


@on_rank_zero()
def test_modules_are_built_in_the_order_asked_for_even_after_a_failure():
    first = [RemoteModule("worker1", seeded, (seed,)) for seed in range(3)]
    broken = RemoteModule("rank:1", dict)
    later = [RemoteModule("rank:1", seeded, (seed,)) for seed in range(3, 6)]
    for seed, module in enumerate(first + later):
        torch.testing.assert_close(module.state_dict(), seeded(seed).state_dict())
    with pytest.raises(ValueError, match="needs an nn.Module"):
        broken()
    assert RemoteModule("worker0", built_on_worker0)(2) == 2


def tied():
    model = torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(3)])
    model[2].weight = model[0].weight
    return model


def dtypes(module):
    return {tensor.dtype for tensor in module.state_dict().values()}


@on_rank_zero()
def test_casts_assignment_and_apply_reach_the_module():
    module = RemoteModule("worker1", tied().eval())
    parent = torch.nn.Sequential(module)
    assert not module.training
    assert dtypes(module.to(torch.float64)) == {torch.float64}
    assert dtypes(module.half()) == {torch.half}
    assert dtypes(parent.to("cpu", torch.float32)) == {torch.float32}
    module.load_state_dict(tied().bfloat16().state_dict(), assign=True)
    assert dtypes(module) == {torch.bfloat16}
    parent.apply(lambda m: hasattr(m, "bias") and torch.nn.init.ones_(m.bias))
    state = module.state_dict()
    assert state["1.bias"].tolist() == [1, 1]
    assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr()


@on_rank_zero()
def test_a_move_is_seen_by_every_handle():
    module = remotely(lambda held: held["x"].device.type)
    twin = copy.copy(module)
    assert module.to("meta").device == "meta"
    assert twin({"x": torch.ones(1)}) == "meta"


def rrefs_to_layers(model):
    return list(map(rpc.RRef, model))


@on_rank_zero()
def test_a_deep_copy_is_independent_and_keeps_ties_between_modules():
    model = tied()
    for index, rref in enumerate(rpc.rpc_sync(1, rrefs_to_layers, (model,))):
        model[index] = RemoteModule.init_from_module_rref("worker1", rref)
    copied, before = copy.deepcopy(model), model.state_dict()
    copied[0].load_state_dict({"weight": torch.zeros(2, 2)}, strict=False)
    torch.testing.assert_close(model.state_dict(), before)
    assert not copied.state_dict()["2.weight"].any()


@on_rank_zero(world_size=3)
def test_a_placed_model_trains_as_the_whole_one_with_weight_decay_groups():
    local, x = tied(), torch.rand(4, 2)
    spread = copy.deepcopy(local)
    assert place(spread, {"0": "worker1", "1": "worker2", "2": "rank:1/cpu"}) is spread
    named = named_remote_parameters(spread)
    assert [name for name, _ in named] == [name for name, _ in local.named_parameters()]

    def groups(named):
        decayed = [pair for pair in named if "weight" in pair[0]]
        others = [pair for pair in named if "weight" not in pair[0]]
        return [{"params": decayed, "weight_decay": 0.5}, {"params": others}]

    alone = torch.optim.AdamW(groups(list(local.named_parameters())), lr=0.1)
    optimizer = DistributedOptimizer(torch.optim.AdamW, groups(named), lr=0.1)
    for _ in range(2):
        alone.zero_grad()
        local(x).square().sum().backward()
        alone.step()
        with autograd.context() as context_id:
            autograd.backward(context_id, [spread(x).square().sum()])
            optimizer.step(context_id)
        optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(spread.state_dict(), local.state_dict())
    assert optimizer.state_dict()["param_groups"] == alone.state_dict()["param_groups"]


@dataclasses.dataclass(slots=True)
class Layer:
    keys: torch.Tensor


class Cache:
    def __init__(self):
        self.layers, self.stale = [Layer(torch.zeros(0))], True
        self.counts = collections.defaultdict(int)


def use_cache(x, cache, buffer, seen, array, generator):
    first = cache.layers[0]
    first.keys = torch.cat([first.keys, x * 2])
    cache.layers.append((first, Layer(x + 1)))
    cache.counts["calls"] += 1
    vars(cache).pop("stale", None)
    buffer[1:] += x
    seen.add(len(seen))
    array += 1
    return torch.rand(1, generator=generator), cache


@on_rank_zero()
def test_arguments_changed_in_place_change_for_the_caller():
    def run(module):
        cache, buffer, seen, array = Cache(), torch.zeros(4), set(), numpy.zeros(2)
        first, generator = cache.layers[0], torch.Generator().manual_seed(0)
        numbers = []
        for step in range(3):
            x = torch.full((1,), float(step))
            number, same = module(
                x, cache, buffer[2:], seen, array, generator=generator
            )
            assert same is cache and cache.layers[-1][0] is cache.layers[0] is first
            numbers.append(number)
        return repr((vars(cache), buffer, seen, array, numbers))

    module = remotely(use_cache)
    expected = run(use_cache)
    assert run(module) == expected
    assert run(lambda *args, **kw: module.forward_async(*args, **kw).wait()) == expected
    with torch.inference_mode():
        assert run(module) == expected


def write_unversioned(x, array, untouched):
    x.data.mul_(2)
    array.numpy()[0] = 7


@on_rank_zero()
def test_writes_through_data_and_numpy_come_back_too():
    x, array = torch.ones(2, 3, requires_grad=True), torch.zeros(2)
    untouched, square = torch.full((1,), torch.nan).expand(3), x.square().sum()
    remotely(write_unversioned)(x, array, untouched)
    square.backward()  # As in one process, autograd does not notice the write.
    assert x.eq(2).all() and x.grad.eq(4).all() and array.tolist() == [7, 0]


def change_in_place(y, store):
    store["square"] = y.mul_(3).square()


@on_rank_zero()
def test_gradients_flow_through_what_was_changed_in_place():
    x, store = torch.tensor([2.0], requires_grad=True), {}
    with autograd.context() as context_id:
        y = x + 0
        remotely(change_in_place)(y, store)
        autograd.backward(context_id, [y + store["square"]])
        assert gradient_of(context_id, x) == [3 + 36]


@on_rank_zero()
def test_a_change_that_cannot_be_brought_back_is_refused(cluster):
    with pytest.raises(RuntimeError, match="changed a BytesIO among its arguments"):
        remotely(lambda file: file.write(b"ab"))(io.BytesIO())
    with pytest.raises(RuntimeError, match="changed a Tensor among its arguments"):
        remotely(lambda x: x.t_())(torch.ones(2, 3))
    items = []
    future = remotely(append_when_told).forward_async(items)
    items.append("here")
    cluster.post("go")
    with pytest.raises(RuntimeError, match="list among the arguments.*changed here"):
        future.wait()
    assert items == ["here"]


@on_rank_zero()
def test_added_dimensions_bytes_and_numpy_generators_come_back():
    def change(y, data, new, old):
        data.reverse()
        return y.unsqueeze_(0).mul_(new.random() + old.rand())

    def run(module):
        sources = numpy.random.default_rng(0), numpy.random.RandomState(0)
        x, data = torch.ones(2, requires_grad=True), bytearray(b"ab")
        with autograd.context() as context_id:
            module(y := x * 2, data, *sources)
            autograd.backward(context_id, [y.sum()])
            gradient = gradient_of(context_id, x)
        return y.tolist(), gradient, data, [source.random() for source in sources]

    assert run(remotely(change)) == run(change)


@on_rank_zero()
def test_changing_what_no_local_module_could_change_raises_as_it_does_locally():
    module = RemoteModule("worker1", torch.nn.ReLU, (True,))
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    with autograd.context(), pytest.raises(RuntimeError, match="leaf.*in-place"):
        module(x)
    assert x.tolist() == [-1, 1]


@on_rank_zero()
def test_apply_runs_on_the_remote_module_and_not_on_its_handle():
    parent = torch.nn.Sequential(RemoteModule("worker1", torch.nn.Linear, (1, 1)))
    visited = []
    parent.apply(lambda m: visited.append(type(m)))
    assert visited == [torch.nn.Sequential]
    parent.apply(lambda m: [p.data.fill_(1) for p in m.parameters(False)])
    parent.apply(lambda m: [p.data.add_(1) for _, p in m.named_parameters("", False)])
    assert parent(torch.ones(1)).tolist() == [4]


@on_rank_zero()
def test_a_failed_build_fails_the_future():
    future = RemoteModule("worker1", torch.nn.Linear, ()).forward_async(1)
    with pytest.raises(TypeError, match="in_features"):
        future.wait()


def append_when_told(items):
    current_cluster().wait("go")
    items.append("there")


@on_rank_zero()
def test_a_plain_call_takes_its_callers_modes_only_if_asked():
    plain = thread_modes()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert call(1, thread_modes) == plain
        assert call(1, rpc.functions.in_these_modes(thread_modes)) == thread_modes()


def functions_counted(direction):
    return {c.function for c in rpc.metrics().calls if c.direction == direction}


@on_rank_zero()
def test_metrics_name_the_method_that_a_proxy_called():
    table = rpc.remote(1, dict)
    table.rpc_sync().update(a=1)
    table.rpc_async().get("a").wait()
    table.remote().copy().to_here()
    names = {"RRef.update", "RRef.get", "RRef.copy"}
    assert names <= functions_counted("outgoing")
    current_cluster().wait_until(
        lambda: names <= call(1, functions_counted, "incoming"), "the callee's counts"
    )


@on_rank_zero()
def test_a_parent_never_leaves_out_the_parameters_of_a_remote_module():
    remote = RemoteModule("worker1", torch.nn.Linear, (1, 1))
    parent = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), remote)
    for attempt in (
        lambda: torch.optim.SGD(parent.parameters()),
        lambda: parent.requires_grad_(False),
        lambda: list(remote.children()),
    ):
        with pytest.raises(ValueError, match="on its worker, so they would be left"):
            attempt()
    assert remote in parent.modules()
    outer = RemoteModule("worker0", parent)
    owners = {name: rref.owner().id for name, rref in outer.named_parameters("p")}
    assert owners == {"p.0.weight": 0, "p.1.weight": 1, "p.1.bias": 1}
    assert outer(torch.ones(1)).equal(parent(torch.ones(1)))
