import torch
from torch import nn

from rpcbackends import training
from rpctest import dist_init
from tests.cuda.support import GPU, needs_gpu

pytestmark = needs_gpu


class Noisy(training.Trial):
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(GPU)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def train(self, batches):
        for _ in batches:
            self.optimizer.zero_grad()
            loss = self.model(torch.randn(8, 4, device=GPU)).square().mean()
            loss.backward()
            self.optimizer.step()
            yield {"loss": loss}

    def validate(self):
        return {"weights": self.model[0].weight}

    def stateful(self):
        return {"model": self.model, "optimizer": self.optimizer}


@dist_init(world_size=1)
def test_a_resumed_job_ends_with_the_same_weights(cluster, tmp_path):
    def validations(folder, steps):
        runner = training.Runner(Noisy, checkpoints=tmp_path / folder)
        results = runner.run(training.schedule(steps, 3))
        return [r.metrics for r in results if r.workload.kind == "validate"]

    whole = validations("whole", 4)
    assert whole[0] != whole[-1]
    assert validations("parts", 2) == whole[:2]
    assert validations("parts", 4) == whole[2:]
