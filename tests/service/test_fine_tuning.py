"""The programs of docs/serving-models.md, with the real model."""

import shlex
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from rpcbackends.cli import main
from tests.docs.pages import blocks_run_by, commands_of
from tests.service.support import PATIENCE, in_thread

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["Hi.", "A cat sat.", "Ranks wait for one another.", "Go on, " * 9]


def test_a_served_model_is_fine_tuned_and_survives_a_restart(
    tmp_path, stack, connect, monkeypatch, capsys, request
):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        local = transformers.AutoModel.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    models, commands, train = blocks_run_by("docs/serving-models.md", request)
    keygen, serve = (shlex.split(command.text) for command in commands_of(commands))
    monkeypatch.chdir(tmp_path)
    (tmp_path / models.file_name).write_text(models.text)
    assert main(keygen[1:]) == 0
    batches = [tokenizer(text, return_tensors="pt") for text in SENTENCES]

    def start():
        command = [sys.executable, "-m", *serve]
        server = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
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
    exec(train.text, {})
    losses = list(map(float, capsys.readouterr().out.split()))
    assert losses[2] < losses[1] < losses[0]
    trained = embed(connect(endpoint).module("encoder"))
    assert (trained[1] - untrained[1]).abs().max() > 0.01
    server.terminate()
    assert server.wait(5 * PATIENCE) == 0
    resumed = embed(connect(start()[1]).module("encoder"))
    assert_close(resumed, trained, atol=1e-4, rtol=0)
