import pytest

from rpcbackends.transports import load_transport, register_transport, registry
from rpcbackends.transports.tcp.transport import TcpTransport
from tests.kit.backends import register_backend


class Own(TcpTransport):
    pass


def test_a_programs_own_backend_keeps_the_name_tcp(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    assert load_transport("tcp") is TcpTransport
    register_transport("tcp", Own)
    assert load_transport("tcp") is Own
    with pytest.raises(ValueError, match="already is a backend called 'grpc'"):
        register_transport("grpc", Own)


def test_an_installed_backend_keeps_the_name_tcp(tmp_path, monkeypatch):
    register_backend(tmp_path, "tcp", f"{__name__}:Own")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_transport("tcp") is Own
