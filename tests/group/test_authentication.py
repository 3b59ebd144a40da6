"""Strangers are refused, with nothing run and the group unharmed."""

import dataclasses
import logging
import math
import socket
import threading
from pathlib import Path

import msgpack
import pytest
import torch

from rpcbackends import rpc
from rpcbackends._protocol import handshake
from rpcbackends._protocol.handshake import Conversation, Hello
from rpcbackends._protocol.link import Link
from rpcbackends._protocol.members import Member
from rpcbackends._wire.buffers import pool
from rpcbackends._wire.values import Encoded
from rpcbackends.errors import AuthenticationError, RpcError
from rpcbackends.transports import Frame, Kind
from tests.group.support import (
    BACKENDS,
    SECRET,
    Log,
    count_run,
    dialler,
    get_runs,
    join,
    leave,
    starts_itself,
    watch,
    worker_names,
)


class Trap:
    def __reduce__(self):
        return count_run, ("unpickled",)


def trapped_call():
    """Return a first frame that a member could send, and that would leave a mark."""
    fields = (0, "builtins:id", 0, None, None, None)
    body = msgpack.packb(
        ("Call", fields, Encoded((Trap(),), pool.allocate).content, None)
    )
    return Link().add_small(Kind.CALL, body, (), len(body))


def withstand(cluster, backend, intrude, **options):
    """Ranks 0 and 1 form a group, and rank 2 tries to get in."""
    log = Log()
    if cluster.rank < 2:
        join(backend, dynamic=True, **options)
        cluster.wait_until(lambda: len(worker_names()) == 2, "the other member", 60)
        cluster.post(f"address{cluster.rank}", rpc.get_address())
    else:
        cluster.wait("address1")
        intrude(cluster.wait("address0"))
        assert not rpc.is_initialized()
    cluster.barrier()
    if cluster.rank < 2:
        assert worker_names() == ["worker0", "worker1"]
        assert rpc.rpc_sync(1 - cluster.rank, get_runs) == {}
        leave()
    return log


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself(world_size=3)
def test_a_wrong_secret(cluster, backend):
    def intrude(address):
        for secret in "another long secret", None:
            with pytest.raises(AuthenticationError, match="the same secret"):
                join(backend, dynamic=True, secret=secret)
        with dialler(address) as dial:
            connection = dial()
            connection.send([trapped_call()])
            with pytest.raises(OSError):
                connection.receive()
        store = Path(cluster.init_method.removeprefix("file://")).read_bytes()
        assert b"worker0" in store and SECRET.encode() not in store

    log = withstand(cluster, backend, intrude, secret=SECRET)
    assert not log.lines(SECRET)
    assert SECRET not in repr(rpc.RpcBackendOptions(secret=SECRET))


@starts_itself()
def test_a_wrong_secret_in_a_fixed_group(cluster):
    log = Log()
    with pytest.raises(RpcError) as raised:
        join("grpc", secret=SECRET + str(cluster.rank))
    if cluster.rank == 1:
        assert raised.type is AuthenticationError
    else:
        raised.match("worker1: .* do not have the same secret")
        assert log.lines("does not have the same secret", logging.WARNING)


@pytest.mark.parametrize("backend", ["tcp", "grpc", "hybrid"])
@starts_itself(world_size=3)
def test_a_wrong_certificate(cluster, backend, certificates):
    def intrude(address):
        for name in "uncertified", "expired", "distrustful":
            with pytest.raises(AuthenticationError):
                join(backend, dynamic=True, tls=certificates[name])
        with pytest.raises(RpcError, match="cannot connect to worker"):
            join(backend, dynamic=True)

    withstand(cluster, backend, intrude, tls=certificates["member"])


