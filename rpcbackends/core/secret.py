"""Which secret a worker proves, and whether it may listen without one."""

import os
import secrets
import stat
import tempfile
import warnings
from pathlib import Path

from rpcbackends.core.addresses import is_loopback
from rpcbackends.core.options import RpcBackendOptions
from rpcbackends.errors import AuthenticationError

_SHORTEST_SECRET = 16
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


def configured_secret(options: RpcBackendOptions) -> bytes | None:
    secret = options.secret
    if secret is None and options.secret_file is not None:
        try:
            secret = Path(options.secret_file).read_bytes()
        except OSError as error:
            raise AuthenticationError(f"cannot read the secret file: {error}") from None
        # Editors add these, and not the same ones on every host.
        secret = secret.removeprefix(b"\xef\xbb\xbf").strip()
    if secret is None:
        return None
    if len(secret) < _SHORTEST_SECRET:
        raise ValueError(
            f"the secret needs at least {_SHORTEST_SECRET} characters; "
            "`openssl rand -hex 32` makes a good one"
        )
    return secret.encode() if isinstance(secret, str) else bytes(secret)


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
        if stat.S_IMODE(path.stat().st_mode) & 0o077:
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
        try:
            os.link(draft.name, path)  # whole or not at all, and never over another
        except FileExistsError:
            return
