"""A name for this process, by which it knows its own things when they come back."""

import os
import uuid

token = uuid.uuid4().hex


def _rename() -> None:
    global token
    token = uuid.uuid4().hex


os.register_at_fork(after_in_child=_rename)