@pytest.mark.parametrize("backend", ["tcp", "grpc", "hybrid"])
@starts_itself(world_size=3)
def test_each_end_checks_the_name_in_the_others_certificate(
    cluster, backend, certificates
):
    def expecting(name, certificate):
        return dataclasses.replace(certificates[certificate], server_name=name)

    def intrude(address):
        for tls in expecting("127.0.0.1", "misnamed"), expecting("another", "member"):
            with pytest.raises(AuthenticationError):
                join(backend, dynamic=True, tls=tls)

    withstand(cluster, backend, intrude, tls=expecting("127.0.0.1", "member"))


@pytest.mark.parametrize("backend", ["tcp", "grpc", "hybrid"])
@starts_itself()
def test_with_no_server_name_a_certificate_is_for_the_host_dialled(
    backend, certificates
):
    with pytest.raises(RpcError, match="(?i)certificate"):
        join(backend, tls=certificates["misnamed"])


@pytest.mark.parametrize("backend", ["tcp", "grpc", "hybrid"])
@starts_itself()
def test_the_authority_may_be_an_intermediate_one(cluster, backend, certificates):
    join(backend, tls=certificates["under an intermediate"])
    assert rpc.rpc_sync(1 - cluster.rank, abs, (-1,)) == 1
    leave()


@starts_itself(world_size=1)
def test_a_handshake_that_was_meant_for_another_address_is_refused():
    join("tcp", dynamic=True, secret=SECRET)
    with dialler(rpc.get_address()) as dial:
        hello = Hello("join", Member("visitor", 1, 1), "", None, dialled="127.0.0.1:1")
        with pytest.raises(AuthenticationError, match="something relayed"):
            handshake.introduce(Conversation(dial()), hello, SECRET.encode())
    assert worker_names() == ["worker0"]
    rpc.shutdown()


@pytest.mark.parametrize("backend", ["hybrid", "tcp"])
@starts_itself(world_size=3)
def test_a_fixed_group_waits_for_no_rank_with_the_wrong_tls(
    cluster, backend, certificates
):
    def join_with(last, name):
        tls = last if cluster.rank == 2 else certificates["member"]
        join(backend, tls=tls, init_method=f"{cluster.init_method}-{name}")

    with pytest.raises(RpcError, match=r"differ in backend.*\(with TLS\)"):
        join_with(None, "none")
    with pytest.raises(RpcError) as raised:
        join_with(certificates["distrustful"], "distrustful")
    if cluster.rank != 1:
        raised.match("(?i)certificate")


@starts_itself(world_size=1)
def test_unusable_tls_settings(cluster, certificates):
    good, other = certificates["member"], certificates["expired"]
    mismatched = rpc.Tls(good.authority, good.certificate, other.key)
    for backend in "tcp", "grpc", "hybrid":
        with pytest.raises(AuthenticationError, match="cannot use"):
            join(backend, tls=mismatched)
    with pytest.raises(ValueError, match="has no TLS"):
        join("process_group", tls=good)


class Recording(Conversation):
    def __init__(self, connection):
        super().__init__(connection)
        self.said, self.heard = [], []

    def say(self, **fields):
        self.said.append(super().say(**fields))
        return self.said[-1]

    def hear(self):
        fields, header = super().hear()
        self.heard.append(header)
        return fields, header


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_a_replayed_handshake(cluster, backend):
    if cluster.rank == 0:
        join(backend, dynamic=True, secret=SECRET)
        log, events = Log(), watch()
        cluster.post("address", rpc.get_address())
        # The genuine handshake shows that the trap works.
        cluster.wait_until(get_runs, "the genuine member's call", 60)
        cluster.post("called")
        log.wait_for("refused a connection: it does not have the same secret")
        cluster.barrier()
        assert rpc.rpc_sync(0, get_runs) == {"unpickled": 1}
        assert events.get(timeout=20).kind == "joined"
        assert events.empty() or (events.get().kind == "lost" and events.empty())
        rpc.shutdown(graceful=False)
        return
    with dialler(cluster.wait("address")) as dial:
        genuine = Recording(dial())
        hello = Hello("join", Member("visitor", 1, 1), "@", None)
        if backend in ("tcp", "grpc"):  # which it would dial after a break
            hello = hello._replace(address=cluster.wait("address").partition("://")[2])
        handshake.introduce(genuine, hello, SECRET.encode())
        genuine.connection.send([trapped_call()])
        cluster.wait("called")
        assert not any(SECRET.encode() in said for said in genuine.said + genuine.heard)

        replay = Conversation(dial())
        replay.connection.send([Frame(genuine.said[0])])
        replay.hear()
        replay.connection.send([Frame(genuine.said[1]), trapped_call()])
        with pytest.raises(AuthenticationError):
            replay.hear()
        cluster.barrier()


