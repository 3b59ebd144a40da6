"""Serve a model through the tensor service.

Prints the endpoint, and serves until SIGINT or SIGTERM; then it drains and exits.
"""

import argparse
import importlib
import inspect
import logging
import os
import signal
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpcbackends.service import TensorServer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="MODULE:ATTRIBUTE",
        help="a module, a handler, a forward function, a dict of those by name, "
        "or a function without parameters that returns one of them",
    )
    add("--name", help="the name of a single handler (default: the attribute's)")
    add(
        "--key",
        metavar="FILE",
        default=os.environ.get("RPCBACKENDS_KEY"),
        help="a file from keygen (default: $RPCBACKENDS_KEY, or a key for this run)",
    )
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=0, help="default: any that is free")
    add("--allow", action="append", metavar="KEY", help="serve only these callers")
    add("--deny", action="append", metavar="KEY", default=[], help="refuse these")
    add("--rate", type=float, help="calls a second for each caller")
    add("--burst", type=int, help="calls that a caller may save up")
    add("--max-queue", type=int, help="requests that may wait")
    add("--max-request-bytes", type=int, help="the largest request")
    add("--workers", type=int, default=4, help="handler threads (default: %(default)s)")
    add("--tls-certificate", metavar="PEM", help="serve TLS with this certificate")
    add("--tls-key", metavar="PEM", help="the certificate's private key")
    add("--tls-trusted", metavar="PEM", help="demand client certificates from this CA")
    add("--verbose", action="store_true", help="log every call")


class _UsageError(Exception):
    pass


def run(arguments: argparse.Namespace) -> int:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if arguments.verbose:
        logging.getLogger("rpcbackends").setLevel(logging.DEBUG)
    try:
        server = _start(_load_handlers(arguments.target, arguments.name), arguments)
    except _UsageError as error:
        print(f"rpcbackends serve: {error}", file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with server:
        try:
            print(server.endpoint, flush=True)
            server.wait()
        except KeyboardInterrupt:
            print("Draining; interrupt again to stop at once.", file=sys.stderr)
    return 0


def _load_handlers(target: str, name: str | None) -> Mapping[str, Any]:
    module_name, _, attribute = target.partition(":")
    if not module_name or not attribute:
        raise _UsageError(f"{target!r} is not MODULE:ATTRIBUTE")
    sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        # An import that fails inside the user's module keeps its traceback.
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise _UsageError(f"no module is named {module_name!r}") from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise _UsageError(f"{module_name} has no attribute {attribute!r}")
        found = getattr(found, part)
    if inspect.isclass(found):
        raise _UsageError(f"{target} is a class: name an instance of it")
    if inspect.isfunction(found) and not inspect.signature(found).parameters:
        found = found()
    if not isinstance(found, Mapping):
        return {name or attribute: found}
    if name is not None:
        raise _UsageError(f"--name does not apply: {target} names its own handlers")
    return found


def _start(
    handlers: Mapping[str, Any], arguments: argparse.Namespace
) -> "TensorServer":
    from rpcbackends.service import Identity, Limits, TensorServer, Tls

    limits = {
        name: value
        for name in ("rate", "burst", "max_queue", "max_request_bytes")
        if (value := getattr(arguments, name)) is not None
    }
    tls = {
        "certificate": arguments.tls_certificate,
        "private_key": arguments.tls_key,
        "trusted": arguments.tls_trusted,
    }
    try:
        return TensorServer(
            handlers,
            identity=Identity.load(arguments.key) if arguments.key else None,
            host=arguments.host,
            port=arguments.port,
            tls=Tls(**tls) if any(tls.values()) else None,
            limits=Limits(**limits),
            workers=arguments.workers,
            allow=arguments.allow,
            deny=arguments.deny,
        ).start()
    except (OSError, TypeError, ValueError) as error:
        raise _UsageError(str(error)) from error
