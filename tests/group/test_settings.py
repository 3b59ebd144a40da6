"""Settings as people type them, and as their tools pass them on."""

import math
import random
import socket
import sys

import pytest
import torch.distributed as dist

from rpcbackends import rpc
from rpcbackends._group.joining.secret import configured_secret
from rpcbackends.compat.options import TensorPipeRpcBackendOptions, to_native
from tests.group.support import BACKENDS, SECRET, join, shared_port, starts_itself


@pytest.mark.parametrize(
    "text, expected",
    [
        *((text, True) for text in ("1", "true", "True", "YES", "1\r", " 1", '"1"')),
        *((text, False) for text in ("0", "false", "no\r", "'off'")),
    ],
)
def test_a_flag_means_what_it_says(monkeypatch, text, expected):
    monkeypatch.setenv("RPCBACKENDS_USE_LOCAL_SECRET", text)
    assert rpc.RpcBackendOptions().use_local_secret is expected


@pytest.mark.parametrize(
    "name, text",
    [
        ("USE_LOCAL_SECRET", "maybe"),
        ("USE_LOCAL_SECRET", ""),
        ("SECRET", ""),
        ("SECRET", " \r"),
        ("SECRET_FILE", ""),
        ("TLS_AUTHORITY", ""),
        ("TLS_SERVER_NAME", ""),
        ("SILENCE_TIMEOUT", "3s"),
    ],
)
def test_a_protection_is_never_silently_off(monkeypatch, name, text):
    monkeypatch.setenv(f"RPCBACKENDS_{name}", text)
    with pytest.raises(ValueError, match=f"RPCBACKENDS_{name}"):
        rpc.RpcBackendOptions()


def test_a_server_name_alone_is_no_tls(monkeypatch):
    monkeypatch.setenv("RPCBACKENDS_TLS_SERVER_NAME", "my-job")
    with pytest.raises(ValueError, match="also needs RPCBACKENDS_TLS_AUTHORITY"):
        rpc.RpcBackendOptions()


@pytest.mark.parametrize(
    "name",
    [
        *("RPCBACKENDS_ALLOWLIST", "RPCBACKENDS_TLS_CERT", "RPCBACKENDS_SECERT"),
        *("RPCBACKEND_SECRET", "rpcbackends_secret", "RPCBACKENDS_SECRET "),
        "RPCBACKENDS_BINDHOST",
    ],
)
def test_a_protection_under_a_name_that_nothing_reads_is_refused(monkeypatch, name):
    for harmless in "SERVICE_HOST", "PORT", "KEY", "RUN_BACKEND":
        monkeypatch.setenv(f"RPCBACKENDS_{harmless}", "1")
    rpc.RpcBackendOptions().validate()
    monkeypatch.setenv(name, SECRET)
    with pytest.raises(ValueError, match=f"nothing reads the variable '{name}'"):
        rpc.init_rpc("worker0")


def test_a_protection_on_torchs_options_is_refused():
    options = TensorPipeRpcBackendOptions()
    options.note = "the program's own"
    assert to_native(options).if_unprotected == "refuse"
    options.secret = SECRET
    with pytest.raises(AttributeError, match="has no secret"):
        to_native(options)


@pytest.mark.parametrize(
    "setting",
    [
        {"secret": ""},
        {"use_local_secret": "false"},
        {"switch_interval": 5},
        {"switch_interval": True},
    ],
)
def test_an_option_that_would_mislead_is_refused(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        rpc.RpcBackendOptions(**setting).validate()


def test_an_env_file_from_windows_gives_the_same_options(monkeypatch):
    clean = {
        "BIND_HOST": "127.0.0.1",
        "INTERFACE": "lo",
        "PORTS": "7000-7009",
        "RECONNECT_GRACE": "inf",
        "IF_UNPROTECTED": "warn",
        "SECRET_FILE": "/run/secret",
    }
    found = []
    for form in "{}", "{}\r", " {} ", '"{}"\r':
        for name, text in clean.items():
            monkeypatch.setenv(f"RPCBACKENDS_{name}", form.format(text))
        found.append(rpc.RpcBackendOptions())
    assert found == found[:1] * 4


def test_sixteen_random_bytes_are_always_a_secret(tmp_path):
    chance, file = random.Random(0), tmp_path / "secret"
    for start in b"", b" ", b"\n\t", b"\xef\xbb\xbf":
        for _ in range(100):
            secret = start + chance.randbytes(16 - len(start))
            file.write_bytes(secret)
            given = configured_secret(rpc.RpcBackendOptions(secret=secret))
            assert len(given) >= 16
            assert configured_secret(rpc.RpcBackendOptions(secret_file=file)) == given
    file.write_text("short\r\n" + " " * 20)
    with pytest.raises(ValueError, match="at least 16"):
        configured_secret(rpc.RpcBackendOptions(secret_file=file))


@pytest.mark.parametrize("text", ["", " ", "\r"])
def test_an_empty_world_size_is_no_dynamic_group(monkeypatch, text):
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "RANK": "0"}
    for name, value in {**settings, "WORLD_SIZE": text}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="WORLD_SIZE must be an integer"):
        rpc.init_rpc("worker0")


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_every_timeout_can_be_infinite(cluster, backend):
    names = "rpc_timeout", "init_timeout", "silence_timeout", "reconnect_grace"
    join(backend, **dict.fromkeys(names, math.inf))
    for timeout in -1, math.inf, 1e300:
        assert (
            rpc.remote(1 - cluster.rank, abs, (-1,), None, timeout).to_here(timeout)
            == 1
        )
        assert rpc.rpc_async(1 - cluster.rank, abs, (-1,), None, timeout).wait() == 1
    rpc.shutdown(timeout=math.inf)


@starts_itself()
def test_the_rendezvous_honours_use_libuv(cluster, monkeypatch):
    asked, store = [], dist.TCPStore

    def note(*args, use_libuv, **kwargs):
        asked.append(use_libuv)
        return store(*args, use_libuv=use_libuv, **kwargs)

    monkeypatch.setattr(dist, "TCPStore", note)
    monkeypatch.setenv("USE_LIBUV", "0")
    join("hybrid", init_method=f"tcp://127.0.0.1:{shared_port()}", secret=SECRET)
    assert asked == [False]
    rpc.shutdown()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_a_default_socket_timeout_changes_nothing(cluster, backend, caplog):
    socket.setdefaulttimeout(0.001)
    join(backend)
    for _ in range(20):
        rpc.rpc_sync(1 - cluster.rank, sum, (range(200_000),))
    rpc.shutdown()
    assert not caplog.records


@starts_itself(world_size=1)
def test_turns_are_short_until_shutdown_unless_the_program_chooses(cluster):
    def intervals(meanwhile=None, **options):
        join("hybrid", **options)
        during = sys.getswitchinterval()
        if meanwhile:
            sys.setswitchinterval(meanwhile)
        rpc.shutdown()
        return pytest.approx((during, sys.getswitchinterval()))

    assert intervals() == (0.0005, 0.005)
    assert intervals(switch_interval=0) == (0.005, 0.005)
    assert intervals(meanwhile=0.002) == (0.0005, 0.002)
    assert intervals() == (0.002, 0.002)


def test_a_misspelt_option_raises_unless_it_is_set_on_a_subclass():
    class Ours(rpc.RpcBackendOptions):
        pass

    with pytest.raises(AttributeError, match="allow_list"):
        rpc.RpcBackendOptions().allow_list = [abs]
    Ours().queue_pairs = 4