def test_a_listener_that_does_not_know_the_secret_is_refused():
    class Wire:
        def __init__(self, end):
            self.send = lambda frames: end.send(frames[0].header)
            self.receive = lambda: [Frame(end.recv(4096))]

    def reflect(conversation):
        conversation.hear()
        conversation.say(nonce=bytes(32))
        conversation.say(**conversation.hear()[0])

    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, theirs:
        threading.Thread(target=reflect, args=(Conversation(Wire(theirs)),)).start()
        hello = Hello("join", Member("me", 0, 1), "", None)
        with pytest.raises(AuthenticationError, match="does not know the secret"):
            handshake.introduce(Conversation(Wire(ours)), hello, SECRET.encode())


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself(world_size=3)
def test_with_no_setting_only_this_user_can_join(
    cluster, backend, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def intrude(address):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user's"))
        for options in {}, {"if_unprotected": "allow"}:
            with pytest.raises(AuthenticationError, match="the same secret"):
                join(backend, dynamic=True, **options)

    withstand(cluster, backend, intrude)
    (path,) = (tmp_path / "rpcbackends").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600


def allowed(value):
    return value


class Account:
    def balance(self):
        return 7


class Vault:
    def open(self):
        count_run("vault")


def make_vault():
    return Vault()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_a_function_outside_the_allowlist(cluster, backend):
    log = Log()
    if cluster.rank == 1:
        join(backend, allowlist=[allowed, Account, make_vault, get_runs, "math"])
        cluster.barrier()
        assert log.lines("count_run', which is not on the allowlist", logging.WARNING)
        return leave()
    join(backend)
    vault = rpc.remote(1, make_vault)
    for attempt in (
        lambda: rpc.rpc_sync(1, count_run, ("named",)),
        lambda: rpc.remote(1, count_run, ("remote",)).to_here(),
        lambda: rpc.rpc_sync(1, lambda: count_run("by value")),
        lambda: rpc.rpc_sync(1, allowed, (Trap(),)),
        lambda: rpc.rpc_sync(1, allowed, ([count_run],)),
        lambda: vault.rpc_sync().open(),
    ):
        with pytest.raises(AuthenticationError, match="not on this worker's allowlist"):
            attempt()
    value = {"x": torch.ones(2, requires_grad=True), "kind": torch.int8, "at": {1j}}
    assert rpc.rpc_sync(1, allowed, (value,))["x"].tolist() == [1, 1]
    assert rpc.remote(1, Account).rpc_sync().balance() == 7
    assert rpc.rpc_sync(1, math.gcd, (4, 6)) == 2
    assert rpc.rpc_sync(1, get_runs) == {}
    cluster.barrier()
    leave()


@starts_itself()
def test_training_under_an_allowlist(cluster):
    join(None, allowlist=[make_weight, "rpcbackends.optim", torch.optim.SGD])
    if cluster.rank == 0:
        weight = rpc.remote(1, make_weight)
        optimizer = cluster.optim.DistributedOptimizer(torch.optim.SGD, [weight], lr=1)
        with cluster.autograd.context() as context:
            cluster.autograd.backward(context, [weight.to_here().sum()])
            optimizer.step(context)
        assert weight.to_here().item() == -1
    leave()


def make_weight():
    return torch.zeros(1, requires_grad=True)
