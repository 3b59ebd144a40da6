"""Captures a call's arguments once for many callees."""

import copy
from collections.abc import Callable
from typing import Any

from rpcbackends._group.peer import Myself, Peer
from rpcbackends._runtime.devices import DeviceMaps
from rpcbackends._scheduling.signals import interruptible, shielded
from rpcbackends._wire.buffers import pool
from rpcbackends._wire.copying import PendingCopies
from rpcbackends._wire.values import Encoded


def encode_for_each(
    peers: list[Peer], value: Any, device_maps: DeviceMaps
) -> dict[Peer, Encoded]:
    """Callees share an encoding, unless their device maps differ."""
    groups: dict[frozenset[Any], list[Peer]] = {}
    for peer in peers:
        device_map = device_maps.forward.get(peer.member.name) or {}
        groups.setdefault(frozenset(device_map.items()), []).append(peer)
    found = {}
    for pairs, group in groups.items():
        allocate, copies = _allocator(group), PendingCopies()
        encoded = interruptible(Encoded, value, allocate, dict(pairs) or None, copies)
        copies.finish()
        found.update(dict.fromkeys(group, encoded))
    return found


def private_copy_for(peer: Peer, encoded: Encoded) -> Encoded:
    """A call to self hands its very buffers to the function, which may write there."""
    if not isinstance(peer, Myself):
        return encoded
    own = copy.copy(encoded)
    own.buffers = [pool.allocate(len(buffer)) for buffer in encoded.buffers]
    for target, source in zip(own.buffers, encoded.buffers, strict=True):
        target[:] = source
    return own


def _allocator(peers: list[Peer]) -> Callable[[int], memoryview]:
    offered = (peer.common_allocator() for peer in peers)
    common = next(filter(None, offered), None)

    @shielded
    def allocate(size: int) -> memoryview:
        buffer = common(size) if common else None
        return pool.allocate(size) if buffer is None else buffer

    return allocate
