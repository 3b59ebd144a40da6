"""What `serve` keeps: state files, allow lists, priorities and statistics."""

import errno
import http.client
import json
import logging
import os
import re
import signal
import stat
import subprocess
import sys

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.cli import main
from rpcbackends.service import (
    AllowList,
    Handler,
    Identity,
    Limits,
    ModuleHandler,
    ReturnCode,
    StateFile,
    TensorServer,
)
from rpcbackends.service.serving.loading import TargetError, load_handlers
from tests.service.support import (
    PATIENCE,
    X,
    code_of,
    echo,
    enqueue,
    in_thread,
    wait_until,
)


def trained():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: numpy.cos(n / 9))
    return ModuleHandler(module, optimizer, scheduler=scheduler)


def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, serve, connect):
    batches = torch.randn(4, 5, 3)

    def train(handler, batches):
        module = connect(serve({"f": handler})).module("f")
        for batch in batches:
            module(batch).square().sum().backward()

    first, whole, second = trained(), trained(), trained()
    whole.load_state_dict(first.state_dict())
    train(whole, batches)
    path = tmp_path / "new folder/state.pt"
    with StateFile(path, {"f": first}):
        train(first, batches[:2])
    # A run without an optimizer gets the weights, and keeps the rest of the file.
    frozen = ModuleHandler(trained().module)
    with StateFile(path, {"f": frozen}):
        assert_close(frozen.module.state_dict(), first.module.state_dict())
    with StateFile(path, {"f": second}):
        train(second, batches[2:])
    assert_close(second.module.state_dict(), whole.module.state_dict(), atol=0, rtol=0)


def flip_a_weight(path, weight):
    data = path.read_bytes()
    path.write_bytes(data.replace(weight.tobytes(), (weight + 1).tobytes()))


