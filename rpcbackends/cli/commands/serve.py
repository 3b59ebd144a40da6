"""Serve a model through the tensor service.

It prints the endpoint, and serves until SIGINT, SIGTERM or SIGHUP. Then it finishes
the calls that it has admitted, saves and exits.

A function whose parameters all have defaults is tried as a factory. If it returns an
output instead, or fails for want of an input, it is served as a forward function, with
a warning. An empty key or TLS option is refused. So are a group's RPCBACKENDS_TLS_*
variables without the TLS options, since they would not encrypt the server.
"""

import argparse
import contextlib
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpcbackends.service import TensorServer

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="MODULE:ATTRIBUTE",
        help="a module, a handler, a forward function, a dict of those by name, "
        "or a function that needs no arguments and returns one of them",
    )
    add("--forward", action="store_true", help="never call the target as a factory")
    add("--name", help="the name of a single handler (default: the attribute's)")
    add(
        "--key",
        metavar="FILE",
        default=os.environ.get("RPCBACKENDS_KEY"),
        help="a file from keygen (default: $RPCBACKENDS_KEY, or a key for this run)",
    )
    state = parser.add_mutually_exclusive_group().add_argument
    state(
        "--state",
        metavar="FILE",
        help="save what is trained here, and resume from it "
        "(default: MODULE.NAME.state.pt)",
    )
    state("--no-state", action="store_true", help="lose what is trained on stopping")
    add(
        "--save-every",
        type=float,
        metavar="SECONDS",
        help="how often to save, besides on stopping (default: 60)",
    )
    add(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default: %(default)s)",
    )
    add("--port", type=int, default=0, help="the port (default: any that is free)")
    add(
        "--allow",
        action="append",
        metavar="KEY",
        help="serve only the callers with these public keys; repeatable",
    )
    add(
        "--allow-file",
        metavar="FILE",
        help="serve only the callers in it: on each line a key, and optionally its "
        "priority; changes apply at once",
    )
    add(
        "--allow-anyone",
        action="store_true",
        help="let any caller train the model, which beyond loopback is refused "
        "without this or a list of callers",
    )
    add(
        "--deny",
        action="append",
        metavar="KEY",
        default=[],
        help="refuse the caller with this public key; repeatable",
    )
    add(
        "--priority",
        metavar="MODULE:FUNCTION",
        help="a function from a request to a number; the highest is served first",
    )
    add(
        "--input-priority",
        metavar="MODULE:FUNCTION",
        help="a function of (request, args, kwargs), which is added to the priority",
    )
    add(
        "--priority-ageing",
        type=float,
        default=0.0,
        help="the priority that a request gains in a second of waiting (default: 0)",
    )
    add("--rate", type=float, help="calls a second for each caller (default: no limit)")
    add("--burst", type=int, help="with --rate, the calls that a caller may save up")
    add("--max-queue", type=int, help="requests that may wait (default: 256)")
    add(
        "--max-request-bytes",
        type=int,
        help="the size of the largest request to accept",
    )
    add("--workers", type=int, default=4, help="handler threads (default: %(default)s)")
    add("--tls-certificate", metavar="PEM", help="serve TLS with this certificate")
    add("--tls-key", metavar="PEM", help="the certificate's private key")
    add("--tls-trusted", metavar="PEM", help="demand client certificates from this CA")
    add(
        "--stats-every",
        type=float,
        metavar="SECONDS",
        help="print statistics as a line of JSON, this often and on stopping",
    )
    add("--metrics-port", type=int, metavar="PORT", help="serve Prometheus metrics")
    add(
        "--metrics-host",
        default="127.0.0.1",
        help="the address for those metrics, which anyone there can read "
        "(default: %(default)s)",
    )
    add("--verbose", action="store_true", help="log every call")


def run(arguments: argparse.Namespace) -> int:
    from rpcbackends.service.serving.loading import TargetError, load_handlers

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if arguments.verbose:
        logging.getLogger("rpcbackends").setLevel(logging.DEBUG)
    else:
        logging.getLogger("rpcbackends.service").setLevel(logging.INFO)
    try:
        handlers = load_handlers(arguments.target, arguments.name, arguments.forward)
        return _serve(handlers, arguments)
    except TargetError as error:
        if error.__cause__ is not None:
            traceback.print_exception(error.__cause__)
        return _fail(error)


def _fail(reason: object) -> int:
    print(f"rpcbackends serve: {reason}", file=sys.stderr)
    return 1


