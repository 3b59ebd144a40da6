"""Lets a `DataLoader` have its worker processes, which run outside the simulation.

They only answer their rank, and the loader puts their batches in order. So the rank can
keep its turn while it waits for one, and no seed depends on how long they take.
"""

import functools
import os
from typing import Any

from rpctest.simulation.rank import scheduler


def install(dataloader: Any) -> None:
    iterator = dataloader._MultiProcessingDataLoaderIter
    for name in ("__init__", "_reset", "_next_data", "_shutdown_workers"):
        setattr(iterator, name, scheduler.outside()(getattr(iterator, name)))
    leave = functools.partial(setattr, scheduler, "active", None)
    os.register_at_fork(after_in_child=leave)
