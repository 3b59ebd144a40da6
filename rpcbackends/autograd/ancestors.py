"""Sets of sends: for each worker, a bitmap of the sends that it numbered.

A set is never changed once made, so the nodes of a graph share them freely.
"""

Ancestors = dict[int, int]
PackedAncestors = dict[int, bytes]

NO_ANCESTORS: Ancestors = {}


def union(first: Ancestors, second: Ancestors) -> Ancestors:
    if first is second or not second:
        return first
    if not first:
        return second
    merged = dict(first)
    for worker, bitmap in second.items():
        merged[worker] = merged.get(worker, 0) | bitmap
    return merged


def pack(ancestors: Ancestors) -> PackedAncestors:
    return {
        worker: bitmap.to_bytes((bitmap.bit_length() + 7) // 8, "little")
        for worker, bitmap in ancestors.items()
    }


def unpack(packed: PackedAncestors) -> Ancestors:
    return {worker: int.from_bytes(data, "little") for worker, data in packed.items()}


def sends_of(ancestors: Ancestors, worker: int) -> list[int]:
    """Return the numbers of one worker's sends in the set, in ascending order."""
    digits = reversed(f"{ancestors.get(worker, 0):b}")
    return [number for number, digit in enumerate(digits) if digit == "1"]
