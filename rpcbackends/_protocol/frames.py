"""What a link hands to a connection."""

from collections.abc import Sequence
from typing import NamedTuple

from rpcbackends._protocol.kinds import Kind


class Frame(NamedTuple):
    """The unit that a connection carries: a header and any number of buffers."""

    header: bytes
    buffers: Sequence[memoryview] = ()
    # A label for wrappers on the sending side. A transport need not carry it.
    kind: Kind | None = None
