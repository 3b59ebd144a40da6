"""What a driver sends to the worker that holds its tensors, and what comes back.

The worker keeps a table by ids that the driver chooses. An instruction is either an id,
which frees that entry, or `(action, site, results, operands, *details)`:

- `action` is one of the names below, or the id of a plan that `ASK` has stored.
- `site` is the driver's number for the line that caused it.
- `results` are the ids to store.
- Among `operands`, an int is an id to read. A tuple is a view: an id, and the arguments
  for `as_strided`. Half of a model's operators make views, and so need no instruction.
"""

from typing import Any, NamedTuple

import torch

Instruction = Any

PUT = "put"  # stores tensors that came with it
READ = "read"  # stores a tensor from a file
SEND = "send"  # leaves copies in the outbox
RECEIVE = "receive"  # stores what another worker's outbox has
UNPACK = "unpack"  # gives an id to each result of an ASK
# The driver waits for the answers to these three.
ASK = "ask"  # runs a `Call`, and stores its plan and the list of its results
FETCH = "fetch"
DESCRIBE = "describe"
END = "end"  # of a batch


class Call(NamedTuple):
    """A call of an operator, with its operands left out."""

    operator: str  # such as "aten.add.Tensor"
    module: str | None  # which defines it, if it is a custom one
    arguments: list[Any]  # the last of which go by `keywords`
    keywords: tuple[str, ...]
    # For each argument that is left out: its position, and its length if it is a list.
    gaps: list[tuple[int, int | None]]
    written: tuple[int, ...]  # indices of operands
    is_seeded: bool  # by one more operand
    default_dtype: torch.dtype


class Form(NamedTuple):
    """All that the driver knows of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(*layout, tensor.dtype, tensor.is_conj(), tensor.is_neg())


class Kept(NamedTuple):
    """In an answer, stands for a result that stays on the worker."""

    form: Form
    view_of: int | None  # the operand whose memory it shows


class Operand(NamedTuple):
    """In an answer, stands for an operand that was changed in place and returned."""

    number: int


class Failure(NamedTuple):
    """An error on a worker. It also takes the place of results that were not made."""

    kind: type[Exception]
    message: str
    what: str
    where: str
    site: int
    is_late: bool  # whether the driver went on without waiting for it


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a `Form` can describe it."""
    special = tensor.is_nested or tensor.is_quantized
    return tensor.layout is torch.strided and not special
