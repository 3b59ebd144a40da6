import itertools
import json
import os
import random
import re
import runpy

import torch

from rpcbackends.training import CheckpointStore
from rpctest import dist_init
from tests.launching import ROOT, torchrun
from tests.training.support import shared_folder

KILLS = int(os.environ.get("TESTS_KILLS", 3))
SEED = int(os.environ.get("TESTS_SEED", 0))
BATCHES = 4
MOST_STEPS_PER_START = 2

# Where a rank can die, and how often it gets there in one step of the example.
IN_A_CHECKPOINT = [
    (0, "os.fsync", 5),  # its two files, the manifest, the folder; after the rename
    (1, "os.fsync", 2),
    (0, "rpcbackends.training.store.manifest_of", 1),
    (2, "os.fsync", 2),
    (0, "shutil.rmtree", 1),  # as an old one is removed
]
IN_A_STEP = [
    (rank, function, BATCHES)
    for rank in range(3)
    for function in (
        "torch.nn.functional.linear",
        "rpcbackends.autograd.gradients._collect",  # in a backward pass
        "torch.optim.adam.adam",
    )
]


@dist_init(world_size=3, timeout=180)
def test_digits_reaches_95_percent(cluster, tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "digits.py"))
    accuracy = example["train"](shared_folder(tmp_path))
    assert accuracy > 0.95 if cluster.rank == 0 else accuracy is None


def plan_kills():
    rng = random.Random(SEED)
    places = itertools.cycle(IN_A_CHECKPOINT)
    plan = []
    for index in range(KILLS):
        rank, function, calls = rng.choice(IN_A_STEP) if index % 2 else next(places)
        plan.append((rank, function, rng.randint(1, calls * MOST_STEPS_PER_START)))
    return plan


def test_killed_at_seeded_moments_it_ends_as_if_it_never_was(tmp_path):
    steps = MOST_STEPS_PER_START * KILLS + 2
    endings = []
    for name, plan in (("whole", []), ("killed", plan_kills())):
        folder = tmp_path / name
        folder.mkdir()
        output = torchrun(
            folder,
            *("tests/training/crashing_digits.py", json.dumps(plan), folder),
            *(f"--steps={steps}", f"--batches-per-step={BATCHES}"),
            restarts=len(plan),
            timeout=120 * (len(plan) + 1),
        )
        starts = re.findall(r"killed in start (\d+)", output)
        assert starts == [str(start) for start in range(len(plan))], output
        assert "damaged" not in output and not list(folder.glob(".partial*"))
        last = CheckpointStore(folder).latest()
        assert last.progress.step == steps
        endings.append(last.load(0)["trial"])
    whole, killed = endings
    assert len(whole["model"]) == 6
    torch.testing.assert_close(killed["model"], whole["model"], rtol=0, atol=0)
    log = (tmp_path / "killed" / "results.jsonl").read_text()
    trained = log.count('"kind": "train"')
    assert trained <= steps + KILLS, "each kill may cost one step, not the whole run"
