"""Shows what each rank called, and from which line."""

from collections.abc import Iterable, Mapping, Sequence

from rpctest.collectives.calls import NEW_GROUP, SEND
from rpctest.collectives.ledger import Entry, Group, Mismatch
from rpctest.usercode import closest, format_stacks

_MOST_ROWS = 8


def describe_mismatch(mismatch: Mismatch) -> str:
    group, number, aspect, entries = mismatch
    where = _name(group)
    if number is None:
        headline = f"a send and its receive in {where} disagree on the {aspect}"
        return f"{headline}\n\n{_table(group, entries)}\n\n{_stacks(entries)}"
    if aspect == "operation":
        aspect = "operation, or the order,"
    lines = [
        f"the ranks disagree on the {aspect} of {_round_name(group, number, entries)}",
        "",
        _round(group, {entry.rank: entry for entry in entries}),
    ]
    if last := group.last_matched:
        lines += ["", f"The last that matched: {_call(group, last)} at {_line(last)}"]
    if aspect == "members":
        lines += ["", "Every rank must make every group, member or not, in one order."]
    return "\n".join([*lines, "", _stacks(entries)])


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
            is_new_group = _makes_a_group(group.rounds[number].values())
            what = (
                f"New group {number}"
                if is_new_group
                else f"Collective {number} in {name}"
            )
            parts.append(
                f"{what} is unmatched{more}:\n" + _round(group, group.rounds[number])
            )
        if group.transfers:
            hidden = len(group.transfers) - _MOST_ROWS
            parts.append(
                f"Sends and receives in {name} that are unmatched:\n"
                + _table(group, group.transfers[:_MOST_ROWS])
                + f"\n  and {hidden} more" * (hidden > 0)
            )
    return "\n\n".join(parts)


def describe_left_unmatched(groups: Sequence[Group]) -> str:
    entry = next(groups[0].entries())
    operation = entry.call.signature.operation
    headline = f"rank {entry.rank}'s {operation} at {_line(entry)} was never matched"
    return f"{headline}\n\n{describe_unmatched(groups)}\n\n{_stacks([entry])}"


def _makes_a_group(entries: Iterable[Entry]) -> bool:
    return any(entry.call.signature.operation == NEW_GROUP for entry in entries)


def _round_name(group: Group, number: int, entries: Iterable[Entry]) -> str:
    if _makes_a_group(entries):
        return f"new group {number}"
    return f"collective {number} in {_name(group)}"


def _stacks(entries: Iterable[Entry]) -> str:
    return format_stacks({entry.rank: entry.call.stack for entry in entries})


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
        call, origin = entry.call, _line(entry)
        if sender := call.layer or call.bucket:
            origin += f", for {sender}"
        if call.handling:
            origin += f", while handling {call.handling}"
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
    if signature.ranks:
        parts.append(str(list(signature.ranks)))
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
    return closest(entry.call.stack)
