"""What a trial holds comes back without being named, or the resume says why not."""

import enum
import functools
import os
import signal

import gymnasium
import pytest
import torch
from torch import nn

from rpcbackends import rpc, training
from rpcbackends.nn import RemoteModule, place, placed_on
from rpcbackends.optim import DistributedOptimizer
from rpcbackends.training import CheckpointError
from rpctest import dist_init
from tests.training.support import Scripted, fails, outline, saving, shared_folder

one_rank = dist_init(world_size=1, timeout=120)


def run(trial, folder, count):
    return training.Runner(trial, checkpoints=folder).run(saving(count))


class Tally:
    def __init__(self):
        self.total = 0

    def add(self, number):
        self.total += number
        return self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Holding(Scripted):
    def __init__(self, setting=1):
        super().__init__()
        self.setting, self.data = setting, torch.arange(4.0)
        self.window = self.data[:2]
        self.view = self.total.view(1)

    def validate(self):
        self.window = self.data[2:]
        return {"all": [self.setting, self.data, self.window, self.view]}

    def stateful(self):
        return {}


@one_rank
def test_only_values_that_training_changed_are_saved(tmp_path):
    saved = run(Holding, tmp_path, 1)[-2].checkpoint.load(0)["trial"]
    assert saved.keys() == {"total", "view", "window"}
    metrics = run(functools.partial(Holding, 7), tmp_path, 2)[-3].metrics
    assert metrics == {"all": [7, [0, 1, 2, 3], [2, 3], [4]]}


class Phase(enum.Enum):
    EARLY, LATE = range(2)


def step_environment(trial):
    trial.thing.reset()


@pytest.mark.parametrize(
    "make, change, text",
    [
        (lambda: iter(range(9)), lambda t: next(t.thing), "no DataLoader"),
        (lambda: Phase.EARLY, lambda t: setattr(t, "thing", Phase.LATE), "Phase"),
        (lambda: gymnasium.make("CartPole-v1"), step_environment, "no state_dict"),
        (lambda: None, lambda t: setattr(t, "thing", Tally()), "in its constructor"),
        (Tally, lambda t: setattr(t.thing, "total", object()), "would need pickle"),
    ],
    ids=["iterator", "enum", "environment", "late", "pickle"],
)
@one_rank
def test_a_resume_names_what_it_lacks_until_that_is_excluded(
    tmp_path, make, change, text
):
    class Losing(Scripted):
        def __init__(self):
            super().__init__()
            self.thing = make()

        def validate(self):
            change(self)
            return super().validate()

    class Excluding(Losing):
        def stateful(self):
            return {**super().stateful(), "thing": training.EXCLUDE}

    run(Losing, tmp_path, 1)
    runner = training.Runner(Losing, checkpoints=tmp_path)
    fails(runner, saving(2), CheckpointError, f"'thing': .*{text}.*training.EXCLUDE")
    results = run(Excluding, tmp_path, 2)
    assert outline(results)[0] == "train 2" and results[1].metrics == {"loss": 4}
    assert [*results[2].checkpoint.load(0)["trial"]] == ["total"]


@one_rank
def test_another_class_of_optimizer_is_refused(tmp_path):
    class Switching(Scripted):
        def __init__(self):
            super().__init__()
            self.optimizer = torch.optim.Adam([self.total])

        def validate(self):
            self.optimizer = torch.optim.SGD([self.total])
            return {}

    run(Switching, tmp_path, 1)
    runner = training.Runner(Switching, checkpoints=tmp_path)
    fails(runner, saving(2), CheckpointError, "'optimizer'.*made it a SGD")


@one_rank
def test_compiling_may_be_turned_on_and_off(tmp_path):
    class Compiled(Scripted):
        def __init__(self, wrap):
            super().__init__()
            self.model = wrap(nn.Sequential(wrap(nn.BatchNorm1d(1))))

        def validate(self):
            with torch.no_grad():
                next(self.model.parameters()).add_(1)
            return {"weight": next(self.model.parameters()).sum()}

    for count, wrap in enumerate([lambda m: m, torch.compile, lambda m: m], 1):
        results = run(functools.partial(Compiled, wrap), tmp_path, count)
        assert results[-3].metrics == {"weight": count + 1}


