"""Resuming on another number of ranks. An entry of `stateful()` goes by its name."""

import functools
import hashlib
import json
from typing import Any, NamedTuple

from torch.nn.parallel import DistributedDataParallel

from rpcbackends.training import encoding, state, tensor_file
from rpcbackends.training.checkpoints import Checkpoint
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.trial import Trial

Holders = dict[Any, dict[int, str]]  # name -> a digest for each rank that saved it


class Survey(NamedTuple):
    """One rank's share of the reading, and what it needs."""

    digests: dict[int, dict[Any, str]]
    names: list[Any]


def survey(trial: Trial, checkpoint: Checkpoint, old_ranks: list[int]) -> Survey:
    digests = {
        rank: {name: _digest(v) for name, v in checkpoint.load(rank)["trial"].items()}
        for rank in old_ranks
    }
    return Survey(digests, [*trial.stateful()])


def find_holders(surveys: list[Survey]) -> Holders:
    holders: Holders = {}
    for share in surveys:
        for rank, digests in share.digests.items():
            for name, digest in digests.items():
                holders.setdefault(name, {})[rank] = digest
    wanted = {name for share in surveys for name in share.names}
    if lost := [name for name in holders if name not in wanted]:
        raise CheckpointError(f"No rank's stateful() names {lost}, which would be lost")
    if absent := [name for name in wanted if name not in holders]:
        raise CheckpointError(f"No rank saved {absent}")
    return holders


def restore(trial: Trial, checkpoint: Checkpoint, holders: Holders) -> None:
    load = functools.cache(checkpoint.load)
    saved = {}
    kinds: state.Kinds = {}
    for name, thing in trial.stateful().items():
        ranks = sorted(holders[name])
        first = load(ranks[0])
        kinds |= {p: k for p, k in first.get("kinds", {}).items() if p[:1] == (name,)}
        # DDP's buffers differ between its ranks, and it broadcasts those of the first.
        is_replicated = isinstance(thing, DistributedDataParallel)
        if is_replicated or len(set(holders[name].values())) == 1:
            saved[name] = first["trial"][name]
            continue
        chosen = trial.reshard(name, {r: load(r)["trial"][name] for r in ranks})
        if chosen is not None:
            saved[name] = chosen
    state.restore_entries(trial, saved, kinds)


def _digest(value: Any) -> str:
    encoder = encoding.Encoder()
    digest = hashlib.sha256(json.dumps(encoder.encode(value, "")).encode())
    digest.update(tensor_file.save(encoder.tensors))
    return digest.hexdigest()
