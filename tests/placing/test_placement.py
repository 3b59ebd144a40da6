"""Which tensor goes where, and what `place` refuses."""

import gc

import pytest
import safetensors.torch
import torch
from torch import nn

from rpcbackends import rpc
from rpcbackends.nn import RemoteModule, place, placed_on
from rpcbackends.nn.placing.executor import Executor
from rpcbackends.nn.placing.kernels import TRANSLATIONS
from tests.placing.support import assert_same, put


def layers(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(2, width) for width in widths))


def homes(model):
    return "".join(
        (placed_on(layer.weight) or "-/").split("/")[0][-1] for layer in model
    )


def test_a_list_takes_runs_of_equal_size(workers):
    assert homes(place(layers(1, 1, 1, 1), {"*": workers})) == "0011"
    assert homes(place(layers(9, 3, 3, 3), {"*": workers})) == "0111"
    assert homes(place(layers(1, 1, 1), {"*": [None, *workers]})) == "-01"


def test_an_inner_name_wins_and_a_model_can_be_placed_again(workers):
    model = place(layers(2, 2, 2), {"1": "rank:2/cpu", "": "worker0"})
    assert homes(model) == "010"
    assert homes(place(model, {"0": "worker1", "2": None})) == "11-"
    assert_same(model(torch.ones(2)), layers(2, 2, 2)(torch.ones(2)))
    optimizer = torch.optim.Adam(model.parameters(), 0)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    place(model, {"": None})
    assert not any(placed_on(state["exp_avg"]) for state in optimizer.state.values())
    assert not any(placed_on(parameter.grad) for parameter in model.parameters())
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert_same(model.state_dict(), layers(2, 2, 2).state_dict())


def test_a_placement_that_cannot_work_is_refused_and_moves_nothing(workers, tmp_path):
    model = layers(2, 2, 2, 2)
    model[1].weight = model[0].weight
    model[3].weight = nn.Parameter(model[2].weight.t())
    for placement, message in [
        ({"0": "worker1"}, r"0.weight \(on worker1/cpu\) and 1.weight \(here\)"),
        ({"[01]": workers}, "are tied"),
        ({"2": "worker1"}, "are tied"),
        ({"9": "worker1"}, "no submodule '9'"),
        ({"*": []}, "is empty"),
        ({"[01]": "worker0", "[23]": "nobody"}, "Unknown destination"),
        ({"[01]": "worker0", "[23]": "worker1/cuda:99"}, "placed on worker1/cuda:99"),
        ({"": workers}, "For its children, write '\\*'"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            place(model, placement)
    with pytest.raises(FileNotFoundError, match="no .safetensors"):
        place(model, {"": "worker0"}, weights=tmp_path)
    assert homes(model) == "----"
    with pytest.raises(ValueError, match="on its worker already"):
        place(nn.Sequential(RemoteModule("worker0", nn.ReLU)), {"0": "worker1"})
    place(model, {"[23]": "worker0"})[2].weight.data.zero_()
    assert not model[3].weight.any()


def test_a_meta_model_needs_all_of_its_weights(workers, tmp_path):
    safetensors.torch.save_model(layers(2, 2), tmp_path / "model.safetensors")
    with torch.device("meta"):
        longer, wider, buffered, model = (
            layers(*widths) for widths in [(2, 2, 2), (2, 3), (2, 2), (2, 2)]
        )
        buffered.register_buffer("scale", torch.ones(1), persistent=False)
    for wrong, message in [
        (longer, "lacks 2 of the model's parameters, such as 2.weight"),
        (wider, r"1.weight has the shape \(3, 2\)"),
        (buffered, "buffer scale is on the meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            place(wrong, {"1": "worker0"}, weights=tmp_path)
    with pytest.raises(RuntimeError, match="weight of a Linear .* on the meta device"):
        place(model, {"*": workers})(torch.ones(2))
    model.load_state_dict(layers(2, 2).state_dict(), assign=True)
    assert_same(model(torch.ones(2)), layers(2, 2)(torch.ones(2)))
    assert homes(model) == "01"


def test_a_graph_from_before_the_placing_is_refused(workers):
    loss = (model := layers(2))(torch.ones(2)).sum()
    place(model, {"0": "worker0"})
    with pytest.raises(RuntimeError, match="made before place"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_refused(workers):
    with pytest.raises(RuntimeError, match="placed model cannot be traced"):
        torch.jit.trace(place(layers(2), {"0": "worker0"}), torch.ones(2))


def test_memory_is_never_shared_in_appearance_only(workers):
    placed, local = put(torch.ones(2), "worker0"), torch.zeros(2)
    with pytest.raises(ValueError, match="read-only"):
        placed.numpy()[0] = 2
    for share in (
        lambda: setattr(local, "data", placed),
        lambda: local.set_(placed),
        lambda: placed.set_(local),
        lambda: torch.from_dlpack(placed),
        placed.share_memory_,
    ):
        with pytest.raises(RuntimeError, match="placed"):
            share()
    assert (f"{placed[0]:.1f}", local.tolist()) == ("1.0", [0, 0])


def count_tensors():
    tables = [o._table for o in gc.get_objects() if type(o) is Executor]
    return sum(torch.is_tensor(v) for table in tables for v in list(table.values()))


def test_a_worker_drops_what_the_driver_drops(workers):
    x, other = put(torch.ones(2), "worker0"), put(torch.ones(2), "worker1")
    counts = []
    for _ in range(3):
        for _ in range(100):
            (x + other.sin()).split(1)[0].cos()
        gc.collect()
        x.tolist(), other.tolist()
        counts.append([rpc.rpc_sync(worker, count_tensors) for worker in workers])
    assert counts[1] == counts[2] and max(counts[2]) < 100


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_is_translated_for_other_devices(is_causal):
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    inputs = torch.rand(1, 4, 5, 8), torch.rand(1, 2, 5, 8), torch.rand(1, 2, 5, 8)
    options = {"scale": 0.3, "attn_mask": None if is_causal else torch.rand(5, 5)}

    def run(forward, backward):
        results = forward(*inputs, 0.0, is_causal, **options)
        arguments = inputs[0], *inputs, *results, 0.0, is_causal
        return results[0], backward(*arguments, **options)

    translated = TRANSLATIONS[forward.name()], TRANSLATIONS[backward.default.name()]
    assert_same(run(*translated), run(forward, backward))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_trains_on_a_gpu(workers):
    def program(placement):
        torch.manual_seed(0)
        model = place(nn.TransformerEncoderLayer(16, 2, 32, 0.0), placement)
        model(torch.rand(5, 2, 16)).sin().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1, fused=True).step()
        return model.state_dict()

    found = program({"": "worker0/cuda", "linear2": "worker1/cuda:0"})
    assert_same(found, program({}), rtol=1e-3, atol=1e-3)