@pytest.mark.parametrize(
    "damage, handlers, reason",
    [
        (flip_a_weight, {"f": nn.Linear(3, 3)}, "damaged"),
        (lambda p, _: p.write_bytes(p.read_bytes()[:-99]), {"f": nn.Tanh()}, "damaged"),
        (lambda p, _: torch.save({}, p), {"f": nn.Tanh()}, "not a state file"),
        (lambda *_: None, {"f": nn.Linear(3, 4)}, "does not fit 'f'"),
        (lambda *_: None, {"g": nn.Linear(3, 3)}, r"holds \['f'\]"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_kept(
    damage, handlers, reason, tmp_path
):
    path, module = tmp_path / "state.pt", nn.Linear(3, 3)
    with StateFile(path, {"f": ModuleHandler(module)}):
        pass
    damage(path, module.weight.detach().numpy())
    content = path.read_bytes()
    state = StateFile(path, {name: ModuleHandler(m) for name, m in handlers.items()})
    with pytest.raises(ValueError, match=reason), state:
        pass
    assert path.read_bytes() == content


def test_what_would_lose_work_later_is_refused_at_the_start(tmp_path):
    class Odd(nn.Linear):
        def get_extra_state(self):
            return range(3), re.compile("a")

    path = tmp_path / "state.pt"
    odd = StateFile(path, {"f": ModuleHandler(Odd(1, 1))})
    with pytest.raises(ValueError, match="more than tensors"), odd:
        pass
    first, second = (StateFile(path, {"f": trained()}) for _ in range(2))
    with first, pytest.raises(ValueError, match="another server"), second:
        pass


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664], ids=oct)
def test_a_state_file_keeps_its_mode(mode, tmp_path):
    path = tmp_path / "state.pt"
    with StateFile(path, {"f": trained()}):
        path.chmod(mode)
        (tmp_path / "state.pt.partial").write_text("left by a kill")
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert sorted(os.listdir(tmp_path)) == ["state.pt", "state.pt.lock"]


def test_state_is_saved_where_a_folder_cannot_be_synced(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    state, code = StateFile(tmp_path / "state.pt", {"f": trained()}), errno.EINVAL
    state.save()
    assert "f" in torch.load(state.path)["handlers"]
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        state.save()


MODELS = """
import torch
from rpcbackends.service import ModuleHandler

def build(width=3):
    layer = torch.nn.Linear(width, width)
    return ModuleHandler(layer, torch.optim.SGD(layer.parameters(), lr=0.1))

def by_rows(request, args, kwargs):
    return 1 / (len(args[0]) - 1)

def scale(x=torch.ones(1), factor=2): return x * factor
def double(x=None): return x * 2
def checked(x=None): raise ValueError("no input")
def optional(x=None): return x
def plain(x=1.0): return x * 2
def relu(x=0): return torch.relu(x)
def broken(width=-1): return torch.nn.Linear(width, width)
def missing(path=None): return torch.load(path or "absent.pt")
def forgetful(width=3): torch.nn.Linear(width, width)
def keywords(**batch): return batch["x"]
"""


@pytest.fixture
def start(tmp_path, stack):
    (tmp_path / "models.py").write_text(MODELS)

    def start(*options):
        command = [sys.executable, "-m", "rpcbackends", "serve", "models:build"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*command, *options], cwd=tmp_path, **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        process.endpoint = process.stdout.readline()
        assert process.endpoint, process.stderr.read()
        return process

    return start


def test_serve_keeps_its_training_through_a_stop_and_a_kill(start, connect, tmp_path):
    def train(server):
        module = connect(server).module("build")
        before = module(X)
        before.sum().backward()
        assert not torch.equal(after := module(X), before)
        return before, after

    def saved_output():
        state = torch.load(tmp_path / "models.build.state.pt")["handlers"]["build"][
            "module"
        ]
        return nn.functional.linear(X, **state)

    server = start()
    _, stopped = train(server)
    server.send_signal(signal.SIGTERM)
    assert server.wait(PATIENCE) == 0
    server = start("--state=models.build.state.pt", "--save-every=0.05")
    resumed, latest = train(server)
    assert torch.equal(resumed, stopped)
    wait_until(lambda: torch.equal(saved_output(), latest))


def test_serve_offers_statistics_a_priority_and_an_allow_list(start, connect, tmp_path):
    me = Identity.generate()
    (tmp_path / "allowed").write_text(f"{me.public_key} 5\n")
    options = "--allow-file=allowed --input-priority=models:by_rows --metrics-port=0"
    server = start(*options.split(), "--stats-every=600")
    module = connect(server, identity=me).module("build")
    assert module.call(X).ok and code_of(module, X[:1]) is ReturnCode.HANDLER_ERROR
    assert code_of(connect(server).module("build"), X) is ReturnCode.SENDER_UNKNOWN
    assert "models.build.state.pt" in server.stderr.readline()
    port = re.search(r"port (\d+)", server.stderr.readline())[1]
    connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=PATIENCE)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    assert 'rpcbackends_service_calls_total{code="SUCCESS"} 1.0' in text
    assert 'rpcbackends_service_call_seconds_bucket{le="+Inf"} 2.0' in text
    server.terminate()
    assert json.loads(server.stdout.readline())["code_handler_error"] == 1


def test_factories_are_told_from_forward_functions(tmp_path, monkeypatch, caplog):
    (tmp_path / "some_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(name, is_forward=False):
        return load_handlers(f"some_models:{name}", None, is_forward)[name]

    assert isinstance(load("build"), ModuleHandler)
    assert load("scale")(1) == load("keywords")(x=2) == load("double")(1) == 2
    for name in "checked", "optional", "plain", "relu":
        assert load(name) is load(name, is_forward=True)
        assert f"{name} is served as a forward function" in caplog.text
    for name in "broken", "missing", "forgetful":
        with pytest.raises(TargetError, match="add --forward"):
            load(name)


def test_an_allow_list_follows_its_file(tmp_path, serve, connect, caplog):
    me, path = Identity.generate(), tmp_path / "allowed"
    path.write_bytes(f"\ufeff# team\r\n\r\n {me.public_key.upper()}\t2 # me".encode())
    allowed, seen = AllowList(path), []

    def rank(request):
        seen.append(allowed.priority(request))
        return 0

    server = serve({"f": echo}, allow=allowed, priority=rank)
    module = connect(server, identity=me).module("f")
    assert module.call(X).ok and seen == [2]
    path.write_text(f"{me.public_key}\nbob\n")
    assert module.call(X).ok and "line 2: the public key 'bob'" in caplog.text
    path.write_text("")
    assert code_of(module, X) is ReturnCode.SENDER_UNKNOWN
    for text, reason in (f"{me.public_key} bob", "line 1: only"), (
        "é",
        "line 1: the public key",
    ):
        path.write_text(text, encoding="latin-1")
        with pytest.raises(ValueError, match=reason):
            AllowList(path)


EDITS = {
    "a slip on another line": lambda path, key: path.write_text(f"{key}\nbob\n"),
    "UTF-16": lambda path, key: path.write_text(f"{key}\n", "utf-16"),
    "Latin-1": lambda path, key: path.write_text(f"{key} # René\n", "latin-1"),
    "deleted": lambda path, key: path.unlink(),
    "a folder": lambda path, key: path.unlink() or path.mkdir(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_removed_key_is_refused_whatever_else_is_wrong(edit, tmp_path):
    stays, leaves, given = (Identity.generate().public_key for _ in range(3))
    path = tmp_path / "allowed"
    path.write_text(f"{stays}\n{leaves}\n")
    allowed = AllowList(path, also=[given])
    EDITS[edit](path, stays)
    assert set(allowed) == ({given, stays} if path.is_file() else {given})


def test_an_edit_in_the_same_tick_of_the_clock_is_seen(tmp_path, monkeypatch):
    before, after = (Identity.generate().public_key for _ in range(2))
    path = tmp_path / "allowed"
    path.write_text(before)
    status = path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(type(path), "stat", lambda _, **__: status)
        allowed = AllowList(path)
        path.write_text(after)
        assert list(allowed) == [after]


def test_a_broken_deny_list_lets_nobody_in(tmp_path, serve, connect):
    me, path = Identity.generate(), tmp_path / "denied"
    path.write_text(me.public_key)
    module = connect(serve({"f": echo}, deny=AllowList(path)), identity=me).module("f")
    path.write_text(f"{me.public_key} for spam")
    assert code_of(module, X) is ReturnCode.DENIED


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_strangers_train_nothing_beyond_loopback_unless_that_is_meant(host):
    # No server here is started, so none listens.
    for handler in trained(), Handler(echo, echo), nn.BatchNorm1d(3):
        with pytest.raises(ValueError, match="could change 'f'.*--allow"):
            TensorServer({}, host=host).add("f", handler)
        for choice in {"allow": []}, {"authorize": bool}, {"allow_anyone": True}:
            TensorServer({"f": handler}, host=host, **choice)
    TensorServer({"f": nn.BatchNorm1d(3).eval(), "g": echo}, host=host)
    for near in "localhost", "127.0.0.2", "::1":
        TensorServer({"f": trained()}, host=near)


@pytest.mark.parametrize(
    "options, variable, reason",
    [
        (
            ["--tls-certificate=", "--tls-key="],
            None,
            "TLS setting certificate is empty",
        ),
        (["--tls-trusted="], None, "TLS setting trusted is empty"),
        ([], "RPCBACKENDS_TLS_CERTIFICATE", "would not encrypt"),
        (["--key="], None, "is empty"),
        ([], None, "damaged.*--state, or pass --no-state"),
        (["--no-state", "--save-every=1"], None, "nothing is saved"),
    ],
)
def test_serve_refuses_to_start_without_what_was_asked_for(
    options, variable, reason, tmp_path, monkeypatch, capsys
):
    (tmp_path / "refused_models.py").write_text(MODELS)
    (tmp_path / "refused_models.build.state.pt").write_text("something else")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    if variable:
        monkeypatch.setenv(variable, "worker.pem")
    try:
        assert main(["serve", "refused_models:build", *options]) == 1
    finally:
        logging.getLogger("rpcbackends.service").setLevel(logging.NOTSET)
    assert re.search(reason, capsys.readouterr().err)


def test_a_priority_sees_the_inputs(serve, connect, held):
    def rank(request, args, kwargs):
        return float(args[0][0])

    server = serve({"f": held}, input_priority=rank, limits=Limits(max_queue=3))
    module = connect(server).module("f")
    held.occupy(module, torch.zeros(1))
    # The second is too large to come in one frame.
    inputs = torch.tensor([1.0]), torch.full((1 << 20,), 3.0), torch.tensor([2.0])
    lowest, *rest = (enqueue(server, code_of, module, x) for x in inputs)
    wait_until(lambda: all(job.work for job in server._servicer.scheduler._waiting))
    rest.append(in_thread(code_of, module, torch.tensor([4.0])))
    assert lowest.result(PATIENCE) is ReturnCode.OVERLOADED
    held.let_go()
    assert {future.result(PATIENCE) for future in rest} == {ReturnCode.SUCCESS}
    assert [x[0] for x in held.seen] == [0, 4, 3, 2]
