"""Show a live group's workers, its actors, and its oldest calls in flight.

Without an address it finds the `hybrid` workers of this user on this host. It must
authenticate like a peer, so it reads the same RPCBACKENDS_* variables. The exit status
is 1 if a worker did not answer, and 2 if none was found.
"""

import argparse
import collections
import json
import sys
from typing import Any

from rpcbackends._bench.tables import format_table

_GAUGES = {
    "calls_in_flight": "waiting",
    "queued_calls": "queued",
    "owned_rrefs": "owned",
    "held_rrefs": "held",
    "autograd_contexts": "contexts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "address", nargs="?", help="any worker's address, as rpc.get_address() gives it"
    )
    add("--calls", type=int, default=10, help="how many calls to show (default: 10)")
    add(
        "--timeout",
        type=float,
        default=5,
        help="seconds to wait for each worker (default: 5)",
    )
    add("--stacks", action="store_true", help="also show every thread's stack")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        workers = _survey(arguments.address, arguments.timeout, arguments.stacks)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"rpcbackends status: {error}", file=sys.stderr)
        return 2
    if arguments.json:
        print(json.dumps({"version": 1, "workers": workers}, indent=2))
    else:
        print(_report(workers, arguments.calls))
    return int(any("error" in worker for worker in workers))


def _survey(
    address: str | None, timeout: float, stacks: bool = False
) -> list[dict[str, Any]]:
    from rpcbackends._arguments import check_seconds
    from rpcbackends._group.joining.status_client import StatusClient, local_addresses
    from rpcbackends._options import RpcBackendOptions
    from rpcbackends.errors import AuthenticationError

    check_seconds("--timeout", timeout, allow_zero=False)
    backend, separator, place = (address or "hybrid://").partition("://")
    if not separator:
        raise ValueError(f"{address!r} must have the form BACKEND://HOST:PORT")
    pending = [
        {"address": start} for start in ([place] if place else local_addresses())
    ]
    found: dict[Any, dict[str, Any]] = {}
    problems = []
    client = StatusClient(
        backend, place, RpcBackendOptions(), timeout, "stacks" if stacks else "status"
    )
    try:
        while pending:
            known = pending.pop(0)
            if known.get("id") in found:
                continue
            try:
                worker = client.ask(known["address"])
            except (OSError, AuthenticationError) as error:
                problems.append(str(error))
                if "id" in known:
                    found[known["id"]] = {**known, "error": str(error)}
                continue
            pending += worker.pop("peers")
            found[worker["id"]] = worker
    finally:
        client.close()
    if not found:
        raise RuntimeError(
            problems[0] if problems else "no hybrid worker runs here: give an address"
        )
    return sorted(found.values(), key=lambda worker: worker["rank"])


def _report(workers: list[dict[str, Any]], most_calls: int) -> str:
    answered = [worker for worker in workers if "error" not in worker]
    rows = [
        {
            "worker": worker["name"],
            **{key: worker[key] for key in ("rank", "host", "pid")},
            **{title: worker["gauges"].get(key) for key, title in _GAUGES.items()},
        }
        for worker in answered
    ]
    calls = _oldest_calls(answered)
    parts = [format_table(rows)]
    if actors := [
        {"worker": worker["name"], "actor": actor["name"]}
        | {key: actor[key] for key in ("concurrency", "running", "queued", "ended")}
        for worker in answered
        for actor in worker.get("actors", ())
    ]:
        parts.append(format_table(actors))
    parts += [
        f"{w['name']} did not answer: {w['error']}" for w in workers if "error" in w
    ]
    parts.append(format_table(calls[:most_calls]) if calls else "No call is in flight.")
    parts += [
        f"{worker['name']}, thread {entry['thread']}:\n{entry['stack'].rstrip()}"
        for worker in answered
        for entry in worker.get("stacks", ())
    ]
    return "\n\n".join(parts)


def _oldest_calls(workers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """List each call once. One whose caller gave up is known only to its callee."""
    ages: dict[Any, Any] = collections.defaultdict(lambda: ([], []))
    for worker in workers:
        for call in worker["calls"]:
            incoming = call["direction"] == "incoming"
            ends = (worker["name"], call["peer"])[:: -1 if incoming else 1]
            ages[*ends, call["function"]][incoming].append(call["seconds"])
    calls = [
        {"caller": caller, "callee": callee, "function": function, "seconds": seconds}
        for (caller, callee, function), sides in ages.items()
        for seconds in max(sides, key=len)
    ]
    return sorted(calls, key=lambda call: -call["seconds"])
