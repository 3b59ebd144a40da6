"""Which secret a worker proves, and whether it may listen without one."""

import codecs
import os
import secrets
import stat
import tempfile
import warnings
from pathlib import Path

from rpcbackends._group.joining.addresses import is_loopback
from rpcbackends._options import RpcBackendOptions
from rpcbackends.errors import AuthenticationError

_SHORTEST_SECRET = 16
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_warned = False


def choose_secret(options: RpcBackendOptions, bind_host: str) -> bytes:
    """Return the group's secret, which is empty if there is none."""
    if (secret := configured_secret(options)) is not None:
        return secret
    if is_loopback(bind_host):
        return local_secret() if options.use_local_secret else b""
    if options.tls is None:
        _object_to_exposure(options.if_unprotected, bind_host)
    return b""


def may_listen_anywhere(options: RpcBackendOptions) -> bool:
    protected = options.tls is not None or configured_secret(options) is not None
    return protected or options.if_unprotected != "refuse"


def configured_secret(options: RpcBackendOptions) -> bytes | None:
    secret, source = options.secret, "the secret"
    if secret is None and options.secret_file is not None:
        source = f"the secret in {options.secret_file}"
        try:
            secret = Path(options.secret_file).expanduser().read_bytes()
        except OSError as error:
            raise AuthenticationError(f"cannot read the secret file: {error}") from None
    if secret is None:
        return None
    given = os.fsencode(secret)
    if options.secret is None and given.startswith(_UTF16_MARKS):
        raise ValueError(f"{source} is saved as UTF-16: save it as UTF-8")
    # Editors and shells add these, and not the same ones on every host.
    trimmed = given.removeprefix(codecs.BOM_UTF8).strip()
    if len(trimmed) >= _SHORTEST_SECRET:
        return trimmed
    if len(given) >= _SHORTEST_SECRET and not trimmed.isascii():
        return given  # random bytes, of which the first or last looks like a space
    raise ValueError(
        f"{source} needs at least {_SHORTEST_SECRET} characters; "
        "`openssl rand -hex 32` makes a good one"
    )


def _object_to_exposure(policy: str, bind_host: str) -> None:
    global _warned
    problem = (
        f"listening on {bind_host} with no secret and no TLS lets anyone who reaches "
        "it run code here. Set RPCBACKENDS_SECRET on every worker, or accept that "
        "with if_unprotected='allow' (RPCBACKENDS_IF_UNPROTECTED=allow)"
    )
    if policy == "refuse":
        raise AuthenticationError(problem)
    if policy == "warn" and not _warned:
        _warned = True
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


def local_secret_path() -> Path:
    home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(home, "rpcbackends", "secret")


def local_secret() -> bytes:
    """Return this user's own secret, which the first process to ask makes."""
    path = local_secret_path()
    try:
        if not path.exists():
            _create_once(path)
        found = path.stat()
        if stat.S_IMODE(found.st_mode) & 0o077 or found.st_uid != os.geteuid():
            raise AuthenticationError(f"other users can read {path}: delete it")
        secret = path.read_bytes().strip()
    except OSError as error:
        raise AuthenticationError(
            f"cannot keep a secret in {path} ({error}): set RPCBACKENDS_SECRET, or "
            "point XDG_CONFIG_HOME at a folder that you can write"
        ) from None
    if len(secret) < _SHORTEST_SECRET:
        raise AuthenticationError(f"{path} is too short to be a secret: delete it")
    return secret


def _create_once(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)  # whole or not at all, and never over another
        except FileExistsError:
            return