def _serve(handlers: Mapping[str, Any], arguments: argparse.Namespace) -> int:
    from rpcbackends._arguments import check_positive
    from rpcbackends.service.serving.server import as_handler

    try:
        check_positive(stats_every=arguments.stats_every)
        handlers = {name: as_handler(handler) for name, handler in handlers.items()}
        server = _make_server(handlers, arguments)
        with _saved(handlers, arguments), _exported(server, arguments), server.start():
            _wait_for_signal(server, arguments.stats_every)
    except (ImportError, OSError, TypeError, ValueError) as error:
        return _fail(error)
    if arguments.stats_every:
        _print_stats(server)
    return 0


def _wait_for_signal(server: "TensorServer", stats_every: float | None) -> None:
    for number in _STOP_SIGNALS:
        # Under nohup, a hang-up stays ignored.
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        print(server.endpoint, flush=True)
        while not server.wait(stats_every):
            _print_stats(server)
    except KeyboardInterrupt:
        print("Draining; interrupt again to stop at once.", file=sys.stderr)


def _print_stats(server: "TensorServer") -> None:
    stats = server.stats()
    line = {"queue_depth": server.queue_depth, "callers": len(stats.peers)}
    print(json.dumps(stats.total.as_dict() | line), flush=True)


@contextlib.contextmanager
def _saved(
    handlers: Mapping[str, Any], arguments: argparse.Namespace
) -> Iterator[None]:
    from rpcbackends.service import ModuleHandler, StateFile

    path, advice = arguments.state, ""
    if path is None and not arguments.no_state:
        module, _, attribute = arguments.target.partition(":")
        default = f"{module}.{arguments.name or attribute}.state.pt".replace("/", ".")
        modules = [h for h in handlers.values() if isinstance(h, ModuleHandler)]
        if modules and (
            os.path.exists(default) or any(h._may_learn() for h in modules)
        ):
            path, advice = default, "; choose a file with --state, or pass --no-state"
    if path is None:
        if arguments.save_every is not None:
            raise ValueError("--save-every does not apply, as nothing is saved")
        yield
        return
    every = {} if arguments.save_every is None else {"every": arguments.save_every}
    with contextlib.ExitStack() as signals, contextlib.ExitStack() as saving:
        try:
            state = saving.enter_context(StateFile(path, handlers, **every))
        except (OSError, ValueError) as error:
            raise ValueError(f"{error}{advice}") from error
        print(f"What is trained is kept in {state.path}.", file=sys.stderr)
        try:
            yield
        finally:  # An impatient signal must not cost what was trained.
            for number in _STOP_SIGNALS:
                before = signal.signal(number, signal.SIG_IGN)
                signals.callback(signal.signal, number, before)


@contextlib.contextmanager
def _exported(server: "TensorServer", arguments: argparse.Namespace) -> Iterator[None]:
    host, port = arguments.metrics_host, arguments.metrics_port
    if port is None:
        yield
        return
    if not 0 <= port < 65536:
        raise ValueError(f"--metrics-port must be from 0 to 65535, not {port}")
    collector = server.prometheus_collector()
    import prometheus_client

    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
    try:
        http, _ = prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise OSError(f"cannot serve metrics on {host}:{port}: {error}") from error
    print(f"Metrics are on port {http.server_port}, at /metrics.", file=sys.stderr)
    with http:
        try:
            yield
        finally:
            http.shutdown()


def _callback(target: str | None) -> Any:
    from rpcbackends.service.serving.loading import find

    if target is None:
        return None
    if not callable(found := find(target)):
        raise TypeError(f"{target} is not a function")
    return found


def _make_server(
    handlers: Mapping[str, Any], arguments: argparse.Namespace
) -> "TensorServer":
    from rpcbackends.service import AllowList, Identity, Limits, TensorServer, Tls

    allow, priority = arguments.allow, _callback(arguments.priority)
    if arguments.allow_file is not None:
        allow = AllowList(arguments.allow_file, also=allow or ())
        priority = priority or allow.priority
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
    has_tls = any(value is not None for value in tls.values())
    if not has_tls and any(name.startswith("RPCBACKENDS_TLS_") for name in os.environ):
        raise ValueError(
            "the RPCBACKENDS_TLS_ variables are for groups, and would not encrypt this "
            "server: pass --tls-certificate and --tls-key, or unset them"
        )
    if arguments.key == "":
        raise ValueError("--key or RPCBACKENDS_KEY is empty")
    return TensorServer(
        handlers,
        identity=Identity.load(arguments.key) if arguments.key else None,
        host=arguments.host,
        port=arguments.port,
        tls=Tls(**tls) if has_tls else None,
        limits=Limits(**limits),
        workers=arguments.workers,
        priority=priority,
        input_priority=_callback(arguments.input_priority),
        priority_ageing=arguments.priority_ageing,
        allow=allow,
        allow_anyone=arguments.allow_anyone,
        deny=arguments.deny,
    )
