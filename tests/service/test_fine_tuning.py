"""The programs of docs/serving-models.md, with the real model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.service.support import PATIENCE, in_thread

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PAGE = (Path(__file__).parents[2] / "docs/serving-models.md").read_text()
MODELS, TRAIN = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SENTENCES = ["Hi.", "A cat sat.", "Ranks wait for one another.", "Go on, " * 9]


def test_a_served_model_is_fine_tuned_and_survives_a_restart(
    tmp_path, stack, connect, monkeypatch, capsys
):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        local = transformers.AutoModel.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    (tmp_path / "models.py").write_text(MODELS)
    batches = [tokenizer(text, return_tensors="pt") for text in SENTENCES]

    def start():
        command = [sys.executable, "-m", "rpcbackends", "serve", "models:encoder"]
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
        server = stack.enter_context(
            subprocess.Popen([*command, "--state=s"], **options)
        )
        stack.callback(server.kill)
        return server, server.stdout.readline()

    def embed(model):
        run = torch.no_grad()(lambda batch: model(**batch).last_hidden_state)
        return [call.result(PATIENCE) for call in [in_thread(run, b) for b in batches]]

    server, endpoint = start()
    untrained = embed(local)
    assert_close(
        embed(connect(endpoint).module("encoder")), untrained, atol=1e-4, rtol=0
    )
    monkeypatch.setattr(sys, "argv", ["train.py", endpoint])
    capsys.readouterr()
    exec(TRAIN, {})
    losses = list(map(float, capsys.readouterr().out.split()))
    assert losses[2] < losses[1] < losses[0]
    trained = embed(connect(endpoint).module("encoder"))
    assert (trained[1] - untrained[1]).abs().max() > 0.01
    server.terminate()
    assert server.wait(5 * PATIENCE) == 0
    resumed = embed(connect(start()[1]).module("encoder"))
    assert_close(resumed, trained, atol=1e-4, rtol=0)
