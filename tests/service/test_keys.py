import json
from pathlib import Path

import pytest

from rpcbackends.cli import main
from rpcbackends.service import Endpoint, Identity

FORMAT_1 = Path(__file__).parents[1] / "formats/7c07df6/throwaway.key"
FIELDS = json.loads(FORMAT_1.read_text())
KEY = FIELDS["public_key"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_opens(encoding, tmp_path):
    (tmp_path / "key").write_text(FORMAT_1.read_text(), encoding, newline="\r\n")
    assert Identity.load(tmp_path / "key").public_key == KEY


@pytest.mark.parametrize(
    "text, reason",
    [
        (FORMAT_1.read_text()[:-5], "JSON is broken"),
        ("[]", "format"),
        (json.dumps(FIELDS | {"version": 2}), "newer release"),
        (json.dumps(FIELDS | {"private_key": FIELDS["private_key"][1:]}), "64 hex"),
        (json.dumps(FIELDS | {"public_key": "0" * 64}), "do not belong"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_named_but_not_quoted(text, reason, tmp_path):
    (tmp_path / "bad.key").write_text(text)
    with pytest.raises(ValueError, match=f"bad.key.*{reason}") as caught:
        Identity.load(tmp_path / "bad.key")
    assert FIELDS["private_key"][8:24] not in str(caught.value)


def test_a_readable_file_is_warned_of_and_its_secret_never_shown(tmp_path, caplog):
    Identity.load(FORMAT_1).save(tmp_path / "key")
    (tmp_path / "key").chmod(0o644)
    caplog.clear()
    identity = Identity.load(tmp_path / "key")
    assert "chmod 600" in caplog.text
    assert FIELDS["private_key"] not in caplog.text + repr(identity)


def test_keygen_writes_a_private_file_once(tmp_path, capsys):
    path = tmp_path / "key"
    assert main(["keygen", str(path)]) == 0
    printed, content = capsys.readouterr().out, path.read_bytes()
    assert printed == Identity.load(path).public_key + "\n"
    assert path.stat().st_mode & 0o777 == 0o600
    assert main(["keygen", str(path)]) == 1
    assert "exists" in capsys.readouterr().err and path.read_bytes() == content
    assert main(["keygen", "--show", str(path)]) == 0
    assert capsys.readouterr().out == printed


def test_endpoints_read_back_and_are_only_hosts_and_ports():
    for address in "127.0.0.1:1", "[::1]:65535", "expert-3.example:80":
        assert Endpoint.parse(f" {KEY.upper()}@{address}\n") == Endpoint(address, KEY)
    for address in "unix:/tmp/socket", "host", "host:0", "host:70000", "a/b:1":
        with pytest.raises(ValueError, match="HOST:PORT"):
            Endpoint(address, KEY)
    with pytest.raises(ValueError, match="64 hex digits"):
        Endpoint.parse("abc@host:1")
