import pytest

from rpcbackends._group.joining.secret import (
    configured_secret,
    local_secret,
    local_secret_path,
)
from rpcbackends.errors import AuthenticationError
from rpcbackends.rpc import RpcBackendOptions

SECRET = "sixteen letters, or more: é"


@pytest.mark.parametrize(
    "saved",
    [
        SECRET.encode(),
        f"{SECRET}\r\n".encode(),
        f"\n {SECRET}\t\n\n".encode("utf-8-sig"),
    ],
)
def test_a_secret_is_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "secret").write_bytes(saved)
    from_file = configured_secret(RpcBackendOptions(secret_file=tmp_path / "secret"))
    assert from_file == configured_secret(RpcBackendOptions(secret=f"{SECRET}\n"))
    assert from_file == SECRET.encode()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_file_in_utf_16_is_refused_by_that_name(encoding, tmp_path):
    (tmp_path / "secret").write_text(f"\ufeff{SECRET}\r\n", encoding)
    with pytest.raises(ValueError, match="saved as UTF-16: save it as UTF-8"):
        configured_secret(RpcBackendOptions(secret_file=tmp_path / "secret"))


def test_an_empty_or_missing_file_never_means_no_secret(tmp_path):
    options = RpcBackendOptions(secret_file=tmp_path / "secret")
    with pytest.raises(AuthenticationError, match="cannot read the secret file"):
        configured_secret(options)
    (tmp_path / "secret").write_text("\n" * 20)
    with pytest.raises(ValueError, match="secret needs at least 16 characters"):
        configured_secret(options)


def test_the_local_secret_is_made_once_and_must_stay_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert local_secret() == local_secret() == local_secret_path().read_bytes().strip()
    local_secret_path().chmod(0o640)
    with pytest.raises(AuthenticationError, match="other users can read"):
        local_secret()


def test_a_home_that_cannot_hold_a_secret_says_what_to_set(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "file"))
    with pytest.raises(AuthenticationError, match="set RPCBACKENDS_SECRET"):
        local_secret()
