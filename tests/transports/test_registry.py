import pytest

from rpcbackends.transports import load_transport, register_transport, registry
from rpcbackends.transports.tcp.transport import TcpTransport
from tests.kit.backends import register_backend


class Own(TcpTransport):
    pass


def test_a_registered_backend_needs_a_name_of_its_own(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_transport("own", Own)
    with pytest.raises(ValueError, match="already is a backend called 'tcp'"):
        register_transport("tcp", Own)
    assert (load_transport("own"), load_transport("tcp")) == (Own, TcpTransport)


def test_an_installed_backend_with_a_built_in_name_is_refused(tmp_path, monkeypatch):
    register_backend(tmp_path, "tcp", f"{__name__}:Own")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=":Own has the name of the built-in 'tcp'"):
        load_transport("tcp")
