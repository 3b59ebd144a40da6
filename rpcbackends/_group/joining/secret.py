"""Which secret a worker proves.

A member can run any code on the others, and even loopback is open to a host's other
users. So a worker that is given no secret uses a file in its user's home, which the
first process to need it makes. Only TLS, or an explicit opt-out, does without.
"""

import codecs
import os
import ssl
import stat
import tempfile
from pathlib import Path

from rpcbackends import _environment
from rpcbackends._options import RpcBackendOptions
from rpcbackends._warnings import warn_once
from rpcbackends.errors import AuthenticationError

_SHORTEST_SECRET = 16
_LOCAL_PATH = "~/.config/rpcbackends/secret"
_UNPROTECTED = (
    "With no secret and no TLS, anyone who reaches this worker can run code on it. Set "
    "RPCBACKENDS_SECRET on every worker, or accept that with if_unprotected='allow' "
    "(RPCBACKENDS_IF_UNPROTECTED=allow)"
)
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def choose_secret(options: RpcBackendOptions) -> bytes:
    """Return the group's secret, which is empty if there is none."""
    if (secret := configured_secret(options)) is not None:
        return secret
    needs_one = options.tls is None and options.if_unprotected == "refuse"
    if options.use_local_secret or (needs_one and options.use_local_secret is None):
        return local_secret()
    if needs_one:
        raise AuthenticationError(f"use_local_secret is off. {_UNPROTECTED}")
    if options.tls is None and options.if_unprotected == "warn":
        warn_once(_UNPROTECTED)
    return b""


def has_credentials(options: RpcBackendOptions) -> bool:
    """Say whether the user gave a secret or TLS, as a group of several hosts needs."""
    return (options.secret, options.secret_file, options.tls) != (None, None, None)


def explain_mismatch(options: RpcBackendOptions) -> str:
    """Return advice to add to a refused handshake, if no credentials were given."""
    if has_credentials(options):
        return ""
    return (
        ". Set the same RPCBACKENDS_SECRET or RPCBACKENDS_SECRET_FILE for every "
        f"worker: with neither, each uses its own user's {_LOCAL_PATH}"
    )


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


def local_secret_path() -> Path:
    if folder := _environment.text("XDG_CONFIG_HOME"):
        return Path(folder, "rpcbackends", "secret").expanduser()
    return Path(_LOCAL_PATH).expanduser()


def local_secret() -> bytes:
    """Return this user's own secret, which the first process to ask makes."""
    try:
        path = local_secret_path()
        if not path.exists():
            _create_once(path)
        found = path.stat()
        secret = path.read_bytes().strip()
    except (OSError, RuntimeError) as error:  # the latter for a user with no home
        raise AuthenticationError(
            f"cannot keep this user's secret ({error}): set RPCBACKENDS_SECRET, or "
            "point XDG_CONFIG_HOME at a folder that you can write"
        ) from None
    if stat.S_IMODE(found.st_mode) & 0o077 or found.st_uid != os.geteuid():
        raise AuthenticationError(f"other users can read {path}: delete it")
    if len(secret) < _SHORTEST_SECRET:
        raise AuthenticationError(f"{path} is too short to be a secret: delete it")
    return secret


def _create_once(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        # Not `secrets`: a tool that seeds `os.urandom` would make it guessable.
        print(ssl.RAND_bytes(32).hex(), file=draft, flush=True)
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)  # whole or not at all, and never over another
        except FileExistsError:
            return
