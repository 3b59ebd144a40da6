"""The released client and server, each with today's other side."""

import contextlib
import io
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from rpcbackends.service import TENSOR, Identity, Policy, ReturnCode
from tests.service import released_peer
from tests.service.support import PATIENCE, Relay, code_of, leaf, wait_until

RELEASE = "7c07df6"
HERE = Path(__file__).parent
KEY = HERE / "throwaway-format-1.key"


@pytest.fixture
def released(tmp_path):
    command = ["git", "archive", "--format=zip", RELEASE, "rpcbackends"]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True)
    if done.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(tmp_path)
    # Its generated code needs the newest protobuf, and only its descriptors matter.
    for path in tmp_path.glob("rpcbackends/_wire/generated/*_pb2.py"):
        check = r"(?ms)^from [^\n]* runtime_version [^\n]*$|^_runtime_version\..*?^\)"
        path.write_text(re.sub(check, "", path.read_text()))
    return {**os.environ, "PYTHONPATH": str(tmp_path)}


def test_each_released_side_works_with_the_new_other(released, serve, connect, stack):
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("the release needs a newer torch")
    key = Identity.load(KEY).public_key
    server = serve(released_peer.handlers(TENSOR.at_most(batch=9)), allow=[key])
    command = [sys.executable, released_peer.__file__, KEY, str(server.endpoint)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    old = stack.enter_context(subprocess.Popen(command, env=released, **pipes))
    stack.callback(old.kill)
    endpoint = old.stdout.readline()
    assert endpoint.startswith(key), "the released client failed"

    client = connect(endpoint)
    released_peer.exercise(client)
    x, big = leaf(1, 1, 2), leaf(200)
    assert torch.equal(client.module("double").backward(x, x).output[0], x * 2)

    relay = stack.enter_context(contextlib.closing(Relay(client.endpoint)))
    module = connect(relay, policy=Policy(timeout=1)).module("double")
    wait_until(lambda: code_of(module, x) is ReturnCode.SUCCESS)
    relay.forget()
    wait_until(lambda: code_of(module, x) is ReturnCode.SUCCESS)

    output, doubled = client.module("dropout")(big), client.module("double")(x)
    print(file=old.stdin, flush=True)
    assert old.stdout.readline() == endpoint
    wait_until(client.is_serving)
    assert code_of(output.sum().backward) is ReturnCode.STALE
    assert torch.autograd.grad(doubled.sum(), x)[0].tolist() == [[[2, 2]]]
    old.stdin.close()
    assert old.wait(PATIENCE) == 0
