"""Who a worker is.

A worker can die and start again under the same name and rank, while messages and RRefs
meant for its earlier life are still about. So each start draws a random id, its
incarnation. Links, RRefs and the roster refer to workers by incarnation alone: an `int`
called `worker` is always one.
"""

import secrets
from typing import NamedTuple


class Member(NamedTuple):
    """One start of a worker. A restart keeps only the name and the rank."""

    name: str
    rank: int
    incarnation: int

    def as_json(self) -> dict[str, str | int]:
        return {"name": self.name, "rank": self.rank, "id": self.incarnation}

    def __str__(self) -> str:
        return f"WorkerInfo(id={self.rank}, name={self.name})"


def new_incarnation() -> int:
    return secrets.randbits(63)
