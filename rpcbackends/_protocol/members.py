"""Who a worker is."""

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