@one_rank
def test_remote_things_come_back_with_what_was_frozen(tmp_path):
    class Remote(training.Trial):
        def __init__(self):
            self.layer = RemoteModule("worker0", nn.Linear, (1, 1))
            rrefs = self.layer.remote_parameters()
            self.optimizer = DistributedOptimizer(torch.optim.SGD, rrefs, lr=1.0)
            step = torch.optim.lr_scheduler.StepLR
            self.scheduler = self.optimizer.add_scheduler(step, 1, gamma=0.5)
            self.tally, self.stateless = (rpc.actor(0, kind) for kind in (Tally, list))

        def train(self, batches):
            if not batches.start:
                self.layer.requires_grad_(False)
            self.scheduler.step()
            return [{"total": self.tally.add(1).wait()} for _ in batches]

        def validate(self):
            weight = self.layer.remote_parameters()[0].to_here()
            lr = self.scheduler.get_last_lr()
            return {"is_trained": int(weight.requires_grad), "lr": lr}

        def stateful(self):
            return {"schedule": self.scheduler}

    run(Remote, tmp_path, 1)
    train, validate, *_ = run(Remote, tmp_path, 2)
    assert train.metrics == {"total": 3.5}
    assert validate.metrics == {"is_trained": 0, "lr": [0.25]}


@dist_init(world_size=2, timeout=120)
def test_a_placed_model_resumes_exactly_and_in_its_place(cluster, tmp_path):
    class Placed(training.Trial):
        def __init__(self):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.BatchNorm1d(2))
            self.model = place(model, {"": "worker1"})
            self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)

        def train(self, batches):
            for batch in batches:
                self.model(torch.randn(4, 2)).exp().sum().backward()
                if batch % 3 == 2:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                yield {}

        def validate(self):
            weight = self.model[0].weight
            state = self.optimizer.state[weight].get("exp_avg", weight)
            return {"all": [*self.model.state_dict().values()], "at": placed_on(state)}

    class Serving(Scripted):
        train = validate = lambda *_: None

    trial, folder = Serving if cluster.rank else Placed, shared_folder(tmp_path)
    run(trial, folder / "parts", 2)
    resumed, whole = (run(trial, folder / name, 3) for name in ("parts", "whole"))
    if cluster.rank == 0:
        assert resumed[-3].metrics == whole[-3].metrics
        assert resumed[-3].metrics["at"] == "worker1/cpu"


@dist_init(world_size=1, setup_rpc=False, timeout=240, check_leaks=False)
def test_a_job_on_the_driver_of_a_pool_outlives_a_worker(tmp_path):
    kills = [5]

    class Driving(training.Trial):
        def __init__(self):
            (self.tally,) = pool.actors(Tally)

        def train(self, batches):
            for batch in batches:
                if batch in kills:
                    os.kill(pool.pids["worker0"], signal.SIGKILL)
                    kills.clear()
                    pool.wait()  # so no call fails, and the actor just forgets
                yield {"total": self.tally.add(1).wait()}

        def validate(self):
            return {}

    with rpc.spawn(1, restarts=1) as pool:
        workloads = training.schedule(4, 2, checkpoint_every=2, validate_every=None)
        results = training.Runner(Driving, checkpoints=tmp_path).run(workloads)
        with pytest.raises(training.TrainingError, match="only the driver"):
            rpc.rpc_sync("worker0", run, (Scripted, tmp_path, 1))
    totals = [entry["total"] for result in results for entry in result.batch_metrics]
    assert totals == [*range(1, 9)] and not kills


@dist_init(world_size=1, setup_rpc=False, timeout=240, check_leaks=False)
def test_a_job_outlives_a_worker_that_holds_part_of_its_model(tmp_path):
    kills = [3]

    class Split(training.Trial):
        def __init__(self):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
            self.model = place(model, {"*": pool.workers})
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

        def train(self, batches):
            for batch in batches:
                if batch in kills:
                    kills.clear()
                    pool.kill("worker1")
                self.optimizer.zero_grad()
                (loss := self.model(torch.randn(4, 2)).square().mean()).backward()
                self.optimizer.step()
                yield {"loss": loss.item()}

        def validate(self):
            return {}

    def losses(folder):
        workloads = training.schedule(3, 2, checkpoint_every=1, validate_every=None)
        results = training.Runner(Split, checkpoints=tmp_path / folder).run(workloads)
        return [entry["loss"] for result in results for entry in result.batch_metrics]

    with rpc.spawn(2, restarts=1) as pool:
        assert losses("killed") == losses("undisturbed") and not kills
