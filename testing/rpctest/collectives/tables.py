"""Shows what each rank called, and from which line."""

import os
from collections.abc import Mapping, Sequence

from rpctest.collectives.calls import SEND
from rpctest.collectives.ledger import Entry, Group, Mismatch

_MOST_ROWS = 8


def describe_mismatch(mismatch: Mismatch) -> str:
    group, number, aspect, entries = mismatch
    where = _name(group)
    if number is None:
        headline = f"a send and its receive in {where} disagree on the {aspect}"
        return f"{headline}\n\n{_table(group, entries)}"
    if aspect == "operation":
        aspect = "operation, or the order,"
    lines = [
        f"the ranks disagree on the {aspect} of collective {number} in {where}",
        "",
        _round(group, {entry.rank: entry for entry in entries}),
    ]
    if last := group.last_matched:
        lines += ["", f"The last that matched: {_call(group, last)} at {_line(last)}"]
    return "\n".join(lines)


def describe_unmatched(groups: Sequence[Group]) -> str:
    parts = []
    for group in groups:
        name = _name(group)
        if any(name == _name(other) and group.name != other.name for other in groups):
            name += f" (torch names it {group.name!r})"
        if group.rounds:
            number = min(group.rounds)
            later = len(group.rounds) - 1
            more = f", and so are the {later} after it" if later else ""
            parts.append(
                f"Collective {number} in {name} is unmatched{more}:\n"
                + _round(group, group.rounds[number])
            )
        if group.transfers:
            hidden = len(group.transfers) - _MOST_ROWS
            parts.append(
                f"Sends and receives in {name} that are unmatched:\n"
                + _table(group, group.transfers[:_MOST_ROWS])
                + f"\n  and {hidden} more" * (hidden > 0)
            )
    return "\n\n".join(parts)


def headline_of_unmatched(group: Group) -> str:
    entry = next(group.entries())
    operation = entry.call.signature.operation
    return f"rank {entry.rank}'s {operation} at {_line(entry)} was never matched"


def _name(group: Group) -> str:
    if group.name == "0":
        return "the default group"
    return f"the group of ranks {', '.join(map(str, group.ranks))}"


def _round(group: Group, entries: Mapping[int, Entry]) -> str:
    absent = [rank for rank in group.ranks if rank is not None and rank not in entries]
    return _table(group, list(entries.values()), absent)


def _table(group: Group, entries: Sequence[Entry], absent: Sequence[int] = ()) -> str:
    rows = [(rank, "(not called)", "") for rank in absent]
    for entry in entries:
        handling = entry.call.handling
        origin = _line(entry) + (f", while handling {handling}" if handling else "")
        rows.append((entry.rank, _call(group, entry), origin))
    width = max(len(call) for _, call, _ in rows)
    rows.sort(key=lambda row: row[0])
    return "\n".join(
        f"  rank {rank}  {call:{width}}  {origin}".rstrip()
        for rank, call, origin in rows
    )


def _call(group: Group, entry: Entry) -> str:
    signature = entry.call.signature
    shapes = [str(list(shape)) for shape in signature.shapes]
    if len(shapes) > 1 and len(set(shapes)) == 1:
        shapes = [f"{len(shapes)} x {shapes[0]}"]
    parts = [*signature.dtypes, *shapes, signature.reduction]
    if signature.strides:
        parts.append(f"strides={list(signature.strides)}")
    if signature.root is not None:
        parts.append(f"root={_rank_at(group, signature.root)}")
    if signature.peer is not None:
        word = "dst" if signature.operation == SEND else "src"
        parts.append(f"{word}={_rank_at(group, signature.peer)}")
    if signature.tag:
        parts.append(f"tag={signature.tag}")
    if signature.sends:
        parts.append(f"sends={list(signature.sends)}")
        parts.append(f"receives={list(signature.receives)}")
    return f"{signature.operation}({', '.join(filter(None, parts))})"


def _rank_at(group: Group, position: int) -> int | None:
    return group.ranks[position] if position in range(len(group.ranks)) else position


def _line(entry: Entry) -> str:
    return entry.call.location.removeprefix(os.getcwd() + os.sep)
