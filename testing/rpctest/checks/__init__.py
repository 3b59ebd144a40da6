"""Decides, from what the ranks tell, whether a distributed program is wrong.

Nothing here does I/O or imports torch. `rpctest.watching` makes the events, `judge`
takes them, and a harness only carries them from the one to the other.
"""

import enum


class Check(enum.StrEnum):
    COLLECTIVES = "collectives"
    REPLICAS = "replicas"
    BUFFERS = "buffers"
    FILES = "files"
    ERRORS = "errors"


PURPOSES = {
    Check.COLLECTIVES: "compare the collectives that the ranks call",
    Check.REPLICAS: "compare the tensors that are declared equal across ranks",
    Check.BUFFERS: "watch the tensors that collectives work on",
    Check.FILES: "look for files that ranks use in no fixed order",
    Check.ERRORS: "fail for an error in a remote function or callback that nobody read",
}
