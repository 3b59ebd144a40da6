"""Resuming on another number of ranks. Each entry goes by its name.

First the ranks share out the old shards, and digest each entry. From the digests, the
chief learns which entries were replicated. Then each rank puts together its own shard.
"""

import collections
import functools
import hashlib
import json
from typing import Any, NamedTuple

from torch.nn.parallel import DistributedDataParallel

from rpcbackends.training import encoding, inventory, modules, tensor_file
from rpcbackends.training.checkpoints import Checkpoint
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.shards import Shard, TrialState


class Report(NamedTuple):
    """One rank's share of the reading, and what its trial has."""

    digests: dict[int, dict[Any, str]]  # by old rank and name
    held: dict[str, Any]  # of those ranks' shards
    named: list[Any]
    unnamed: list[str]
    excluded: list[Any]


class Sources(NamedTuple):
    """Where each entry can be had."""

    digests: dict[Any, dict[int, str]]  # by name and old rank
    held: dict[str, Any]
    copies: collections.Counter[Any]  # how many of the new ranks have it


def report(state: TrialState, checkpoint: Checkpoint, old_ranks: list[int]) -> Report:
    digests = {}
    held: dict[str, Any] = {}
    for rank in old_ranks:
        shard = checkpoint.load(rank)
        digests[rank] = {name: _digest(v) for name, v in shard["trial"].items()}
        held |= shard.get("held", {})
    named, excluded = state.entries()
    return Report(digests, held, [*named], [*state.survey().objects], [*excluded])


def find_sources(reports: list[Report]) -> Sources:
    sources = Sources({}, {}, collections.Counter())
    for share in reports:
        sources.held.update(share.held)
        sources.copies.update(share.named + share.unnamed)
        for rank, digests in share.digests.items():
            for name, digest in digests.items():
                sources.digests.setdefault(name, {})[rank] = digest
    kept = {name for share in reports for name in share.excluded} | {*sources.copies}
    kept |= {name for name, entry in sources.held.items() if entry["role"] != "object"}
    if lost := [name for name in sources.digests if name not in kept]:
        raise CheckpointError(f"No rank's trial has {lost}, which would be lost")
    named = {name for share in reports for name in share.named}
    if absent := [name for name in named if name not in sources.digests]:
        raise CheckpointError(f"No rank saved {absent}")
    return sources


def new_shard(
    state: TrialState, checkpoint: Checkpoint, sources: Sources, rank: int
) -> Shard:
    load = functools.cache(checkpoint.load)
    named, excluded = state.entries()
    things = named | {name: held.thing for name, held in state.survey().objects.items()}
    shard: Shard = {"trial": {}, "kinds": {}, "details": {}, "held": {}}
    for name, digests in sources.digests.items():
        entry = sources.held.get(name)
        if name in excluded or not (
            name in things or _fits(state, entry, rank in digests)
        ):
            continue
        olds = {old: load(old) for old in sorted(digests)}
        parts = [
            {key: _below(old.get(key, {}), name) for key in ("kinds", "details")}
            for old in olds.values()
        ]
        states = {number: old["trial"][name] for number, old in olds.items()}
        # DDP's buffers differ between its ranks, and it broadcasts those of the first.
        is_ddp = isinstance(things.get(name), DistributedDataParallel)
        is_replicated = is_ddp or len(set(digests.values())) == 1
        # One rank's generator does not show whether each rank's should be the same.
        draws = {"generator", "loader"} & {*parts[0]["kinds"].values()}
        if is_replicated and not (draws and len(olds) == 1 < sources.copies[name]):
            chosen = modules.joined([*states.values()])
        elif (chosen := state.trial.reshard(name, states)) is None:
            continue
        shard["trial"][name] = chosen
        shard["kinds"] |= parts[0]["kinds"]
        shard["details"] |= modules.joined([part["details"] for part in parts])
        if entry is not None:
            shard["held"][name] = entry
    if rank in checkpoint.ranks:
        own = "random", "unsaved", "rebuilt"
        shard |= {key: part for key, part in load(rank).items() if key in own}
    return shard


def _fits(state: TrialState, entry: Any, was_own: bool) -> bool:
    """Whether a value or iterator that the old trials held belongs in this one."""
    if entry is None or entry["role"] == "object":
        return False
    try:
        inventory.find(state.trial, entry["route"])
    except LookupError:
        return was_own
    return True


def _below(by_path: dict[Any, Any], name: Any) -> dict[Any, Any]:
    return {path: value for path, value in by_path.items() if path[:1] == (name,)}


def _digest(value: Any) -> str:
    tree, tensors = encoding.encode(modules.without_contents(value), "")
    digest = hashlib.sha256(json.dumps(tree).encode())
    for piece in tensor_file.serialize(tensors)[0]:
        digest.update(piece)
    return digest.hexdigest()
