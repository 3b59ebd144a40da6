"""Who a worker is."""

import secrets
from typing import NamedTuple


class Member(NamedTuple):
    """One incarnation of a worker. A restart keeps name and rank, but not `id`."""

    name: str
    rank: int
    id: int

    def __str__(self) -> str:
        return f"WorkerInfo(id={self.rank}, name={self.name})"


def new_incarnation() -> int:
    return secrets.randbits(63)
