"""The members of a group, and the messages between them.

From the bottom up: a `Connector` makes connections; a `RemotePeer` drives the link to
one worker over them; the `Group` keeps a peer for each member of the roster, in the
`Directory`; and the `Router` turns typed messages into a peer's bytes, and back.
`joining/` and `leaving.py` are the start and the end.
"""
