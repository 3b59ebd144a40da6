"""The order in which a worker runs its instructions.

That is the driver's order, except that a worker does not idle while a tensor from
another is on its way. It holds back what depends on that tensor, and goes on with the
rest, which is how microbatches overlap. The results are those of the driver's order.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from rpcbackends._torch import storage_identity
from rpcbackends.nn.placing.instructions import (
    ASK,
    DESCRIBE,
    END,
    FETCH,
    RECEIVE,
    Instruction,
)

# Each microbatch that is begun early takes memory for its activations.
_MOST_AWAITED = 8
# Nothing passes these. An ASK has no plan yet to say what it writes.
_IN_ORDER = frozenset({ASK, FETCH, DESCRIBE})


class Schedule:
    """Only `note_arrival` may be called from a second thread."""

    def __init__(self, table: dict[int, Any]) -> None:
        self.waiting: deque[Instruction] = deque()
        self._table = table
        self._has_arrival = False
        self._held: list[Instruction] = []
        self._awaited = 0
        # What the held instructions use: ids, and the storages that exist already.
        self._ids: set[Any] = set()
        self._read: set[int] = set()
        self._written: set[int] = set()

    def note_arrival(self) -> None:
        self._has_arrival = True

    def advance(self, execute: Callable[[Instruction], None]) -> None:
        """Run all that can run."""
        waiting, held, table = self.waiting, self._held, self._table
        while True:
            if self._has_arrival:
                self._start_over()
            if not waiting or self._awaited > _MOST_AWAITED:
                return
            instruction = waiting.popleft()
            if type(instruction) is int:
                if held and (instruction in self._ids or instruction not in table):
                    held.append(instruction)
                else:
                    table.pop(instruction, None)
            elif instruction[0] == RECEIVE and not instruction[4].done():
                self._awaited += 1
                held.append(instruction)
            elif held and instruction[0] in _IN_ORDER:
                waiting.appendleft(instruction)
                return
            elif held and self._must_hold(instruction):
                held.append(instruction)
            else:
                execute(instruction)

    def _start_over(self) -> None:
        self._has_arrival, self._awaited = False, 0
        self.waiting.extendleft(reversed(self._held))
        for collection in self._held, self._ids, self._read, self._written:
            collection.clear()

    def _must_hold(self, instruction: Instruction) -> bool:
        """Say whether it depends on a held one. If so, note what it uses."""
        action, _, _, operands = instruction[:4]
        table, is_early = self._table, action == END
        plan = table.get(action)
        # A view reads no data. So a view that is held is of a tensor that is not made
        # yet, and whatever uses either is held too.
        reads = not getattr(plan, "makes_views", False)
        writes = getattr(plan, "written", ())
        read, written = [], []
        ids = [each[0] if type(each) is tuple else each for each in operands]
        for index, operand in enumerate(ids):
            if type(operand) is not int:
                continue
            if (tensor := table.get(operand)) is None:
                is_early = True
            elif reads and isinstance(tensor, torch.Tensor):
                read.append(storage := storage_identity(tensor))
                if index in writes:
                    written.append(storage)
        is_free = self._written.isdisjoint(read) and self._read.isdisjoint(written)
        if is_free and not is_early:
            return False
        self._ids.update(ids, (action,))
        self._read.update(read)
        self._written.update(written)
        return True
