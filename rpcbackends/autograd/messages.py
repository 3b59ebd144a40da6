"""What workers tell each other about contexts and backward passes."""

from typing import Any, NamedTuple

from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.messages import carried_as
from rpcbackends.autograd.ancestors import PackedAncestors

PassId = tuple[int, int]  # the root, and a number of its choosing


class ClosedContexts(NamedTuple):
    """An opener has closed its contexts below `end`, apart from those `still_open`."""

    end: int = 0
    still_open: tuple[int, ...] = ()

    def covers(self, context_id: int) -> bool:
        return context_id < self.end and context_id not in self.still_open

    def age(self) -> tuple[int, int]:
        return self.end, -len(self.still_open)


@carried_as(Kind.CONTEXT)
class Release(NamedTuple):
    opener: int
    context_ids: list[int]
    closed: ClosedContexts


@carried_as(Kind.CONTEXT)
class AskForRelease(NamedTuple):
    """The sender lost the worker that would have told it of the release."""

    opener: int
    context_id: int


class PassHeader(NamedTuple):
    """Travels with every gradient, so that any of them can start a worker's part."""

    context_id: int
    pass_id: PassId
    retain_graph: bool
    live: PackedAncestors  # the sends that take part


@carried_as(Kind.GRADIENT)
class Gradient(NamedTuple):
    header: PassHeader
    message: int  # whose tensors the gradients in the value belong to
    is_last: bool  # then it also says that the sender has finished


@carried_as(Kind.BACKWARD)
class Finished(NamedTuple):
    context_id: int
    pass_id: PassId


@carried_as(Kind.BACKWARD)
class Failed(NamedTuple):
    context_id: int
    pass_id: PassId
    error: Any  # as `pack_error` describes it


@carried_as(Kind.BACKWARD)
class Abort(NamedTuple):
    context_id: int
    pass_id: PassId
