"""Plain PyTorch on a placed model gives what it gives in one process."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule, named_remote_parameters, place, placed_on
from rpcbackends.optim import DistributedOptimizer
from tests.placing.support import assert_same, gradients_of, put, traffic

X = torch.linspace(-1, 1, 24).view(6, 4)


def build(width=4):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh())
    return nn.Sequential(
        nn.Linear(4, width), block, nn.Linear(width, width), nn.Linear(width, 2)
    )


@pytest.fixture
def compare(workers):
    def run_both(program):
        placed = place(build(), {"[12]": workers})
        assert_same((program(placed), placed.state_dict()), with_state(program))
        assert [placed_on(next(layer.parameters())) for layer in placed] == [
            *(None, "worker0/cpu", "worker1/cpu", None)
        ]

    def with_state(program):
        return program(local := build()), local.state_dict()

    return run_both


def step(model, optimizer):
    optimizer.zero_grad()
    for half in X.chunk(2):
        model(half).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("style", ["single", "foreach", "fused"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
def test_optimizers_with_clipping_and_a_scheduler(compare, name, style):
    def program(model):
        options = {} if style == "single" else {style: True}
        optimizer = getattr(torch.optim, name)(model.parameters(), 0.1, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        norms = []
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(X).square().sum().backward()
            clip = nn.utils.clip_grad_norm_
            norms.append(clip(model.parameters(), 0.5, foreach=style != "single"))
            optimizer.step()
            scheduler.step()
        return torch.tensor(norms)

    compare(program)


def test_an_optimizer_with_a_closure(compare):
    def program(model):
        def closure():
            model.zero_grad()
            (loss := model.eval()(X).square().sum()).backward()
            return loss

        return torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2).step(closure)

    compare(program)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_a_scaler_that_overflows(compare, fused):
    def program(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", 4.0)
        for overflows in False, True, False:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(X).float().square().mean()
            scaler.scale(loss).backward()
            model[2].bias.grad[0] += torch.inf if overflows else 0
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2

    compare(program)


def test_hooks_ties_and_an_optimizer_from_before_the_placing(workers):
    def program(placement):
        model, seen = build(), []
        model[2].weight = model[1][0].weight
        model[1][2].register_forward_hook(lambda _, x, y: seen.append(y.detach()))
        model[2].bias.register_hook(lambda gradient: gradient * 2)
        model[2].bias.register_post_accumulate_grad_hook(
            lambda bias: seen.append(bias.grad.clone())
        )
        optimizer = torch.optim.Adam(model.parameters())
        step(model, optimizer)
        place(model, placement)
        step(model, optimizer)
        assert model[2].weight is model[1][0].weight
        state = optimizer.state[model[2].bias]["exp_avg"]
        assert placed_on(state) == placed_on(model[2].bias.grad) == placement.get("2")
        return model.state_dict(), seen

    assert_same(program(dict.fromkeys("12", "worker0/cpu")), program({}))


def test_copies_and_averages_stay_on_their_workers(compare):
    def program(model):
        average, twin = AveragedModel(model), copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            step(model, optimizer)
            average.update_parameters(model)
        assert placed_on(twin[2].weight) == placed_on(model[2].weight)
        return average(X), twin(X)

    compare(program)


def test_casts_and_writes_through_data(compare):
    def program(model):
        model.double().cpu().to("cpu")
        model[2].weight.data.mul_(2)
        model[2].bias.data = torch.ones(4).double()
        nn.init.eye_(model[1][0].weight)
        return model(X.double())

    compare(program)


def test_second_derivatives_and_transforms(compare):
    def program(model):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model.eval()(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return gradients_of(model), torch.func.jacrev(model)(X)

    compare(program)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile(compare, backend):
    def program(model):
        torch.compile(model, backend=backend)(X).sum().backward()
        return gradients_of(model)

    compare(program)


def test_what_is_saved_is_ordinary(workers, tmp_path):
    model, local = place(build(), {"": workers[0]}), build()
    torch.save([model, model.state_dict()], file := io.BytesIO())
    whole, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert {type(p) for p in whole.parameters()} == {nn.Parameter}
    assert_same((state, whole(X)), (build().state_dict(), local(X)))
    for _ in range(2):
        safetensors.torch.save_model(model, tmp_path / "model")
        safetensors.torch.load_model(local, tmp_path / "model")
        assert_same(model.state_dict(), local.state_dict())
        model[0].weight.data += 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_seed_and_a_checkpoint_repeat_dropout(workers, reentrant):
    model = place(nn.Sequential(nn.Linear(4, 500), nn.Dropout()), {"*": workers[0]})

    def run(forward, seed):
        torch.manual_seed(seed)
        model.zero_grad()
        (y := forward(X.clone().requires_grad_())).sum().backward()
        return y.cpu(), model[0].weight.grad.cpu()

    plain = run(model, 0)
    assert 0.45 < (plain[0] == 0).float().mean() < 0.55
    assert_same(run(lambda x: checkpoint(model, x, use_reentrant=reentrant), 0), plain)
    assert not run(model, 1)[0].equal(plain[0])


def test_a_change_to_an_argument_reaches_the_caller(workers):
    class Changing(nn.Linear):
        def forward(self, x, total, notes):
            total += self.bias.detach()
            notes.append(x.relu_())
            return super().forward(x)

    def program(placement):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(4, 4), Changing(4, 4), Changing(4, 4)])
        place(model, placement)
        x, total, notes = model[0](X), torch.zeros(4), []
        y = model[1](x, total, notes)
        (model[2](y, total, notes).sum() + x.sum() + y.sum()).backward()
        return x, y, total, notes, gradients_of(model)

    assert_same(program({"[01]": workers}), program({}))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_so_does_a_change_that_autograd_does_not_see(workers, mode):
    class Changing(nn.Linear):
        def forward(self, x):
            x.data.mul_(2)
            return super().forward(x)

    model = nn.ModuleList([Changing(4, 4), Changing(4, 4)])
    place(model, {"0": workers[0]})
    x = put(X, workers[1]).requires_grad_()
    with mode():
        model[0](x), model[1](x)
    assert_same(x, X * 4)


def test_a_packed_sequence(workers):
    def program(placement):
        torch.manual_seed(0)
        model = place(nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 3)), placement)
        packed = nn.utils.rnn.pack_padded_sequence(model[0](X.view(3, 2, 4)), [3, 1])
        output, _ = nn.utils.rnn.pad_packed_sequence(model[1](packed)[0])
        output.sum().backward()
        return output, gradients_of(model)

    assert_same(program({"*": workers}), program({}))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_an_encoder_that_makes_nested_tensors(workers):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    local = nn.TransformerEncoder(layer, 2).eval()
    model = place(copy.deepcopy(local), {"layers.*": workers})
    inputs = X.view(2, 3, 4), None, torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    assert_same(model(*inputs), local(*inputs))


def test_a_local_operand_is_read_anew_whatever_wrote_to_it(workers):
    one, local = put(torch.ones(2), workers[0]), torch.zeros(2)
    results = []
    for _ in range(3):
        results.append(one * local)
        local.numpy()[0] += 1
    assert [result.tolist() for result in results] == [[0, 0], [1, 0], [2, 0]]


def test_sparse_gradients(workers):
    def program(placement):
        torch.manual_seed(0)
        table = place(nn.Embedding(5, 2, sparse=True), placement)
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        for _ in range(2):
            table(torch.tensor([1, 3, 1])).square().sum().backward()
            optimizer.step()
        return table.weight

    assert_same(program({"": workers[0]}), program({}))


def test_only_inputs_and_outputs_pass_through_the_driver(workers):
    model = place(build(1000), {"": workers[0], "[23]": workers[1]})
    optimizer, x = torch.optim.Adam(model.parameters()), torch.rand(1000, 4)
    before = traffic()
    model(x).sum().backward()
    optimizer.step()
    assert traffic() - before < 200_000  # of which one activation would take 4 MB


def test_threads_share_a_model(compare):
    def program(model):
        def gradients(scale):
            loss = model(X * scale).sum()
            return torch.autograd.grad(loss, list(model.parameters()))

        model.eval()
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(gradients, range(40)))

    compare(program)


def test_a_context_and_a_distributed_optimizer_beside_a_remote_module(workers):
    local, model = build(), place(build(), {"[12]": workers})
    model[3] = RemoteModule(workers[0], model[3])
    named = named_remote_parameters(model)
    assert [name for name, _ in named] == list(dict(local.named_parameters()))
    optimizer = DistributedOptimizer(torch.optim.SGD, named, lr=0.1, momentum=0.5)
    reference = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.5)
    for _ in range(2):
        with autograd.context() as context_id:
            autograd.backward(context_id, [model(X).square().sum()])
            optimizer.clip_grad_norm_(context_id, 0.5)
            optimizer.step(context_id)
        optimizer.load_state_dict(optimizer.state_dict())
        reference.zero_grad()
        local(X).square().sum().backward()
        nn.utils.clip_grad_norm_(local.parameters(), 0.5)
        reference.step()
    assert_same(model.state_dict(), local.state_dict())
    assert_same(rpc.rpc_sync(workers[0], torch.neg, (model[2].bias,)), -local[2].bias)
